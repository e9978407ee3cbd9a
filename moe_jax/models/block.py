"""One layer of the decoder, as the stages that a call or a step goes through."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int, PyTree

from moe_jax.models.config import Config
from moe_jax.models.distributed.sharding import Sharding
from moe_jax.models.specs import LayerSpec
from moe_jax.nn.basic import RMSNorm
from moe_jax.nn.paging import Attended, LayerCache, StepPlan
from moe_jax.ops import Routing
from moe_jax.ops.core import tuning
from moe_jax.ops.float16 import activation_dtype


def traced_once(method: Callable[..., Any]) -> Callable[..., Any]:
    """Jits a method, so that like layers are traced and lowered once. Keywords are static."""

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def block(table: tuning.Snapshot, keywords: tuple[tuple[str, Any], ...], *args: Any) -> Any:
        return method(*args, **dict(keywords))

    @functools.wraps(method)
    def call(*args: Any, **keywords: Any) -> Any:
        # Ops read the tuning table as they are traced, so a new table needs a new trace.
        return block(tuning.snapshot(), tuple(keywords.items()), *args)

    return call


class Context(NamedTuple):
    """What a call with no cache knows about its tokens."""

    positions: Int[Array, "B T"] | None
    segment_ids: Int[Array, "B T"] | None
    mask: Bool[Array, "B T"] | None


class Block(nnx.Module):
    """Attention, then experts or an MLP, each added to a float32 residual stream."""

    def __init__(
        self,
        spec: LayerSpec,
        config: Config,
        sharding: Sharding | None,
        dtype: DTypeLike,
        param_dtype: DTypeLike,
        init: Initializer,
        rngs: nnx.Rngs,
    ):
        # What a layer adds to the stream need not fit float16, so only weights and cache have it.
        hidden, activations = config.hidden, activation_dtype(dtype)
        dtypes = {"dtype": activations, "param_dtype": param_dtype}
        options = {"kernel_init": init, "rngs": rngs, **dtypes}
        self.attention_norm = RMSNorm(hidden, config.norm_eps, activations, param_dtype)
        self.attention: Any = spec.attention.build(hidden, sharding, **options)
        self.ffn_norm = RMSNorm(hidden, config.norm_eps, activations, param_dtype)
        self.ffn: Any = spec.ffn.build(hidden, sharding, **options)
        self.cache_dtype = dtype
        self.residual_multiplier = config.residual_multiplier
        self.axes = sharding.axes if sharding else ()

    def init_cache(
        self, num_pages: int, page_size: int, quantize: Literal["int8"] | None
    ) -> LayerCache:
        dtype = self.cache_dtype
        return self.attention.init_cache(num_pages, page_size, quantize=quantize, dtype=dtype)

    @traced_once
    def __call__(
        self, x: Array, context: Context, indices: Array | None, *, remat: bool, **how: bool
    ) -> tuple[Attended, Routing | None]:
        """Both stages. With `remat`, the backward pass keeps only x and computes the rest again."""

        def stages(block: Block, x: Array) -> tuple[Attended, Routing | None]:
            attended = block.attend(x, context.positions, context.segment_ids, indices, **how)
            x, routing = block.feed_forward(attended.out, context.mask)
            return attended._replace(out=x), routing

        return (jax.checkpoint(stages) if remat else stages)(self, x)

    @traced_once
    @jax.named_scope("attention")
    def attend(
        self,
        x: Array,
        positions: Array | None,
        segment_ids: Array | None,
        indices: Array | None,
        **how: bool,
    ) -> Attended:
        """`indices` are those of the block before, and `how` has other keywords of `MLA.attend`."""
        given = {"positions": positions, "segment_ids": segment_ids, "indices": indices}
        attended = self.attention.attend(self.attention_norm(x), **given, **how)
        return attended._replace(out=self._add(x, attended.out))

    @traced_once
    @jax.named_scope("attention")
    def attend_cached(
        self, cache: LayerCache, x: Array, plan: StepPlan
    ) -> tuple[Array, Any, StepPlan]:
        """It also returns the plan for the next block."""
        y, cache, plan = self.attention.planned_step(self.attention_norm(x), cache, plan)
        return self._add(x, y), cache, plan

    @traced_once
    @jax.named_scope("ffn")
    def feed_forward(
        self, x: Array, mask: Bool[Array, "..."] | None
    ) -> tuple[Array, Routing | None]:
        y, routing = self.ffn.with_routing(self.ffn_norm(x), mask)
        return self._add(x, y), routing

    def start_feed_forward(self, x: Array, mask: Array | None) -> tuple[PyTree, Array | None]:
        """The first half of `feed_forward`, for experts whose answer comes in a later program."""
        return self.ffn.start(self.ffn_norm(x), mask)[:2]

    def finish_feed_forward(self, x: Array, routed: Array, shared: Array | None) -> Array:
        return self._add(x, self.ffn.finish(routed, shared))

    def _add(self, x: Array, y: Array) -> Array:
        y = y.astype(jnp.float32)
        return x + self.residual_multiplier * (lax.psum(y, self.axes) if self.axes else y)
