"""The router and the mixture-of-experts layer."""

import dataclasses
import functools
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from moe_jax import ops
from moe_jax.nn.basic import (
    DEFAULT_INIT,
    MLP,
    Frozen,
    activation_group,
    check_input,
    check_sizes,
    operand,
    stacked_param,
)
from moe_jax.ops import Routing


class Router(nnx.Module):
    """Chooses `top_k` experts for each token, in float32.

    >>> Router(32, 8, 2, rngs=nnx.Rngs(0))(jnp.ones((1, 5, 32))).experts.shape
    (1, 5, 2)

    `scoring`, `num_groups`, `top_groups`, `group_score`, `normalize` and `scale` are `route`'s.
    With `use_bias`, the variable `bias` steers the choice but not the weights; it starts at zero
    and is not an `nnx.Param`.
    """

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
    ):
        check_sizes(hidden=hidden, num_experts=num_experts)
        self.hidden = hidden
        self.rule = _Rule(top_k, scoring, num_groups, top_groups, group_score, normalize, scale)
        _check_rule(self.rule, num_experts)
        self.kernel = nnx.Param(kernel_init(rngs.params(), (hidden, num_experts), param_dtype))
        self.bias = Frozen(jnp.zeros(num_experts, jnp.float32)) if use_bias else None

    def __call__(self, x: Float[Array, "... H"]) -> Routing:
        """The result keeps x's leading axes, and has every expert's score for balance losses."""
        check_input(x, self.hidden)
        rows = x.reshape(-1, self.hidden).astype(jnp.float32)
        logits = ops.matmul(rows, self.kernel[...].astype(jnp.float32))
        bias = None if self.bias is None else self.bias[...]
        return _with_leading_axes(ops.route(logits, bias=bias, **vars(self.rule)), x.shape[:-1])


class MoE(nnx.Module):
    """Routed SiLU-gated experts, plus shared experts that see every token.

    >>> layer = MoE(32, 16, 8, 2, num_shared=1, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((1, 5, 32))).shape
    (1, 5, 32)

    Args:
        width: of one expert.
        num_shared: shared experts, held as one MLP that many times as wide.
        dtype: of the computation; by default `param_dtype`. The router stays float32.
        **router_options: keywords of `Router`.
    """

    def __init__(
        self,
        hidden: int,
        width: int,
        num_experts: int,
        top_k: int,
        *,
        rngs: nnx.Rngs,
        num_shared: int = 0,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = DEFAULT_INIT,
        **router_options: Any,
    ):
        check_sizes(width=width)
        if num_shared != 0:
            check_sizes(num_shared=num_shared)
        self.dtype = jnp.dtype(param_dtype if dtype is None else dtype)
        self.router = Router(
            hidden, num_experts, top_k, rngs=rngs, kernel_init=kernel_init, **router_options
        )
        self.gate = stacked_param(num_experts, (hidden, width), kernel_init, param_dtype, rngs)
        self.up = stacked_param(num_experts, (hidden, width), kernel_init, param_dtype, rngs)
        self.down = stacked_param(num_experts, (width, hidden), kernel_init, param_dtype, rngs)
        self.shared = (
            MLP(hidden, num_shared * width, kernel_init, param_dtype, rngs) if num_shared else None
        )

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
            experts = jnp.where(keep, routing.experts, -1)
            routing = jax.tree.map(lambda field: jnp.where(keep, field, 0), routing)
            routing = dataclasses.replace(routing, experts=experts)

        rows = rows.astype(self.dtype)
        y = self._experts(rows, routing)
        if self.shared is not None:
            y += self.shared(rows)
        y = y.reshape(x.shape)
        return (y, _with_leading_axes(routing, x.shape[:-1])) if return_routing else y

    def _experts(self, rows: Array, routing: Routing) -> Array:
        gate, up, down = (operand(w, self.dtype) for w in (self.gate, self.up, self.down))
        return ops.moe_ffn(rows, routing, gate, up, down, activation_group=activation_group(gate))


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
