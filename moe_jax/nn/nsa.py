"""Native Sparse Attention (arXiv 2502.11089)."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax import ops
from moe_jax.nn.attention import KeyValueCache, checked_heads
from moe_jax.nn.basic import (
    DEFAULT_INIT,
    Linear,
    check_input,
    check_sizes,
    unless_pallas,
    use_implementation,
)
from moe_jax.nn.causal import per_token
from moe_jax.nn.nsa_entries import SheetPlan, sheets_for
from moe_jax.nn.nsa_segments import (
    Pages,
    check_segment_count,
    segment_lens,
    with_segments_joined,
)
from moe_jax.nn.own_rows import on_own_rows
from moe_jax.nn.paging import PagedLayer, StepPlan, plan_step, widened
from moe_jax.nn.rotary import Rotary, Yarn
from moe_jax.ops.core.call import Implementation
from moe_jax.ops.core.target import Target
from moe_jax.ops.float16 import activation_dtype
from moe_jax.ops.sparse_attention import checked_blocks
from moe_jax.quant.layouts.tpu import LANES

BRANCHES = ("compressed", "selected", "window")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseCache:
    uncompressed: KeyValueCache  # The tokens that later entries are made from.
    compressed: KeyValueCache  # Entries, laid out as `nsa_entries` describes.
    selected: KeyValueCache
    window: KeyValueCache

    @property
    def pages(self) -> tuple[int, ...]:
        return self.window.pages

    def partition_spec(self, axes: tuple[str, ...]) -> jax.P:
        return self.window.partition_spec(axes)


class NSA(PagedLayer[SparseCache]):
    """Causal attention over compressed blocks, over the best few blocks, and over a window.

    >>> layer = NSA(32, 4, num_kv_heads=1, num_selected=4, rngs=nnx.Rngs(0))
    >>> run = jax.jit(lambda layer, x: layer(x, return_blocks=True))
    >>> y, blocks = run(layer, jnp.ones((1, 70, 32)))
    >>> y.shape, blocks[0, -1].tolist()
    ((1, 70, 32), [[0, 1, -1, -1]])

    The branches share queries. Each has its own keys, values, softmax and sigmoid gate per head.

    Args:
        num_kv_heads: key and value heads; by default `num_heads`. The query heads of one share
            their selected blocks, so few are much faster.
        head_dim: of queries and keys; by default `hidden // num_heads`.
        v_dim: of values; by default `head_dim`.
        block: how many tokens are compressed into an entry.
        stride: the distance between entries, in tokens. It must divide both block sizes.
        select_block: how many tokens a selected block has.
        num_selected: how many blocks a query reads, with the first and its latest two.
        window: how many tokens the window has, with the query's own.
        branches: those that are summed, for ablations. Parameters and cache do not depend on it.
        max_segments: the most segments that a row of `segment_ids` may have.
        join_segments: all tokens with one id are one segment, even if others lie between them.
        scale: the softmax scale; by default `head_dim ** -0.5`, with YaRN's gain.
        rope_dim: how many of a head's first features rotate; by default all.
        rope_interleaved: rotate adjacent features together, instead of the two halves.
        dtype: of the computation, the result and the cache; by default `param_dtype`. Under
            float16 the computation is float32, so that nothing overflows on the way.
        implementation: of every op that the layer calls; None takes the fastest.
    """

    implementation: Implementation

    def __init__(
        self,
        hidden: int,
        num_heads: int,
        *,
        rngs: nnx.Rngs,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        v_dim: int | None = None,
        block: int = 32,
        stride: int = 16,
        select_block: int = 64,
        num_selected: int = 16,
        window: int = 512,
        branches: Collection[str] = BRANCHES,
        max_segments: int = 64,
        join_segments: bool = False,
        scale: float | None = None,
        rope_dim: int | None = None,
        rope_theta: float = 10_000.0,
        rope_interleaved: bool = False,
        yarn: Yarn | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = DEFAULT_INIT,
        implementation: Implementation = None,
    ):
        num_kv_heads, head_dim, rope_dim = checked_heads(
            hidden, num_heads, num_kv_heads, head_dim, rope_dim
        )
        v_dim = head_dim if v_dim is None else v_dim
        check_sizes(v_dim=v_dim, window=window, max_segments=max_segments)
        checked_blocks(block, stride, select_block, num_selected)
        if not branches or not set(branches) <= set(BRANCHES):
            raise ValueError(f"branches must hold one or more of {BRANCHES}, got {branches!r}")
        self.hidden = hidden
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_dim = head_dim
        self.v_dim = v_dim
        self.block = block
        self.stride = stride
        self.select_block = select_block
        self.num_selected = num_selected
        self.window = window
        self.branches = tuple(name for name in BRANCHES if name in branches)
        self.max_segments = max_segments
        self.join_segments = join_segments
        self.rotary = Rotary(rope_dim, rope_theta, rope_interleaved, yarn)
        self.scale = self.rotary.softmax_scale(head_dim) if scale is None else scale
        self.dtype = jnp.dtype(param_dtype if dtype is None else dtype)

        # Everything that reads x is one product: queries, then by branch keys, values and gates.
        per_branch = num_kv_heads * (head_dim + v_dim) + num_heads
        width = num_heads * head_dim + len(BRANCHES) * per_branch
        self.qkv_gates = Linear(hidden, width, kernel_init, param_dtype, rngs)
        # An entry starts as the mean of its tokens.
        self.compress_keys = nnx.Param(jnp.full((block, num_kv_heads), 1 / block, param_dtype))
        self.compress_values = nnx.Param(jnp.full((block, num_kv_heads), 1 / block, param_dtype))
        self.out = Linear(num_heads * v_dim, hidden, kernel_init, param_dtype, rngs)
        use_implementation(self, implementation)

    def __call__(
        self,
        x: Float[Array, "B T H"],
        *,
        positions: Int[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
        return_blocks: bool = False,
    ) -> Any:
        """Attends over whole sequences, with no cache. Returns `[B, T, H]`.

        Args:
            positions: for the rotation only. Blocks and windows count tokens.
            segment_ids: each run of equal ids is a sequence of its own, but see `join_segments`.
                A row with more than `max_segments` is a ValueError, or gives NaN if the ids are
                traced.
            return_blocks: whether to return also the selected blocks, counted from the segment's
                start: int32 `[B, T, G, num_selected]`, ascending, then -1.
        """
        check_input(x, self.hidden, ("B", "T"))
        batch, length = x.shape[:2]
        positions = per_token("positions", positions, jnp.arange(length), x)
        if x.size == 0:
            no_blocks = jnp.zeros((batch, length, self.num_kv_heads, self.num_selected), jnp.int32)
            return (x.astype(self.dtype), no_blocks) if return_blocks else x.astype(self.dtype)
        attend = NSA._whole_rows
        if segment_ids is not None:
            ids = per_token("segment_ids", segment_ids, positions, x)
            check_segment_count(segment_ids, self.max_segments, self.join_segments)
            segment_ids = ids
            if self.join_segments:
                attend = functools.partial(with_segments_joined, attend)
        y, blocks = on_own_rows(attend, self, x, positions, segment_ids)
        return (y, blocks) if return_blocks else y

    def _whole_rows(
        self, x: Float[Array, "B T H"], positions: Array, segment_ids: Array | None
    ) -> tuple[Float[Array, "B T H"], Int[Array, "B T G n"]]:
        batch, length = x.shape[:2]
        q, keys, values, gates = self._project(x.reshape(-1, self.hidden), positions.ravel())
        if segment_ids is None:
            lens = jnp.full(batch, length, jnp.int32)
        else:
            lens, fits = segment_lens(segment_ids, self.max_segments)
            # As a factor, NaN reaches the gradients too.
            gates *= jnp.where(fits, 1, jnp.nan).repeat(length)[:, None, None]

        compress = functools.partial(
            ops.nsa_compress, seq_lens=lens, stride=self.stride, implementation=self.implementation
        )
        key_entries, counts = compress(keys[0], self.compress_keys[...])
        value_entries, _ = compress(values[0], self.compress_values[...])
        entries, tokens = Pages.of(counts, len(key_entries), batch), Pages.of(lens, len(q), batch)
        y, blocks = self._attend(
            q,
            gates,
            entries.holding(key_entries, value_entries, self.implementation),
            tokens.holding(keys[1], values[1], self.implementation),
            tokens.holding(keys[2], values[2], self.implementation),
            kv_lens=lens,
            q_lens=lens,
            max_q_len=length,
        )
        return y.reshape(x.shape), blocks.reshape(batch, length, *blocks.shape[1:])

    def init_cache(
        self,
        num_pages: int,
        page_size: int,
        *,
        quantize: None = None,
        dtype: DTypeLike | None = None,
    ) -> SparseCache:
        """An empty paged cache for `step`. A page depends on no token after its end."""
        check_sizes(num_pages=num_pages, page_size=page_size)
        if quantize is not None:
            raise ValueError(
                f"only a latent cache can be quantized ({quantize!r} was asked for), and this "
                "model has none: NSA caches keys and values"
            )
        dtype = self.dtype if dtype is None else dtype
        widths = [self.head_dim, self.v_dim]
        if Target.expected_for(()).platform == "tpu":
            # XLA would transpose an array of another width, copying all of it, in every step.
            widths = [width + -width % LANES for width in widths]

        def empty(count: int, size: int) -> KeyValueCache:
            shape = (count, size, self.num_kv_heads)
            return KeyValueCache(*(jnp.zeros((*shape, width), dtype) for width in widths))

        pages, sheets = (num_pages, page_size), sheets_for(num_pages, page_size, self.stride)
        return SparseCache(empty(*pages), empty(*sheets), empty(*pages), empty(*pages))

    def step(
        self,
        x: Float[Array, "T H"],
        cache: SparseCache,
        block_table: Int[Array, "B _"],
        kv_lens: Int[Array, " B"],
        *,
        q_lens: Int[Array, " B"] | None = None,
        max_q_len: int | None = None,
        return_blocks: bool = False,
    ) -> Any:
        """Appends packed tokens to their sequences and attends. `kv_lens` counts them too.

        Returns `[T, H]` and the cache, and with `return_blocks` also `[T, G, num_selected]`.
        """
        check_input(x, self.hidden, ("T",))
        plan = plan_step(len(x), cache.pages, block_table, kv_lens, q_lens, max_q_len)
        y, cache, blocks = self._step_with_blocks(x, cache, plan)
        y = plan.nan_where_invalid(y)
        return (y, cache, blocks) if return_blocks else (y, cache)

    def planned_step(
        self, x: Float[Array, "T H"], cache: SparseCache, plan: StepPlan
    ) -> tuple[Float[Array, "T H"], SparseCache, StepPlan]:
        """`step` with its bookkeeping done, as a model does it once for all layers."""
        return *self._step_with_blocks(x, cache, plan)[:2], plan

    def _step_with_blocks(
        self, x: Float[Array, "T H"], cache: SparseCache, plan: StepPlan
    ) -> tuple[Float[Array, "T H"], SparseCache, Int[Array, "T G n"]]:
        q, keys, values, gates = self._project(x, plan.positions)
        q, *keys = (widened(heads, cache.window.keys.shape[-1]) for heads in (q, *keys))
        values = [widened(heads, cache.window.values.shape[-1]) for heads in values]
        write = functools.partial(
            ops.write_cache, slots=plan.slots, implementation=unless_pallas(self.implementation)
        )
        uncompressed, selected, window = (
            KeyValueCache(write(old.keys, k), write(old.values, v))
            for old, k, v in zip(
                (cache.uncompressed, cache.selected, cache.window), keys, values, strict=True
            )
        )
        sheets = SheetPlan.of(plan, cache.pages[1], self.block, self.stride)

        def with_new_entries(entries: Array, tokens: Array, weight: nnx.Variable) -> Array:
            return ops.nsa_compress_cache(
                entries,
                tokens,
                weight[...],
                sheets.table,
                plan.block_table,
                plan.kv_lens,
                stride=self.stride,
                q_lens=sheets.q_lens,
                num_tokens=sheets.num_tokens,
                implementation=self.implementation,
            )

        compressed = KeyValueCache(
            with_new_entries(cache.compressed.keys, uncompressed.keys, self.compress_keys),
            with_new_entries(cache.compressed.values, uncompressed.values, self.compress_values),
        )
        y, blocks = self._attend(
            q,
            gates,
            (compressed.keys, compressed.values, sheets.table),
            (selected.keys, selected.values, plan.block_table),
            (window.keys, window.values, plan.block_table),
            kv_lens=plan.kv_lens,
            q_lens=plan.q_lens,
            max_q_len=plan.max_q_len,
        )
        return y, SparseCache(uncompressed, compressed, selected, window), blocks

    def _project(
        self, x: Float[Array, "T H"], positions: Int[Array, " T"]
    ) -> tuple[Float[Array, "T N D"], list[Array], list[Array], Float[Array, "T branch N"]]:
        """The queries, and each branch's keys, values and gates."""
        branches = len(BRANCHES)
        kv_heads = branches * self.num_kv_heads
        ends = np.cumsum([(self.num_heads + kv_heads) * self.head_dim, kv_heads * self.v_dim])
        x = x.astype(activation_dtype(self.dtype))
        qk, values, gates = jnp.split(self.qkv_gates(x), ends, axis=-1)
        qk = qk.reshape(len(x), self.num_heads + kv_heads, self.head_dim)
        qk = self.rotary(qk, positions, self.implementation)
        return (
            qk[:, : self.num_heads],
            jnp.split(qk[:, self.num_heads :], branches, axis=1),
            jnp.split(values.reshape(len(x), kv_heads, self.v_dim), branches, axis=1),
            jax.nn.sigmoid(gates.astype(jnp.float32)).reshape(len(x), branches, self.num_heads),
        )

    def _attend(
        self,
        q: Float[Array, "T N D"],
        gates: Float[Array, "T branch N"],
        *paged: tuple[Array, Array, Array],
        kv_lens: Array,
        q_lens: Array | None,
        max_q_len: int | None,
    ) -> tuple[Float[Array, "T H"], Int[Array, "T G n"]]:
        """The output and the selected blocks, from each branch's keys, values and block table."""
        compressed, selected, window = paged
        common: dict[str, Any] = {"scale": self.scale, "q_lens": q_lens}
        common["implementation"] = self.implementation
        coarse, blocks, lse = ops.nsa_compressed_attention(
            q,
            *compressed,
            kv_lens,
            block=self.block,
            stride=self.stride,
            select_block=self.select_block,
            num_selected=self.num_selected,
            max_q_len=max_q_len,
            return_lse=True,
            **common,
        )
        fine = ops.nsa_selected_attention(
            q, *selected, kv_lens, blocks, select_block=self.select_block, **common
        )
        if "compressed" not in self.branches:  # Nothing else would show a choice made from NaN.
            fine = jnp.where(jnp.isnan(lse)[..., None], jnp.nan, fine)
        local = ops.paged_attention(
            q, *window, kv_lens, window=self.window, max_q_len=max_q_len, **common
        )
        mixed = sum(
            gates[:, i, :, None] * attended[..., : self.v_dim]
            for i, attended in enumerate((coarse, fine, local))
            if BRANCHES[i] in self.branches
        )
        y = self.out(jax.lax.collapse(jnp.asarray(mixed, q.dtype), 1))
        return y.astype(self.dtype), blocks
