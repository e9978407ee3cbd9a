"""`moe_ffn`'s two training ops, made of a Pallas back end's grouped products.

XLA moves the rows, applies the activation, and multiplies an adapter's thin factors.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.ops import xla
from moe_jax.ops.adapters import Products
from moe_jax.ops.backends import Kernel, Tiles
from moe_jax.ops.core.target import Target
from moe_jax.ops.xla.batch import RowBatch, Slots, Terms, Visit
from moe_jax.ops.xla.ffn import SumOverBatches
from moe_jax.ops.xla.product import with_adapter
from moe_jax.quant import AnyWeight, QArray, base_of, is_integer

_TRANSPOSED, _OUTER = "transposed_matmul", "weight_gradient"


def kernel(op: str, kernel_of: Callable[[str], Kernel | None], target: Target) -> Kernel | None:
    """None if the back end lacks a kernel that the op is made of."""
    is_forward = op == "moe_ffn_keeping"
    names = ("grouped_matmul", "moe_ffn") if is_forward else (_TRANSPOSED, _OUTER)
    parts = {name: part for name in names if (part := kernel_of(name))}
    if len(parts) < len(names):
        return None
    return (_keeping_kernel if is_forward else _backward_kernel)(parts, target)


def _in_one_batch(with_kernels: Callable[[Products, Array], Products]) -> SumOverBatches:
    """`with_kernels` gets XLA's products and the group sizes, and replaces some of the products."""

    def schedule(visit: Visit, slots: Slots, stacks: Any, target: Target, **_: Any) -> Terms:
        sizes = slots.ends - slots.starts

        def over(op: Callable[..., Array], **options: Any) -> Callable[..., Array]:
            return lambda a, b, dtype: op(a, b, sizes, out_dtype=dtype, target=target, **options)

        plain = over(xla.grouped_matmul, activation_group=None)
        in_xla = Products(plain, over(xla.transposed_matmul), over(xla.weight_gradient))
        return visit(RowBatch.of_all(slots, with_kernels(in_xla, sizes)))

    return schedule


def _options(w: AnyWeight, activation_group: int | None) -> dict[str, Any]:
    group = activation_group if is_integer(base_of(w)) else None
    return {"activation_group": group, "out_dtype": jnp.dtype(jnp.float32)}


def _keeping_kernel(parts: Mapping[str, Kernel], target: Target) -> Kernel:
    product = parts["grouped_matmul"]

    def run(*operands: Any, activation_group: int | None, tiles: Tiles) -> tuple[Array, Array]:
        def with_kernels(in_xla: Products, sizes: Array) -> Products:
            def plain(x: Any, w: AnyWeight, dtype: Any) -> Array:
                def multiply(rows: Any, matrix: Any, _: Target) -> Array:
                    if matrix is not base_of(w):
                        return in_xla.plain(rows, matrix, jnp.float32)
                    options = _options(w, activation_group)
                    return product.run(rows, matrix, sizes, **options, tiles=tiles)

                return with_adapter(multiply, x, w, target).astype(dtype)

            return in_xla._replace(plain=plain)

        how = {"activation_group": activation_group, "target": target}
        return xla.moe_ffn_keeping(*operands, **how, schedule=_in_one_batch(with_kernels))

    def as_gate(ask: Callable[..., Any], *operands: Any, activation_group: int | None) -> Any:
        x, experts, _, gate, *_ = operands
        rows, sizes = _rows(experts, x.shape[1], x.dtype), _sizes(gate)
        return ask(rows, base_of(gate), sizes, **_options(gate, activation_group))

    return Kernel(
        run,
        lambda *operands, **options: parts["moe_ffn"].refusal(*map(base_of, operands), **options),
        functools.partial(as_gate, product.regime),
        functools.partial(as_gate, product.candidates),
        takes_adapters=True,
    )


def _backward_kernel(parts: Mapping[str, Kernel], target: Target) -> Kernel:
    """A tile setting starts with the name of the product that it is for."""

    def run(*operands: Any, tiles: Tiles, **options: Any) -> tuple[Any, ...]:
        dtype = operands[3].dtype

        def with_kernels(in_xla: Products, sizes: Array) -> Products:
            def multiply(op: str, a: Array, b: Any, out_dtype: Any) -> Array:
                own = {k.removeprefix(f"{op}_"): n for k, n in tiles.items() if k.startswith(op)}
                a, b = a.astype(dtype), b.astype(dtype) if op == _OUTER else b
                return parts[op].run(a, b, sizes, out_dtype=out_dtype, tiles=own)

            transposed, outer = (functools.partial(multiply, op) for op in (_TRANSPOSED, _OUTER))
            return Products(in_xla.plain, transposed, outer, of_factors=in_xla)

        schedule = _in_one_batch(with_kernels)
        return xla.moe_ffn_backward(*operands, **options, target=target, schedule=schedule)

    def answers(question: str, *operands: Any) -> Iterator[tuple[str, Any]]:
        """Each product's answer to one of `Kernel`'s questions, gate's first."""
        _, experts, _, kept, _, *stacks = operands
        for w in map(base_of, stacks):
            x, dy = (_rows(experts, width, kept.dtype) for width in w.shape[1:])
            calls = {_TRANSPOSED: (dy, w, kept.dtype)}
            if not isinstance(w, QArray):
                calls[_OUTER] = (x, dy, w.dtype)
            for op, (a, b, dtype) in calls.items():
                yield op, getattr(parts[op], question)(a, b, _sizes(w), out_dtype=dtype)

    def refusal(*operands: Any, **_: Any) -> str | None:
        return next((f"{op}: {why}" for op, why in answers("refusal", *operands) if why), None)

    def candidates(*operands: Any, **_: Any) -> list[Tiles]:
        return [
            {f"{op}_{name}": size for name, size in tiles.items()}
            for op, settings in dict(answers("candidates", *operands)).items()
            for tiles in settings
        ]

    return Kernel(
        run,
        refusal,
        lambda *operands, **_: next(answers("regime", *operands))[1],
        candidates,
        takes_adapters=True,
    )


def _rows(experts: Any, width: int, dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((experts.size, width), dtype)


def _sizes(w: AnyWeight) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(w.shape[:1], jnp.int32)
