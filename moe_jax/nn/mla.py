"""Multi-head latent attention (DeepSeek-V2, arXiv 2405.04434)."""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax import ops
from moe_jax.nn.basic import (
    DEFAULT_INIT,
    Linear,
    RMSNorm,
    activation_group,
    check_input,
    check_sizes,
    operand,
    stacked_param,
    unless_pallas,
    use_implementation,
)
from moe_jax.nn.causal import causal_attention, checked_segments, per_token, tokens_at
from moe_jax.nn.indexer import Indexer, IndexFeatures, IndexProjections
from moe_jax.nn.indexer_loss import HeadSplit, indexer_loss
from moe_jax.nn.own_rows import is_split, on_own_rows
from moe_jax.nn.paging import Attended, PagedLayer, StepPlan, rows_as_sequences, widened
from moe_jax.nn.rotary import Rotary, Yarn
from moe_jax.ops import Implementation, checks
from moe_jax.ops.core.target import Target
from moe_jax.ops.float16 import activation_dtype
from moe_jax.ops.indexing import on_any_sharding
from moe_jax.ops.mla_prefill import is_worth_expanding, mla_prefill
from moe_jax.ops.xla.arithmetic import precision_of
from moe_jax.quant import QArray, to_layout
from moe_jax.quant.layouts.tpu import LANES

# The published models use this in both latent norms, whatever their config says.
_LATENT_EPS = 1e-6
_TPU_PAGE_MULTIPLE = 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LatentCache:
    latent: Float[Array, "P S L"] | QArray
    rope: Float[Array, "P S R"]
    index_keys: Float[Array, "P S D"] | None = None  # Of a layer with an indexer.

    @property
    def pages(self) -> tuple[int, ...]:
        return self.rope.shape[:2]

    def partition_spec(self, axes: tuple[str, ...]) -> jax.P:
        return jax.P()  # The latent serves every head.


class _Projected(NamedTuple):
    q_nope: Float[Array, "*T N D"]
    q_rope: Float[Array, "*T N R"]
    latent: Float[Array, "*T L"]
    k_rope: Float[Array, "*T 1 R"]
    features: IndexFeatures | None  # The indexer's.

    def spoiled_by_bad_features(self) -> "_Projected":
        """Nothing else would show a choice that was made from NaN."""
        assert self.features is not None
        is_finite = self.features.is_finite[..., None, None]
        return self._replace(q_rope=jnp.where(is_finite, self.q_rope, jnp.nan))


class MLA(PagedLayer[LatentCache]):
    """Causal attention whose keys and values are expanded from one small latent per token.

    >>> layer = MLA(32, 4, kv_rank=16, nope_dim=8, rope_dim=4, v_dim=8, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((1, 5, 32))).shape
    (1, 5, 32)

    Args:
        q_rank: width of the compressed query; `None` projects queries directly.
        kv_rank: width of the latent.
        nope_dim, rope_dim: a head's query and key features without and with rotation.
        v_dim: a head's value features.
        scale: the softmax scale; by default `(nope_dim + rope_dim) ** -0.5`, with YaRN's gain.
        rope_interleaved: rotate adjacent features together, instead of the two halves.
        indexer: makes it DeepSeek Sparse Attention, in which each query attends only to the tokens
            that the indexer scores best. It needs `q_rank`.
        fuse_query: without `q_rank`, project the query and the latent in one product.
        dtype: of the computation, the result and the cache; by default `param_dtype`. Under
            float16 the computation is float32, so that nothing overflows on the way.
        implementation: of the layer's ops.
    """

    q: Linear | None = None
    indexer: IndexProjections | None = None
    head_split: HeadSplit | None = None
    implementation: Implementation

    def __init__(
        self,
        hidden: int,
        num_heads: int,
        *,
        rngs: nnx.Rngs,
        q_rank: int | None = None,
        kv_rank: int = 512,
        nope_dim: int = 128,
        rope_dim: int = 64,
        v_dim: int = 128,
        scale: float | None = None,
        rope_theta: float = 10_000.0,
        rope_interleaved: bool = True,
        yarn: Yarn | None = None,
        indexer: Indexer | None = None,
        fuse_query: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = DEFAULT_INIT,
        implementation: Implementation = None,
    ):
        check_sizes(hidden=hidden, num_heads=num_heads, kv_rank=kv_rank)
        check_sizes(nope_dim=nope_dim, rope_dim=rope_dim, v_dim=v_dim)
        self.hidden = hidden
        self.num_heads = num_heads
        self.kv_rank = kv_rank
        self.nope_dim = nope_dim
        self.rotary = Rotary(rope_dim, rope_theta, rope_interleaved, yarn)
        self.scale = self.rotary.softmax_scale(nope_dim + rope_dim) if scale is None else scale
        self.dtype = jnp.dtype(param_dtype if dtype is None else dtype)
        activations = activation_dtype(self.dtype)

        q_width = num_heads * (nope_dim + rope_dim)
        if q_rank is not None:
            check_sizes(q_rank=q_rank)
        # Everything that reads x is one product: the (compressed) query, latent and rotary key.
        widths = (q_rank or (q_width if fuse_query else 0)) + kv_rank + rope_dim
        self.q_kv = Linear(hidden, widths, kernel_init, param_dtype, rngs)
        if not (q_rank or fuse_query):
            self.q = nnx.data(Linear(hidden, q_width, kernel_init, param_dtype, rngs))
        self.q_norm = RMSNorm(q_rank, _LATENT_EPS, activations, param_dtype) if q_rank else None
        self.q_up = Linear(q_rank, q_width, kernel_init, param_dtype, rngs) if q_rank else None
        self.kv_norm = RMSNorm(kv_rank, _LATENT_EPS, activations, param_dtype)
        # Stored as decoding reads it, from a query's features to the latent.
        self.w_uk = stacked_param(
            num_heads, (kv_rank, nope_dim), kernel_init, param_dtype, rngs, transposed=True
        )
        self.w_uv = stacked_param(num_heads, (kv_rank, v_dim), kernel_init, param_dtype, rngs)
        self.out = Linear(num_heads * v_dim, hidden, kernel_init, param_dtype, rngs)
        if indexer is not None:
            checks.instance("indexer", indexer, Indexer)
            if q_rank is None:
                raise ValueError("an indexer reads the compressed query, so it needs q_rank")
            sizes = (hidden, q_rank, self.rotary)
            self.indexer = nnx.data(
                IndexProjections(indexer, *sizes, kernel_init, param_dtype, rngs)
            )
        use_implementation(self, implementation)

    def split_over(self, axes: tuple[str, ...], whole_heads: int) -> None:
        """Inside `shard_map`: the devices of these axes each hold a part of the heads."""
        self.head_split = HeadSplit(axes, whole_heads)

    def __call__(
        self,
        x: Float[Array, "B T H"],
        *,
        positions: Int[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
    ) -> Float[Array, "B T H"]:
        """Attends over whole sequences, with no cache. Tokens see only their own segment."""
        return self.attend(x, positions=positions, segment_ids=segment_ids).out

    def attend(
        self,
        x: Float[Array, "B T H"],
        *,
        positions: Int[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
        indices: Int[Array, "B T K"] | None = None,
        dense: bool = False,
        with_loss: bool = False,
    ) -> Attended:
        """The plain call, with the tokens that were chosen and the indexer's loss.

        Args:
            indices: an earlier layer's, to read if this one has no indexer. One that is negative,
                repeated, in the query's future or in another segment is skipped.
            dense: attend to all tokens, as while a new indexer learns.
            with_loss: compute the indexer's KL loss, whose gradient reaches only the indexer.
        """
        check_input(x, self.hidden, ("B", "T"))
        positions = per_token("positions", positions, jnp.arange(x.shape[1]), x)
        segment_ids = checked_segments(segment_ids, x)
        if indices is not None:
            indices = checks.integers("indices", indices)
            checks.shapes(x=(x, "B T H"), indices=(indices, "B T K"))
        chooses = not dense and self.indexer is not None and self.indexer.must_choose(x.shape[1])
        indices = None if dense or self.indexer is not None else indices
        with_loss = with_loss and self.indexer is not None
        if x.size == 0:
            no_loss = jnp.zeros(x.shape[:2], jnp.float32) if with_loss else None
            return Attended(x.astype(self.dtype), None, no_loss)
        attend = functools.partial(MLA._attend, chooses=chooses, with_loss=with_loss)
        if chooses or with_loss or indices is not None:
            return on_own_rows(attend, self, positions, x, segment_ids, indices)
        return attend(self, positions, x, segment_ids, None)

    def _attend(
        self,
        positions: Int[Array, "B T"],
        x: Float[Array, "B T H"],
        segment_ids: Int[Array, "B T"] | None,
        indices: Int[Array, "B T K"] | None,
        *,
        chooses: bool,
        with_loss: bool,
    ) -> Attended:
        heads, loss = self._project(x, positions), None
        if chooses:
            assert self.indexer is not None and heads.features is not None
            indices = self.indexer.choose_in_rows(heads.features, segment_ids)
            heads = heads.spoiled_by_bad_features()
        elif indices is not None and segment_ids is not None:
            is_own = tokens_at(segment_ids, indices) == segment_ids[..., None]
            indices = jnp.where(is_own, indices, -1)
        if indices is None:
            values, q, k = self._attend_to_all(heads, segment_ids)
        else:
            values, q, k = self._attend_to_chosen(heads, indices)
        if with_loss:
            how = {"scale": self.scale, "split": self.head_split}
            loss = indexer_loss(heads.features, q, k, indices, segment_ids, **how)
        return Attended(self.out(values).astype(self.dtype), indices, loss)

    def _attend_to_all(
        self, heads: _Projected, segment_ids: Int[Array, "B T"] | None
    ) -> tuple[Float[Array, "B T N*V"], Float[Array, "B T N D"], Float[Array, "B T N D"]]:
        """Keys and values are expanded, which takes far less arithmetic than decoding's form."""
        q_nope, q_rope, latent, k_rope, _ = heads
        w_uk, w_uv = (operand(w, latent.dtype) for w in (self.w_uk, self.w_uv))
        k_nope, v = (self._expand(latent, w) for w in (w_uk.mT, w_uv))
        q = jnp.concatenate([q_nope, q_rope], axis=-1)
        k = jnp.concatenate([k_nope, k_rope + jnp.zeros_like(q_rope)], axis=-1)
        return causal_attention(q, k, v, segment_ids, self.scale, None, self.implementation), q, k

    def _attend_to_chosen(
        self, heads: _Projected, indices: Int[Array, "B T K"]
    ) -> tuple[Float[Array, "B T N*V"], Float[Array, "B T N D"], Float[Array, "B T D"]]:
        """In decoding's form, where the heads share what a query gathers."""
        (batch, length, _), how = indices.shape, unless_pallas(self.implementation)
        q_nope, q_rope, indices = (lax.collapse(a, 0, 2) for a in (*heads[:2], indices))
        w_uk, w_uv = (operand(w, q_nope.dtype) for w in (self.w_uk, self.w_uv))
        q, k = (_per_head_product(q_nope, w_uk, how), q_rope), (heads.latent, heads.k_rope[:, :, 0])
        options = {"scale": self.scale, "implementation": how, **rows_as_sequences(batch, length)}
        attended = ops.mla_attention(*q, *k, indices=indices, **options)
        return (
            _per_head_product(attended, w_uv, how).reshape(batch, length, -1),
            jnp.concatenate(q, axis=-1).reshape(batch, length, self.num_heads, -1),
            jnp.concatenate(k, axis=-1),
        )

    def init_cache(
        self,
        num_pages: int,
        page_size: int,
        *,
        quantize: Literal["int8"] | None = None,
        dtype: DTypeLike | None = None,
    ) -> LatentCache:
        """An empty paged cache for `step`. It holds only latents, rotary keys and index keys.

        With `quantize="int8"` a token's latent is int8 codes and one scale, about half the bytes
        of bfloat16. Its keys stay float. `dtype` is by default the layer's.
        """
        check_sizes(num_pages=num_pages, page_size=page_size)
        if quantize not in (None, "int8"):
            raise ValueError(f"a cache's quantize must be None or 'int8', got {quantize!r}")
        is_tpu = Target.expected_for(()).platform == "tpu"

        def zeros(width: int, dtype: DTypeLike) -> Array:
            return jnp.zeros((num_pages, page_size, width), dtype)

        def keys(width: int) -> Array:
            # On a TPU, XLA would transpose a narrower array, copying all of it, in every step.
            padding = -width % LANES if is_tpu else 0
            return zeros(width + padding, self.dtype if dtype is None else dtype)

        rope = keys(self.rotary.width)
        index_keys = None if self.indexer is None else keys(self.indexer.settings.head_dim)
        if quantize is None:
            return LatentCache(zeros(self.kv_rank, rope.dtype), rope, index_keys)
        codes, scales = zeros(self.kv_rank, jnp.int8), zeros(1, jnp.float32)
        latent = QArray.from_codes(codes, scales, quantize, axis=-1)
        is_for_kernel = is_tpu and page_size % _TPU_PAGE_MULTIPLE == 0
        layout = "tpu_pages" if is_for_kernel else "plain"
        return LatentCache(to_layout(latent, layout), rope, index_keys)

    def planned_step(
        self, x: Float[Array, "T H"], cache: LatentCache, plan: StepPlan
    ) -> tuple[Float[Array, "T H"], LatentCache, StepPlan]:
        """`step` with its bookkeeping done, as a model does it once for all layers.

        The key expansion is absorbed into the query, and the value's into the output. On an
        accelerator, a long prefill expands the keys and values instead, unless a kernel takes it.
        """
        heads, how = self._project(x, plan.positions), self.implementation
        cache = self._written(cache, heads, plan.slots)
        if self.indexer is not None:
            assert heads.features is not None and cache.index_keys is not None
            indices = None
            if self.indexer.must_choose(plan.block_table.shape[1] * cache.pages[1]):
                indices = self.indexer.choose_in_cache(heads.features, cache.index_keys, plan)
                heads = heads.spoiled_by_bad_features()
            plan = dataclasses.replace(plan, indices=indices)
        q_nope, q_rope = heads.q_nope, widened(heads.q_rope, cache.rope.shape[-1])
        w_uk, w_uv = (operand(w, q_nope.dtype) for w in (self.w_uk, self.w_uv))
        operands = (q_nope, q_rope, w_uk, w_uv, cache.latent, cache.rope)
        options = {"scale": self.scale, "implementation": how, **plan.sequences}

        def absorbed() -> Array:
            q_latent = _per_head_product(q_nope, w_uk, how)
            paged = (q_latent, q_rope, cache.latent, cache.rope)
            return self._output(ops.mla_attention(*paged, indices=plan.indices, **options))

        def expanded() -> Array:
            return self.out(mla_prefill(*operands, **options).reshape(len(x), -1))

        if plan.indices is not None or not is_worth_expanding(*operands, **options):
            y = absorbed()
        else:  # What is traced for an accelerator may yet be compiled for a CPU.
            y = lax.platform_dependent(cpu=absorbed, default=expanded)
        return y.astype(self.dtype), cache, plan

    def _written(
        self, cache: LatentCache, heads: _Projected, slots: Int[Array, " T"]
    ) -> LatentCache:
        if (cache.index_keys is None) != (heads.features is None):
            has, made_for = ("no", "with") if heads.features is None else ("an", "without")
            raise ValueError(
                f"this layer has {has} indexer, but the cache was made for a layer {made_for} one"
            )

        def write(pages: Any, rows: Array) -> Any:
            how = unless_pallas(self.implementation)
            return ops.write_cache(pages, widened(rows, pages.shape[-1]), slots, implementation=how)

        index_keys = None if heads.features is None else write(cache.index_keys, heads.features.k)
        return LatentCache(
            write(cache.latent, heads.latent), write(cache.rope, heads.k_rope[:, 0]), index_keys
        )

    def _expand(
        self, latent: Float[Array, "B T L"], w: Float[Array, "N L D"]
    ) -> Float[Array, "B T N D"]:
        if any((split := jax.typeof(w).sharding).spec):  # Such an axis cannot join another.
            w = jax.reshard(w, split.update(spec=jax.P()))
        side_by_side = w.swapaxes(0, 1).reshape(self.kv_rank, -1)
        y = ops.matmul(latent, side_by_side, implementation=self.implementation)
        return y.reshape(*y.shape[:2], len(w), -1)

    def _output(self, attended: Float[Array, "T N L"]) -> Float[Array, "T H"]:
        w_uv, how = operand(self.w_uv, attended.dtype), self.implementation
        # post_projection hides the values from an adapter, and rounds them to w_uv's dtype.
        if self.out.adapter is not None or w_uv.dtype == jnp.float16:
            return self.out(_per_head_product(attended, w_uv, how).reshape(len(attended), -1))
        w_o = operand(self.out.kernel, attended.dtype)
        return ops.post_projection(
            attended, w_uv, w_o, activation_group=activation_group(w_o), implementation=how
        )

    def _project(self, x: Array, positions: Array) -> _Projected:
        x = x.astype(activation_dtype(self.dtype))
        projected = self.q_kv(x)
        rope_start = projected.shape[-1] - self.rotary.width
        q, latent, k_rope = jnp.split(projected, [rope_start - self.kv_rank, rope_start], axis=-1)
        features = None
        if self.q_norm is not None and self.q_up is not None:
            compressed = self.q_norm(q)
            features = self.indexer(x, compressed, positions) if self.indexer else None
            q = self.q_up(compressed)
        elif self.q is not None:
            q = self.q(x)
        q = q.reshape(*x.shape[:-1], self.num_heads, -1)
        q_nope, q_rope = jnp.split(q, [self.nope_dim], axis=-1)
        rotate = functools.partial(
            self.rotary, positions=positions, implementation=self.implementation
        )
        k_rope = rotate(k_rope[..., None, :])
        return _Projected(q_nope, rotate(q_rope), self.kv_norm(latent), k_rope, features)


def _per_head_product(
    x: Float[Array, "T N I"], w: Float[Array, "N I O"], implementation: Implementation
) -> Float[Array, "T N O"]:
    def as_groups(x: Array, w: Array) -> Array:
        # XLA:CPU would convert all of a 16-bit w to float32 in every step.
        tokens, heads, width = x.shape
        rows, how = x.swapaxes(0, 1).reshape(-1, width), unless_pallas(implementation)
        y = ops.grouped_matmul(rows, w, jnp.full(heads, tokens), implementation=how)
        return y.reshape(heads, tokens, -1).swapaxes(0, 1)

    if is_split(x) or is_split(w):  # A split axis cannot join another.
        return _split_product(x, w)
    return lax.platform_dependent(x, w, cpu=as_groups, default=_batched_product)


def _batched_product(x: Array, w: Array) -> Array:
    return jnp.einsum("tni,nio->tno", x, w, precision=precision_of(x.dtype))


_split_product = on_any_sharding(_batched_product)
