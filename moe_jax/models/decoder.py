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

from moe_jax.models.block import Block, traced_once
from moe_jax.models.config import Config
from moe_jax.models.distributed.sharding import Sharding, share
from moe_jax.nn import MoE
from moe_jax.nn.basic import DEFAULT_INIT, Linear, RMSNorm
from moe_jax.nn.causal import per_token
from moe_jax.nn.moe import count_loads
from moe_jax.nn.paging import LayerCache, StepPlan, integers, plan_step
from moe_jax.ops import Routing
from moe_jax.ops.float16 import activation_dtype
from moe_jax.quant import QArray, dequantize_columns

Cache = tuple[LayerCache, ...]

_PADDING_SEGMENT = -(2**31)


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
        vocab_size = share(sharding, config.vocab_size, None)
        table_shape = (vocab_size, config.hidden)
        # A tied model has no table of its own: it looks tokens up in the head's columns.
        self.embedding: nnx.Variable | None = nnx.data(
            None if config.tied_head else nnx.Param(kernel_init(rngs.params(), table_shape, dtype))
        )
        self.blocks = nnx.List(
            [Block(spec, config, sharding, self.dtype, kernel_init, rngs) for spec in config.layers]
        )
        self.norm = RMSNorm(config.hidden, config.norm_eps, activation_dtype(dtype), dtype)
        self.head = Linear(config.hidden, vocab_size, kernel_init, dtype, rngs)

    @property
    def moe_layers(self) -> list[MoE]:
        pairs = zip(self.blocks, self.config.layers, strict=True)
        return [block.ffn for block, spec in pairs if spec.moe]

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
        routers = [layer.router for layer in self.moe_layers]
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
        mesh, specs = self.sharding.mesh, self.sharding.cache_spec(jax.eval_shape(empty))
        on_each_device = jax.shard_map(empty, mesh=mesh, in_specs=(), out_specs=specs)
        shardings = tuple(jax.NamedSharding(mesh, spec) for spec in specs)
        return jax.jit(on_each_device, out_shardings=shardings)()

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
        return self._run(Decoder._step, tuple(cache), tokens, plan)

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
            segments = per_token("segment_ids", segment_ids, jnp.zeros_like(tokens), tokens)
            segment_ids = jnp.where(mask, segments.astype(jnp.int32), _PADDING_SEGMENT)
        x, routings = self._hidden(tokens, positions, segment_ids, mask)
        logits = self.logits(x if mask is None else jnp.where(mask[..., None], x, 0))
        return ((logits, routings) if return_routing else logits), None

    def _hidden(
        self, tokens: Array, positions: Array | None, segment_ids: Array | None, mask: Array | None
    ) -> tuple[Array, tuple[Routing, ...]]:
        x, routings = self.embed(tokens, mask), []
        for block in self.blocks:
            x, routing = block.feed_forward(block.attend(x, positions, segment_ids), mask)
            routings.append(routing)
        return x, tuple(routing for routing in routings if routing is not None)

    def _count_loads(self, cache: None, tokens: Array) -> tuple[Array, None]:
        experts = max((moe.num_experts for moe in self.config.moes), default=0)
        loads = [count_loads(r, experts) for r in self._hidden(tokens, None, None, None)[1]]
        return jnp.array(loads, jnp.int32).reshape(len(loads), experts), None

    def _step(self, cache: Cache, tokens: Array, plan: StepPlan) -> tuple[Array, Cache]:
        is_token, new_cache = plan.is_token, []
        x = self.embed(tokens, is_token)
        for block, pages in zip(self.blocks, cache, strict=True):
            x, pages = block.attend_cached(pages, x, plan)
            new_cache.append(pages)
            if len(new_cache) == len(cache):
                # Nothing after the last attention looks at other tokens.
                x, is_token = plan.output_rows(x), plan.is_output
            x, _ = block.feed_forward(x, is_token)
        return self.logits(plan.blank_other_outputs(x)), tuple(new_cache)

    @jax.named_scope("embed")
    def embed(self, tokens: Array, mask: Array | None) -> Float[Array, "... H"]:
        """The first stage: the residual stream. Like the others, it sees one device's share."""
        tokens = tokens if mask is None else jnp.where(mask, tokens, 0)
        head, own = self.head.kernel.get_value(), tokens
        if self.sharding:
            own = tokens - lax.axis_index(self.sharding.axes) * head.shape[-1]
        if self.embedding is None and isinstance(head, QArray):
            rows = dequantize_columns(head, own)
        else:
            table = head.T if self.embedding is None else self.embedding[...]
            rows = table.at[own].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        rows = rows.astype(jnp.float32) * self.config.embedding_multiplier
        if self.sharding:
            rows = lax.psum(rows, self.sharding.axes)
        is_known = (tokens >= 0) & (tokens < self.config.vocab_size)
        return jnp.where(is_known[..., None], rows, jnp.nan)

    @jax.named_scope("head")
    def logits(self, x: Float[Array, "... H"]) -> Float[Array, "... vocab"]:
        """The last stage."""
        logits = self.head(self.norm(x), jnp.float32) / self.config.logits_divisor
        if self.sharding is None:
            return logits
        last = logits.ndim - 1
        logits = lax.all_gather(logits, self.sharding.axes, axis=last, tiled=True, to="invarying")
        return logits[..., : self.config.vocab_size]


@traced_once
def _run_sharded(
    model: Decoder, cache: Any, *args: Any, method: Callable[..., Any], **static: Any
) -> Any:
    assert model.sharding is not None
    return model.sharding.run(functools.partial(method, **static), model, cache, *args)
