"""The cases of the ops that training adds to the products."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from moe_jax.measure.cases import Case, MoeFfn, Operands
from moe_jax.ops import product_gradients as ops
from moe_jax.ops.core.apply import apply
from moe_jax.ops.core.call import Implementation

_STRAY_ROWS = 5  # of an edge workload, which are in no group and hold NaN


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ProductGradient(Case):
    """Of a product with weights `[depth, columns]`. One number for `sizes` means one matrix."""

    sizes: tuple[int, ...] | int
    depth: int
    columns: int
    dy_dtype: str | None = None

    def rows(self, key: Array, width: int) -> Array:
        rows = self.normal(key, int(np.sum(self.sizes)), width)
        stray = _STRAY_ROWS if self.edge and np.ndim(self.sizes) else 0
        return jnp.pad(rows, ((0, stray), (0, 0)), constant_values=jnp.nan)

    def dy(self, key: Array) -> Array:
        return self.rows(key, self.columns).astype(self.dy_dtype or self.dtype)

    def group_sizes(self) -> Array | None:
        return jnp.array(self.sizes, jnp.int32) if np.ndim(self.sizes) else None

    def call(self, *operands: Any, implementation: Implementation | None) -> Any:
        op = ops.TRANSPOSED_MATMUL if self.op == "transposed_matmul" else ops.WEIGHT_GRADIENT
        op = op if operands[2] is None else ops.grouped(op)
        out = apply(op, *operands, implementation=implementation, out_dtype=jnp.dtype(self.dtype))
        return lax.collapse(out, 0, -1)

    def operations(self) -> int:
        return 2 * int(np.sum(self.sizes)) * self.depth * self.columns

    def float_operations(self) -> int:
        return self.operations()


class TransposedMatmul(_ProductGradient):
    op = "transposed_matmul"

    def operands(self, key: Array, device_kind: str | None) -> Operands:
        dy_key, w_key = jax.random.split(key)
        w = self.weight(w_key, device_kind, *np.shape(self.sizes), self.depth, self.columns)
        return self.dy(dy_key), w, self.group_sizes()

    def sample(self, rows: Array, *operands: Any) -> Operands:
        dy, w, sizes = operands
        if sizes is not None:
            sizes = jnp.diff((rows < jnp.cumsum(sizes)[:, None]).sum(axis=1), prepend=0)
        return dy[rows], w, sizes


class WeightGradient(_ProductGradient):
    """Its result has a row for each input of each expert."""

    op = "weight_gradient"

    def operands(self, key: Array, device_kind: str | None) -> Operands:
        x_key, dy_key = jax.random.split(key)
        return self.rows(x_key, self.depth), self.dy(dy_key), self.group_sizes()

    def sample(self, rows: Array, *operands: Any) -> Operands:
        x, dy, _ = operands
        experts, inputs = jnp.divmod(rows, self.depth)
        owners = np.repeat(np.arange(np.size(self.sizes)), self.sizes)
        return jnp.where(owners[:, None] == experts, x[:, inputs], 0), dy, None


class MoeFfnKeeping(MoeFfn):
    op = "moe_ffn_keeping"

    def call(self, *operands: Any, implementation: Implementation | None) -> Any:
        x, routing, *stacks = operands
        operands = x, routing.experts, routing.weights, *stacks
        options = MoeFfn.options(self)
        return apply(ops.MOE_FFN_KEEPING, *operands, implementation=implementation, **options)


class MoeFfnBackward(MoeFfnKeeping):
    """Float stacks get gradients. In a large workload, only the XLA version checks them."""

    op = "moe_ffn_backward"

    def operands(self, key: Array, device_kind: str | None) -> Operands:
        forward_key, dy_key = jax.random.split(key)
        x, routing, *stacks = super().operands(forward_key, device_kind)
        kept = super().call(x, routing, *stacks, implementation="xla")[1]
        return x, routing.experts, routing.weights, kept, self.normal(dy_key, *x.shape), *stacks

    def call(self, *operands: Any, implementation: Implementation | None) -> Any:
        options = {"wanted": ((self.precision.kind is None, False),) * 3, **self.options()}
        dx, d_weights, *parts = apply(
            ops.MOE_FFN_BACKWARD, *operands, implementation=implementation, **options
        )
        # Alone, a token's few routing gradients can all be too near zero for a relative error.
        of_tokens = jnp.concatenate([dx, d_weights.astype(dx.dtype)], axis=1)
        return of_tokens, *(lax.collapse(d, 0, -1) for d in parts if d is not None)

    def sample(self, rows: Array, *operands: Any) -> Operands:
        return *(x[rows] for x in operands[:5]), *operands[5:]

    def expected(self, rows: np.ndarray, *operands: Any) -> Any:
        of_tokens, *of_stacks = super().expected(rows, *operands)
        return of_tokens, *(d if self.edge else None for d in of_stacks)

    def operations(self) -> int:
        return super().operations() * (1 if self.precision.kind else 2)

    def float_operations(self) -> int:
        return self.operations()

    def unread_bytes(self, *operands: Any) -> int:
        return super().unread_bytes(*operands[3:])

    def tolerance(self) -> float:
        return 3e-2  # Every step between the products rounds to bfloat16.
