"""Sorting tokens by expert, and summing the experts' rows back into tokens."""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax import quant, reference
from moe_jax.ops import checks, xla
from moe_jax.ops.core.apply import apply
from moe_jax.ops.core.call import Implementation, Op
from moe_jax.quant import QArray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Dispatch:
    """Tokens copied once for each of their experts, and sorted by expert, token and slot.

    Attributes:
        rows: the copies. Those past `sum(group_sizes)` are zero.
        group_sizes: how many rows each expert has.
        positions: the row of each token's each slot, or -1 where the slot was skipped.
    """

    rows: Float[Array, "T*K H"] | QArray
    group_sizes: Int[Array, " E"]
    positions: Int[Array, "T K"]


def dispatch(
    x: Float[Array, "T H"] | QArray,
    experts: Int[Array, "T K"],
    num_experts: int,
    *,
    quantize: Literal["int8"] | None = None,
    group_size: int | None = None,
    implementation: Implementation = None,
) -> Dispatch:
    """Groups tokens by expert, ready for `grouped_matmul`.

    >>> moved = dispatch(jnp.array([[1.0], [2.0]]), jnp.array([[2], [0]]), 3)
    >>> moved.rows.tolist(), moved.group_sizes.tolist()
    ([[2.0], [1.0]], [1, 0, 1])

    Args:
        x: the tokens. A QArray must be quantized along its last axis, and stays quantized.
        experts: each token's expert ids. An id outside [0, num_experts) is skipped.
        num_experts: E.
        quantize: "int8" quantizes the rows on the way, which saves a pass over memory. Quantized
            rows carry no gradient; to train, let `grouped_matmul` quantize them.
        group_size: how many columns then share a scale; None for a whole row.
        implementation: "reference", "xla", "native" or "pallas"; None takes the fastest.
    """
    x, experts = checks.rows("x", x), checks.integers("experts", experts)
    checks.shapes(x=(x, "T H"), experts=(experts, "T K"))
    checks.indexable("tokens x slots", experts.size)
    checks.one_of("quantize", quantize, ("int8", None))
    if quantize and isinstance(x, QArray):
        raise ValueError(f"quantize={quantize!r} needs a float x, but x is already {x.kind}")
    if group_size is not None and not quantize:
        raise ValueError(f"group_size={group_size!r} needs quantize='int8'")
    results = apply(
        _DISPATCH,
        _undifferentiated(x) if quantize else x,
        experts,
        implementation=implementation,
        num_experts=checks.positive("num_experts", num_experts),
        quantize=quantize,
        group_size=checks.optional_positive("group_size", group_size),
    )
    return Dispatch(*results)


def combine(
    y: Float[Array, "T*K H"],
    dispatch: Dispatch,
    weights: Float[Array, "T K"],
    *,
    implementation: Implementation = None,
) -> Float[Array, "T H"]:
    """Sums each token's rows of `y` by their weights, in float32, and rounds once to `y`'s dtype.

    Args:
        y: the experts' outputs, in the order of `dispatch.rows`.
        dispatch: what `dispatch` returned. A slot that it skipped adds nothing, even if NaN.
        weights: each slot's weight.
        implementation: "reference", "xla", "native" or "pallas"; None takes the fastest.
    """
    checks.instance("dispatch", dispatch, Dispatch)
    y, weights = checks.floats("y", y), checks.floats("weights", weights).astype(jnp.float32)
    positions = checks.integers("dispatch.positions", dispatch.positions)
    checks.shapes(y=(y, "M H"), dispatch=(positions, "T K"), weights=(weights, "T K"))
    if len(y) != positions.size:
        raise ValueError(f"y must have {positions.size} rows, one for each slot, got {y.shape}")
    return apply(_COMBINE, y, positions, weights, implementation=implementation)


@jax.custom_jvp
def _undifferentiated(x: Any) -> Any:
    return x


@_undifferentiated.defjvp
def _refuse_gradient(primals: Any, tangents: Any) -> Any:
    raise ValueError(
        "dispatch(quantize='int8') has no gradient; dispatch float rows, and grouped_matmul will "
        "quantize them and pass the gradient straight through"
    )


def _dispatch_results(
    x: Any, experts: Any, *, num_experts: int, quantize: Any, group_size: int | None
) -> Any:
    if quantize:
        to_codes = functools.partial(quant.quantize, kind=quantize, axis=-1, group_size=group_size)
        x = jax.eval_shape(to_codes, x)
    rows = jax.tree.map(lambda a: jax.ShapeDtypeStruct((experts.size, a.shape[1]), a.dtype), x)
    return rows, jax.ShapeDtypeStruct((num_experts,), jnp.int32), experts


def _combine_result(y: Any, positions: Any, weights: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((len(positions), y.shape[1]), y.dtype)


_DISPATCH = Op(
    "dispatch", _dispatch_results, reference.dispatch, xla.dispatch, xla.dispatch_backward
)
_COMBINE = Op("combine", _combine_result, reference.combine, xla.combine)
