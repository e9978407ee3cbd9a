"""The router and the mixture-of-experts layer."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Hashable
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int

from moe_jax import ops
from moe_jax.nn.basic import (
    DEFAULT_INIT,
    MLP,
    Adapter,
    Frozen,
    activation_group,
    adapted,
    check_input,
    check_sizes,
    column_param,
    operand,
    stacked_param,
    unless_pallas,
    use_implementation,
)
from moe_jax.ops import Implementation, Routing, checks
from moe_jax.ops.float16 import activation_dtype
from moe_jax.parallel.exchange import Exchange, Experts
from moe_jax.parallel.expert_parallel import AllToAll
from moe_jax.parallel.meshes import AnyMesh


class Router(nnx.Module):
    """Chooses `top_k` experts for each token, in float32.

    >>> Router(32, 8, 2, rngs=nnx.Rngs(0))(jnp.ones((1, 5, 32))).experts.shape
    (1, 5, 2)

    `scoring`, `num_groups`, `top_groups`, `group_score`, `normalize` and `scale` are `route`'s.
    With `use_bias`, the variable `bias` steers the choice but not the weights; it starts at zero
    and is not an `nnx.Param`. `update_bias` trains it.
    """

    implementation: Implementation

    def __init__(
        self,
        hidden: int,
        num_experts: int,
        top_k: int,
        *,
        rngs: nnx.Rngs,
        scoring: str = "sigmoid",
        num_groups: int = 1,
        top_groups: int | None = None,
        group_score: str = "top2",
        normalize: bool = True,
        scale: float = 1.0,
        use_bias: bool = True,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = DEFAULT_INIT,
        implementation: Implementation = None,
    ):
        check_sizes(hidden=hidden, num_experts=num_experts)
        self.hidden = hidden
        self.rule = _Rule(top_k, scoring, num_groups, top_groups, group_score, normalize, scale)
        _check_rule(self.rule, num_experts)
        self.kernel = nnx.Param(kernel_init(rngs.params(), (hidden, num_experts), param_dtype))
        self.bias = Frozen(jnp.zeros(num_experts, jnp.float32)) if use_bias else None
        use_implementation(self, implementation)

    def __call__(self, x: Float[Array, "... H"]) -> Routing:
        """The result keeps x's leading axes, and has every expert's score for balance losses.

        A token's weights are NaN if any of its logits is not finite, or any bias is NaN.
        """
        check_input(x, self.hidden)
        logits = _float32_product(x.reshape(-1, self.hidden), self.kernel, self.implementation)
        bias = None if self.bias is None else self.bias[...]
        routing = ops.route(
            logits, bias=bias, implementation=self.implementation, **vars(self.rule)
        )
        # `route` passes over such an expert, which would hide a damaged weight for good.
        is_damaged = ~jnp.isfinite(logits) | (False if bias is None else jnp.isnan(bias))
        weights = jnp.where(is_damaged.any(axis=-1, keepdims=True), jnp.nan, routing.weights)
        return _with_leading_axes(dataclasses.replace(routing, weights=weights), x.shape[:-1])

    def update_bias(
        self, routing: Routing, *, rate: ArrayLike = 1e-3, axis_name: Hashable | None = None
    ) -> None:
        """Balances the experts without a loss: `bias += rate * sign(mean load - load)`.

        >>> router = Router(32, 3, 1, rngs=nnx.Rngs(0))
        >>> router.update_bias(Routing(jnp.array([[0], [0], [1], [-1]]), jnp.ones((4, 1))), rate=1)
        >>> router.bias[...].tolist()
        [-1.0, 0.0, 1.0]

        This is DeepSeek-V3's rule (arXiv 2412.19437). Call it once for each optimizer step.

        Args:
            routing: of the step's tokens, with any leading axes. Padding, an id of -1, is no load.
            rate: may be an array, so that a schedule needs no new compilation.
            axis_name: the axis or axes of a `shard_map` or `pmap` that split the batch. A batch
                that is sharded under `jit` needs none.
        """
        if self.bias is None:
            raise ValueError(
                "this router has no bias to update: it was made with use_bias=False, or loaded "
                "from a model that has none; balance it with a loss on Routing.scores"
            )
        checks.instance("routing", routing, Routing)
        if jnp.ndim(rate) or (isinstance(rate, numbers.Real) and not 0 <= float(rate) < math.inf):
            raise ValueError(f"rate must be one finite number, at least 0, got {rate!r}")
        bias = self.bias[...].astype(jnp.float32)
        loads = count_loads(routing, len(bias))
        if axis_name is not None:
            loads = jax.lax.psum(loads, axis_name)
        # In integers, since float32 cannot tell a large load from a mean that is near it.
        mean, remainder = jnp.divmod(loads.sum(), len(bias))
        direction = jnp.sign(jnp.where(loads == mean, remainder, mean - loads))
        self.bias.set_value(bias + jnp.asarray(rate, jnp.float32) * direction)


def count_loads(routing: Routing, num_experts: int) -> Int[Array, " E"]:
    # Unlike a scatter, a sum skips -1 and takes ids that are sharded along explicit axes.
    picks = jax.nn.one_hot(routing.experts, num_experts, dtype=jnp.int32)
    return picks.sum(axis=range(picks.ndim - 1), dtype=jnp.int32)


class MoE(nnx.Module):
    """Routed SiLU-gated experts, plus shared experts that see every token.

    >>> layer = MoE(32, 16, 8, 2, num_shared=1, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((1, 5, 32))).shape
    (1, 5, 32)

    Args:
        width: of one expert.
        num_shared: shared experts, held as one MLP that many times as wide.
        shared_width: that MLP's width, if it is another.
        gated_shared: multiply its result by a learned sigmoid gate, one for each token.
        mesh: splits the experts over its axis "expert", and sends each token to their devices.
        exchange: private. How tokens reach experts that are on other devices.
        dtype: of the computation and the result; by default `param_dtype`. The router stays
            float32. Under float16 all the computation does, so that nothing overflows on the way.
        implementation: of the layer's ops.
        **router_options: keywords of `Router`.
    """

    implementation: Implementation
    mesh: AnyMesh | None = None
    exchange: nnx.Variable | None = None
    shared_gate: nnx.Variable | None = None
    gate_adapter: Adapter | None = None
    up_adapter: Adapter | None = None
    down_adapter: Adapter | None = None

    def __init__(
        self,
        hidden: int,
        width: int,
        num_experts: int,
        top_k: int,
        *,
        rngs: nnx.Rngs,
        num_shared: int = 0,
        shared_width: int = 0,
        gated_shared: bool = False,
        mesh: AnyMesh | None = None,
        exchange: Exchange | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = DEFAULT_INIT,
        implementation: Implementation = None,
        **router_options: Any,
    ):
        check_sizes(width=width)
        shared = {"num_shared": num_shared, "shared_width": shared_width}
        check_sizes(**{name: size for name, size in shared.items() if size != 0})
        shared_width = shared_width or num_shared * width
        if gated_shared and not shared_width:
            raise ValueError("gated_shared needs shared experts: give num_shared or shared_width")
        sharding = None
        if mesh is not None:
            self.mesh = mesh  # The exchange has integer arrays, which `jax.grad` would refuse.
            sharding = jax.NamedSharding(mesh, jax.P(AllToAll.evenly(num_experts, mesh).axes))
        if exchange is not None:
            self.exchange = nnx.data(Frozen(exchange))
        self.dtype = jnp.dtype(param_dtype if dtype is None else dtype)
        self.router = Router(
            hidden, num_experts, top_k, rngs=rngs, kernel_init=kernel_init, **router_options
        )
        self.gate, self.up, self.down = (
            stacked_param(num_experts, shape, kernel_init, param_dtype, rngs, sharding=sharding)
            for shape in ((hidden, width), (hidden, width), (width, hidden))
        )
        self.shared = (
            MLP(hidden, shared_width, kernel_init, param_dtype, rngs) if shared_width else None
        )
        if gated_shared:
            self.shared_gate = nnx.data(column_param(hidden, kernel_init, rngs))
        use_implementation(self, implementation)

    @overload
    def __call__(
        self, x: Array, *, mask: Array | None = None, return_routing: Literal[False] = False
    ) -> Array: ...

    @overload
    def __call__(
        self, x: Array, *, mask: Array | None = None, return_routing: Literal[True]
    ) -> tuple[Array, Routing]: ...

    def __call__(
        self,
        x: Float[Array, "... H"],
        *,
        mask: Bool[Array, "..."] | None = None,
        return_routing: bool = False,
    ) -> Array | tuple[Array, Routing]:
        """Where `mask` is false, a token is padding: its experts are -1 and its output is zero."""
        y, routing = self.with_routing(x, mask)
        return (y, routing) if return_routing else y

    def with_routing(self, x: Array, mask: Array | None) -> tuple[Array, Routing]:
        routed, shared, routing = self.start(x, mask)
        y = self.finish(routed, shared)
        return y.reshape(x.shape), _with_leading_axes(routing, x.shape[:-1])

    def start(self, x: Array, mask: Array | None) -> tuple[Any, Array | None, Routing]:
        """For each token: what the exchange gives, the shared experts' result, and the routing."""
        check_input(x, self.router.hidden)
        rows = x.reshape(-1, x.shape[-1])
        if mask is None:
            routing = self.router(rows)
        else:
            if jnp.shape(mask) != x.shape[:-1]:
                raise ValueError(f"mask must have shape {x.shape[:-1]}, got {jnp.shape(mask)}")
            keep = jnp.reshape(mask, (-1, 1)).astype(bool)
            rows = jnp.where(keep, rows, 0)  # NaN in padding must not reach any gradient.
            routing = self.router(rows)
            ids = jnp.where(keep, routing.experts, -1)
            routing = jax.tree.map(lambda field: jnp.where(keep, field, 0), routing)
            routing = dataclasses.replace(routing, experts=ids)

        rows = rows.astype(activation_dtype(self.dtype))
        # FFN workers hold the experts themselves.
        experts: Any = None if self.gate is None else self._experts(rows.dtype)
        if self.mesh is not None:
            routed = AllToAll.evenly(experts.gate.shape[0], self.mesh)(rows, routing, experts)
        elif self.exchange is None:
            routed = experts(rows, routing)
        else:
            routed = self.exchange.get_value()(rows, routing, experts)
        return routed, self._shared_experts(rows), routing

    def finish(self, routed: Array, shared: Array | None) -> Array:
        y = routed.astype(activation_dtype(self.dtype))
        return (y if shared is None else y + shared).astype(self.dtype)

    def _shared_experts(self, rows: Array) -> Array | None:
        if self.shared is None:
            return None
        y = self.shared(rows)
        if self.shared_gate is None:
            return y
        logit = _float32_product(rows, self.shared_gate, self.implementation)
        return (jax.nn.sigmoid(logit) * y).astype(y.dtype)

    def _experts(self, dtype: DTypeLike) -> Experts:
        stacks = [operand(w, dtype) for w in (self.gate, self.up, self.down)]
        adapters = (self.gate_adapter, self.up_adapter, self.down_adapter)
        gate, up, down = map(adapted, stacks, adapters)
        return Experts(gate, up, down, activation_group(stacks[0]), self.implementation)


def _float32_product(x: Array, kernel: nnx.Variable, implementation: Implementation) -> Array:
    wide = (each.astype(jnp.float32) for each in (x, kernel[...]))
    return ops.matmul(*wide, implementation=unless_pallas(implementation))


@dataclasses.dataclass(frozen=True)
class _Rule:
    """The arguments of `route` that a router fixes."""

    top_k: int
    scoring: str
    num_groups: int
    top_groups: int | None
    group_score: str
    normalize: bool
    scale: float


@functools.cache
def _check_rule(rule: _Rule, num_experts: int) -> None:
    """Has `route` refuse an impossible setup now, rather than at the first call."""
    route = functools.partial(ops.route, implementation="reference", **vars(rule))
    jax.eval_shape(route, jax.ShapeDtypeStruct((1, num_experts), jnp.float32))


def _with_leading_axes(routing: Routing, axes: tuple[int, ...]) -> Routing:
    return jax.tree.map(lambda field: field.reshape(*axes, field.shape[-1]), routing)
