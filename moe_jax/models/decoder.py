"""One decoder for every supported model type."""

import functools
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int

from moe_jax.models.config import Config, MLAConfig
from moe_jax.models.narrow_layers import NarrowMLA, NarrowMoE
from moe_jax.models.sharding import Sharding, Share
from moe_jax.nn import MLA, Attention, MoE
from moe_jax.nn.attention import KeyValueCache
from moe_jax.nn.basic import DEFAULT_INIT, MLP, Linear, RMSNorm
from moe_jax.nn.causal import per_token
from moe_jax.nn.mla import LatentCache
from moe_jax.nn.moe import count_loads
from moe_jax.nn.paging import StepPlan, integers, plan_step
from moe_jax.ops import Routing
from moe_jax.ops.core import tuning
from moe_jax.ops.float16 import activation_dtype

Cache = tuple[LatentCache | KeyValueCache, ...]

_PADDING_SEGMENT = -(2**31)


def _traced_once(method: Callable[..., Any]) -> Callable[..., Any]:
    """Jits a method, so that like layers are traced and lowered once. Keywords are static."""

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def block(table: tuning.Snapshot, keywords: tuple[tuple[str, Any], ...], *args: Any) -> Any:
        return method(*args, **dict(keywords))

    @functools.wraps(method)
    def call(*args: Any, **keywords: Any) -> Any:
        # Ops read the tuning table as they are traced, so a new table needs a new trace.
        return block(tuning.snapshot(), tuple(keywords.items()), *args)

    return call


class Block(nnx.Module):
    """Attention, then experts or an MLP, each added to a float32 residual stream."""

    def __init__(
        self,
        config: Config,
        dense: bool,
        sharding: Sharding | None,
        dtype: DTypeLike,
        init: Initializer,
        rngs: nnx.Rngs,
    ):
        hidden, share = config.hidden, sharding.share if sharding else Share.of(config)
        # What a layer adds to the stream need not fit float16, so only weights and cache have it.
        activations = activation_dtype(dtype)
        common: dict[str, Any] = {"kernel_init": init, "rngs": rngs}
        common |= {"dtype": activations, "param_dtype": dtype}
        attention: Callable[..., MLA | Attention] = Attention
        if isinstance(config.attention, MLAConfig):
            attention = NarrowMLA if sharding and config.attention.q_rank is None else MLA
        self.attention_norm = RMSNorm(hidden, config.norm_eps, activations, dtype)
        self.attention = attention(hidden, **vars(share.attention), **vars(config.rope), **common)
        self.ffn_norm = RMSNorm(hidden, config.norm_eps, activations, dtype)
        self.ffn: MLP | MoE
        if dense:
            self.ffn = MLP(hidden, share.dense_width, init, dtype, rngs)
        elif sharding:
            self.ffn = NarrowMoE(hidden, sharding, **vars(config.moe), **common)
        else:
            self.ffn = MoE(hidden, **vars(config.moe), **common)
        self.cache_dtype = dtype
        self.residual_multiplier = config.residual_multiplier
        self.axes = sharding.axes if sharding else ()

    @_traced_once
    @jax.named_scope("attention")
    def attend(self, x: Array, positions: Array | None, segment_ids: Array | None) -> Array:
        y = self.attention(self.attention_norm(x), positions=positions, segment_ids=segment_ids)
        return self._add(x, y)

    def init_cache(
        self, num_pages: int, page_size: int, quantize: Literal["int8"] | None
    ) -> LatentCache | KeyValueCache:
        if isinstance(self.attention, MLA):
            return self.attention.init_cache(
                num_pages, page_size, quantize=quantize, dtype=self.cache_dtype
            )
        if quantize is not None:
            raise ValueError(
                f"only a latent cache can be quantized ({quantize!r} was asked for), and this "
                "model has none: its attention caches keys and values"
            )
        return self.attention.init_cache(num_pages, page_size, dtype=self.cache_dtype)

    @_traced_once
    @jax.named_scope("attention")
    def attend_cached(
        self, x: Array, cache: Any, plan: StepPlan
    ) -> tuple[Array, LatentCache | KeyValueCache]:
        y, cache = self.attention.planned_step(self.attention_norm(x), cache, plan)
        return self._add(x, y), cache

    @_traced_once
    @jax.named_scope("ffn")
    def feed_forward(self, x: Array, mask: Bool[Array, "..."] | None) -> Array:
        normed = self.ffn_norm(x)
        y = self.ffn(normed, mask=mask) if isinstance(self.ffn, MoE) else self.ffn(normed)
        return self._add(x, y)

    @_traced_once
    @jax.named_scope("ffn")
    def routed_feed_forward(self, x: Array, mask: Array | None) -> tuple[Array, Routing]:
        assert isinstance(self.ffn, MoE)
        y, routing = self.ffn(self.ffn_norm(x), mask=mask, return_routing=True)
        return self._add(x, y), routing

    def _add(self, x: Array, y: Array) -> Array:
        y = y.astype(jnp.float32)
        return x + self.residual_multiplier * (lax.psum(y, self.axes) if self.axes else y)


class Decoder(nnx.Module):
    """A causal language model. `moe_jax.load` makes one.

    A token id outside the vocabulary gives NaN logits, since ids are data under `jit`.
    """

    def __init__(
        self,
        config: Config,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = DEFAULT_INIT,
        folder: Path | None = None,
        sharding: Sharding | None = None,
    ):
        self.config = config
        # Equal configs may hold different files, and `jit` must not return one model's for another.
        self.files_digest = config.files_digest()
        self.folder = folder  # Where the tokenizer is.
        self.dtype = jnp.dtype(dtype)
        self.sharding = sharding
        vocab_size = sharding.share.vocab_size if sharding else config.vocab_size
        table_shape = (vocab_size, config.hidden)
        # A tied model has no table of its own: it looks tokens up in the head's columns.
        self.embedding: nnx.Variable | None = nnx.data(
            None if config.tied_head else nnx.Param(kernel_init(rngs.params(), table_shape, dtype))
        )
        self.blocks = nnx.List(
            [Block(config, d, sharding, self.dtype, kernel_init, rngs) for d in config.is_dense]
        )
        self.norm = RMSNorm(config.hidden, config.norm_eps, activation_dtype(dtype), dtype)
        self.head = Linear(config.hidden, vocab_size, kernel_init, dtype, rngs)

    @overload
    def __call__(
        self,
        tokens: Array,
        *,
        positions: Array | None = None,
        segment_ids: Array | None = None,
        mask: Array | None = None,
        return_routing: Literal[False] = False,
    ) -> Array: ...

    @overload
    def __call__(
        self,
        tokens: Array,
        *,
        positions: Array | None = None,
        segment_ids: Array | None = None,
        mask: Array | None = None,
        return_routing: Literal[True],
    ) -> tuple[Array, tuple[Routing, ...]]: ...

    def __call__(
        self,
        tokens: Int[Array, "B T"],
        *,
        positions: Int[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
        mask: Bool[Array, "B T"] | None = None,
        return_routing: bool = False,
    ) -> Float[Array, "B T vocab"] | tuple[Array, tuple[Routing, ...]]:
        """Float32 logits after every token, with no cache.

        Args:
            mask: false for padding, which may hold any id. No token attends to it, its experts
                are -1, and its logits are zero.
            return_routing: also return a `Routing` for each layer that has experts.
        """
        tokens = integers("tokens", tokens, ("B", "T"))
        positions, segment_ids, mask = (
            None if a is None else jnp.asarray(a) for a in (positions, segment_ids, mask)
        )
        if mask is not None and mask.shape != tokens.shape:
            raise ValueError(f"mask must have shape {tokens.shape}, got {mask.shape}")
        arguments = (tokens, positions, segment_ids, mask)
        split = jax.typeof(tokens).sharding
        if self.sharding is None and any(split.spec):
            # A batch split along explicit axes: XLA partitions the layers, as along automatic ones.
            forward = functools.partial(Decoder._forward, return_routing=return_routing)
            with jax.sharding.use_abstract_mesh(split.mesh):
                axes = split.mesh.explicit_axes
                forward = jax.sharding.auto_axes(forward, axes=axes, out_sharding=split)
                return forward(self, None, *arguments)[0]
        return self._run(Decoder._forward, None, *arguments, return_routing=return_routing)[0]

    def update_bias(
        self,
        routings: Sequence[Routing],
        *,
        rate: ArrayLike = 1e-3,
        axis_name: Hashable | None = None,
    ) -> None:
        """`Router.update_bias` in every layer that has experts, from a call's `routings`."""
        routers = [block.ffn.router for block in self.blocks if isinstance(block.ffn, MoE)]
        is_complete = isinstance(routings, Sequence) and len(routings) == len(routers)
        if not is_complete or not all(isinstance(routing, Routing) for routing in routings):
            raise ValueError(
                f"routings must list a Routing for each of {len(routers)} layers with experts, "
                "as a call with return_routing=True gives them"
            )
        for router, routing in zip(routers, routings, strict=True):
            router.update_bias(routing, rate=rate, axis_name=axis_name)

    def expert_loads(self, tokens: Int[Array, "B T"]) -> Int[Array, "layers E"]:
        """How many of these tokens pick each expert, in each layer that has experts."""
        tokens = integers("tokens", tokens, ("B", "T"))
        return self._run(Decoder._count_loads, None, tokens)[0]

    def init_cache(
        self, num_pages: int, page_size: int, *, quantize: Literal["int8"] | None = None
    ) -> Cache:
        """An empty paged cache for `step`. `quantize="int8"` about halves an MLA model's."""

        def empty() -> Cache:
            return tuple(block.init_cache(num_pages, page_size, quantize) for block in self.blocks)

        if self.sharding is None:
            return empty()
        mesh, spec = self.sharding.mesh, self.sharding.cache_spec
        on_each_device = jax.shard_map(empty, mesh=mesh, in_specs=(), out_specs=spec)
        return jax.jit(on_each_device, out_shardings=jax.NamedSharding(mesh, spec))()

    def step(
        self,
        tokens: Int[Array, " T"],
        cache: Cache,
        block_table: Int[Array, "B _"],
        kv_lens: Int[Array, " B"],
        *,
        q_lens: Int[Array, " B"] | None = None,
        max_q_len: int | None = None,
        logits_at: Int[Array, " N"] | None = None,
    ) -> tuple[Float[Array, "N vocab"], Cache]:
        """Appends packed tokens to their sequences; returns the logits after each one's last.

        `logits_at` asks for those after other tokens, by their indices in `tokens`; -1 is padding.

        `kv_lens` counts the new tokens too. Tokens past `sum(q_lens)` and sequences of length zero
        are padding, and a sequence that got no token has zero logits. A sequence whose lengths or
        pages are impossible writes nothing and has NaN logits. Jit this with the model as an
        argument and the cache donated.
        """
        tokens = integers("tokens", tokens, ("T",))
        if len(cache) != len(self.blocks):
            raise ValueError(f"cache has {len(cache)} layers but the model has {len(self.blocks)}")
        if len(pages := {layer.pages for layer in cache}) > 1:
            raise ValueError(f"the cache's layers differ in (pages, page size): {sorted(pages)}")
        plan = plan_step(
            len(tokens), pages.pop(), block_table, kv_lens, q_lens, max_q_len, logits_at
        )
        return self._run(Decoder._step, cache, tokens, plan)

    def _run(self, method: Callable[..., Any], cache: Any, *args: Any, **static: Any) -> Any:
        if self.sharding is None:
            return method(self, cache, *args, **static)
        return _run_sharded(self, cache, *args, method=method, **static)

    def _forward(
        self,
        cache: None,
        tokens: Array,
        positions: Array | None,
        segment_ids: Array | None,
        mask: Array | None,
        *,
        return_routing: bool,
    ) -> tuple[Any, None]:
        if mask is not None:
            tokens = jnp.where(mask, tokens, 0)
            segments = per_token("segment_ids", segment_ids, jnp.zeros_like(tokens), tokens)
            segment_ids = jnp.where(mask, segments.astype(jnp.int32), _PADDING_SEGMENT)
        x, routings = self._hidden(tokens, positions, segment_ids, mask)
        logits = self._logits(x if mask is None else jnp.where(mask[..., None], x, 0))
        return ((logits, routings) if return_routing else logits), None

    def _hidden(
        self, tokens: Array, positions: Array | None, segment_ids: Array | None, mask: Array | None
    ) -> tuple[Array, tuple[Routing, ...]]:
        x, routings = self._embed(tokens), []
        for block in self.blocks:
            x = block.attend(x, positions, segment_ids)
            if isinstance(block.ffn, MoE):
                x, routing = block.routed_feed_forward(x, mask)
                routings.append(routing)
            else:
                x = block.feed_forward(x, mask)
        return x, tuple(routings)

    def _count_loads(self, cache: None, tokens: Array) -> tuple[Array, None]:
        num_experts = self.config.moe.num_experts
        loads = [count_loads(r, num_experts) for r in self._hidden(tokens, None, None, None)[1]]
        return jnp.array(loads, jnp.int32).reshape(len(loads), num_experts), None

    def _step(self, cache: Cache, tokens: Array, plan: StepPlan) -> tuple[Array, Cache]:
        is_token, new_cache = plan.is_token, []
        x = self._embed(jnp.where(is_token, tokens, 0))
        for block, pages in zip(self.blocks, cache, strict=True):
            x, pages = block.attend_cached(x, pages, plan)
            new_cache.append(pages)
            if len(new_cache) == len(cache):
                # Nothing after the last attention looks at other tokens.
                x, is_token = plan.output_rows(x), plan.is_output
            x = block.feed_forward(x, is_token)
        return self._step_logits(x, plan), tuple(new_cache)

    def _step_logits(self, x: Float[Array, "N H"], plan: StepPlan) -> Array:
        otherwise = jnp.where(plan.is_invalid_output, jnp.nan, 0)
        return self._logits(jnp.where(plan.is_output[:, None], x, otherwise[:, None]))

    @jax.named_scope("embed")
    def _embed(self, tokens: Array) -> Array:
        table = self.head.kernel[...].T if self.embedding is None else self.embedding[...]
        own = tokens
        if self.sharding:
            own = tokens - lax.axis_index(self.sharding.axes) * len(table)
        rows = table.at[own].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        rows = rows.astype(jnp.float32) * self.config.embedding_multiplier
        if self.sharding:
            rows = lax.psum(rows, self.sharding.axes)
        is_known = (tokens >= 0) & (tokens < self.config.vocab_size)
        return jnp.where(is_known[..., None], rows, jnp.nan)

    @jax.named_scope("head")
    def _logits(self, x: Array) -> Array:
        logits = self.head(self.norm(x), jnp.float32) / self.config.logits_divisor
        if self.sharding is None:
            return logits
        last = logits.ndim - 1
        logits = lax.all_gather(logits, self.sharding.axes, axis=last, tiled=True, to="invarying")
        return logits[..., : self.config.vocab_size]


@_traced_once
def _run_sharded(
    model: Decoder, cache: Any, *args: Any, method: Callable[..., Any], **static: Any
) -> Any:
    assert model.sharding is not None
    return model.sharding.run(functools.partial(method, **static), model, cache, *args)
