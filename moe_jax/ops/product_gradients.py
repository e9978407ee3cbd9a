"""The ops that the products' backward passes are made of. They trust their arguments."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from moe_jax import reference
from moe_jax.ops import xla
from moe_jax.ops.adapters import Products
from moe_jax.ops.core.call import Op, spec
from moe_jax.ops.core.gradient import pull_through
from moe_jax.quant import Adapted, QArray, base_of
from moe_jax.reference.gradients import Wanted, wanted_parts

Run = Callable[..., Any]


def product_pull_back(forward: Op, run: Run, operands: tuple[Any, ...], dy: Any) -> tuple[Any, ...]:
    """Of `matmul`, or with a third operand of `grouped_matmul`. Unused gradients are dropped."""
    x, w, *sizes = operands
    if isinstance(x, QArray):  # Then the weights are integers.
        return (None,) * len(operands)
    groups = sizes[0] if sizes else None
    transposed, outer = (
        op if groups is None else grouped(op) for op in (TRANSPOSED_MATMUL, WEIGHT_GRADIENT)
    )
    products = Products(
        lambda x, w, dtype: run(forward, x, w, *sizes, activation_group=None, out_dtype=dtype),
        lambda dy, w, dtype: run(transposed, dy, w, groups, out_dtype=dtype),
        lambda x, dy, dtype: run(outer, x, dy, groups, out_dtype=dtype),
    )
    return (*products.pull_back(x, w, dy, x.dtype), *(None for _ in sizes))


def post_projection_pull_back(
    matmul: Op, run: Run, operands: tuple[Any, ...], dy: Any, activation_group: int | None
) -> tuple[Any, ...]:
    product = functools.partial(run, matmul, activation_group=activation_group, out_dtype=dy.dtype)

    def two_products(attention: Any, w_uv: Any, w_o: Any) -> Any:
        values = jax.vmap(product, in_axes=(1, 0), out_axes=1)(attention, w_uv)
        return product(values.reshape(len(values), -1), w_o)

    return pull_through(two_products, operands, dy)


def moe_ffn_pull_back(
    run: Run, operands: tuple[Any, ...], kept: Any, dy: Any, *, wanted: Any, **options: Any
) -> tuple[Any, ...]:
    tokens, stacks = operands[:3], operands[3:]
    flags = tuple(
        (base_of(w) is True, isinstance(w, Adapted) and bool(w.a or w.b)) for w in wanted[3:]
    )
    dx, d_weights, *parts = run(
        MOE_FFN_BACKWARD, *tokens, kept, dy, *stacks, wanted=flags, **options
    )
    d_stacks = (
        Adapted(d_base, da, db, w.scale) if isinstance(w, Adapted) else d_base
        for w, d_base, da, db in zip(stacks, parts[::3], parts[1::3], parts[2::3], strict=True)
    )
    return (dx, None, d_weights, *d_stacks)


@functools.cache
def grouped(op: Op) -> Op:
    """Rows that are sorted by expert are not independent."""
    return dataclasses.replace(op, row_operands=0, axes=None)


def _transposed_result(dy: Any, w: Any, sizes: Any, *, out_dtype: DTypeLike) -> Any:
    return jax.ShapeDtypeStruct((len(dy), w.shape[-2]), out_dtype)


def _outer_result(x: Any, dy: Any, sizes: Any, *, out_dtype: DTypeLike) -> Any:
    stack = () if sizes is None else sizes.shape
    return jax.ShapeDtypeStruct((*stack, x.shape[1], dy.shape[1]), out_dtype)


def _keeping_results(x: Any, experts: Any, weights: Any, gate: Any, *_: Any, **options: Any) -> Any:
    dtype = jnp.bfloat16 if x.dtype == jnp.bfloat16 else jnp.float32
    return spec(x), jax.ShapeDtypeStruct((*experts.shape, 2, gate.shape[-1]), dtype)


def _backward_results(
    x: Any, experts: Any, weights: Any, kept: Any, dy: Any, *stacks: Any, wanted: Wanted, **_: Any
) -> Any:
    return jax.tree.map(spec, (x, weights, *wanted_parts(stacks, wanted)))


TRANSPOSED_MATMUL = Op(
    "transposed_matmul",
    _transposed_result,
    reference.transposed_matmul,
    xla.transposed_matmul,
    row_operands=1,
    axes="T O, I O, _ -> T I",
)
WEIGHT_GRADIENT = Op(
    "weight_gradient",
    _outer_result,
    reference.weight_gradient,
    xla.weight_gradient,
    axes="T I, T O, _ -> I O",
)
MOE_FFN_KEEPING = Op(
    "moe_ffn_keeping",
    _keeping_results,
    reference.moe_ffn_keeping,
    xla.moe_ffn_keeping,
    row_operands=3,
    axes="T, T, T, E _ F, E _ F, E F _ -> T, T _ _ F",
)
MOE_FFN_BACKWARD = Op(
    "moe_ffn_backward",
    _backward_results,
    reference.moe_ffn_backward,
    xla.moe_ffn_backward,
    axes="T, T, T, T _ _ F, T, E _ F, E _ F, E F _ -> T, T, "
    "E _ F, E, E _ F, E _ F, E, E _ F, E F _, E F _, E",
)
