"""Products over rows sorted by expert, with work that follows the experts in use.

`lax.ragged_dot` multiplies every row by every expert on most devices. Here each expert's rows are
cut into tiles, and a loop visits only tiles that hold rows.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.ops.core.target import Target
from moe_jax.ops.xla.arithmetic import contract, narrowed, prepare, product, transposed_product
from moe_jax.ops.xla.permute import take_rows
from moe_jax.quant import AnyWeight, QArray, Weight, base_of

_MOST_UNPACKED = 2**28  # Codes that are brought out of a kernel's layout at a time.


def grouped_matmul(
    x: Float[Array, "M I"] | QArray,
    w: Weight,
    group_sizes: Int[Array, " E"],
    *,
    activation_group: int | None,
    out_dtype: DTypeLike,
    target: Target,
) -> Float[Array, "M O"]:
    return multiply_groups(prepare(x, w, activation_group), w, group_sizes, out_dtype, target)


def multiply_groups(
    prepared: Any, w: AnyWeight, group_sizes: Array, dtype: DTypeLike, target: Target
) -> Float[Array, "M O"]:
    multiply = functools.partial(product, target=target)
    return _map_tiles(multiply, prepared, w, group_sizes, w.shape[2], dtype, target)


def transposed_matmul(
    dy: Float[Array, "M O"],
    w: Weight,
    group_sizes: Int[Array, " E"] | None,
    *,
    out_dtype: DTypeLike,
    target: Target,
) -> Float[Array, "M I"]:
    multiply = functools.partial(transposed_product, dtype=out_dtype, target=target)
    if group_sizes is None:
        return multiply(dy, w).astype(out_dtype)
    return _map_tiles(multiply, dy, w, group_sizes, w.shape[1], out_dtype, target)


def weight_gradient(
    x: Float[Array, "M I"],
    dy: Float[Array, "M O"],
    group_sizes: Int[Array, " E"] | None,
    *,
    out_dtype: DTypeLike,
    target: Target,
) -> Float[Array, "*E I O"]:
    x, dy = narrowed(x, out_dtype, target), narrowed(dy, out_dtype, target)
    if group_sizes is None:
        return contract("mi,mo->io", x, dy, target).astype(out_dtype)
    return _weight_gradient(x, dy, group_sizes, target).astype(out_dtype)


class _Tiling(NamedTuple):
    size: int
    starts: Int[Array, " E"]
    ends: Int[Array, " E"]
    counts: Int[Array, " E"]

    @classmethod
    def of(cls, group_sizes: Array, num_rows: int, target: Target) -> "_Tiling":
        mean = -(-num_rows // len(group_sizes))
        if target.platform == "cpu":
            size = min(mean, 128)
        else:  # Few rows are bound by reading weights, so leave room for busier experts.
            size = min(max(16, min(4 * mean, 64), min(2 * mean, 128), mean), 1024)
        size = min(1 << (size - 1).bit_length(), num_rows)
        ends = jnp.minimum(jnp.cumsum(group_sizes.clip(0, num_rows), dtype=jnp.int32), num_rows)
        starts = jnp.pad(ends[:-1], (1, 0))
        return cls(size, starts, ends, (ends - starts + size - 1) // size)

    def rows(self, expert: Any, tile: Array) -> tuple[Array, Array]:
        """The rows of an expert's tile, and which of them are that expert's."""
        first = self.starts[expert, None] + tile * self.size
        rows = first + jnp.arange(self.size, dtype=jnp.int32)
        return rows, rows < self.ends[expert, None]


def _visit_tiles(
    tiling: _Tiling,
    one_expert: Callable[[Array, Array, Array], Array],
    all_experts: Callable[[Array, Array], Array],
    initial: Array,
    num_rows: int,
    target: Target,
) -> Array:
    """Folds `one_expert(expert, tile, state)` or `all_experts(tile, state)` over the tiles."""
    tile_ends = jnp.cumsum(tiling.counts)

    def in_turn() -> Array:
        def step(index: Array, state: Array) -> Array:
            expert = (index >= tile_ends).sum(dtype=jnp.int32)
            return one_expert(expert, index - tile_ends[expert] + tiling.counts[expert], state)

        return lax.fori_loop(0, tile_ends[-1], step, initial)

    def side_by_side() -> Array:
        return lax.fori_loop(0, tiling.counts.max(), all_experts, initial)

    if target.is_sharded:  # Picking out one expert would make XLA gather sharded weights.
        return side_by_side()
    if target.platform == "cpu" or 3 * num_rows < len(tile_ends):
        return in_turn()
    # On an accelerator one batched product beats many small ones, unless most of it is padding.
    is_dense = tiling.counts.max() * len(tile_ends) <= 3 * tile_ends[-1]
    return lax.cond(is_dense, side_by_side, in_turn)


def _map_tiles(
    multiply: Callable[[Any, Any], Array],
    x: Any,
    w: AnyWeight,
    group_sizes: Array,
    width: int,
    dtype: Any,
    target: Target,
) -> Array:
    num_rows = len(jax.tree.leaves(x)[0])
    tiling = _Tiling.of(group_sizes, num_rows, target)

    def one_expert(expert: Array, tile: Array, out: Array) -> Array:
        # The barrier keeps a conversion of the slice from being hoisted onto all the weights.
        weights, expert = lax.optimization_barrier((w, expert))
        first = jnp.minimum(tiling.starts[expert] + tile * tiling.size, num_rows - tiling.size)
        rows = first + jnp.arange(tiling.size)[:, None]
        is_own = (rows >= tiling.starts[expert]) & (rows < tiling.ends[expert])
        cut = functools.partial(lax.dynamic_slice_in_dim, start_index=first, slice_size=tiling.size)
        y = multiply(jax.tree.map(cut, x), jax.tree.map(lambda leaf: leaf[expert], weights))
        y = jnp.where(is_own, y.astype(out.dtype), cut(out))
        return lax.dynamic_update_slice_in_dim(out, y, first, axis=0)

    def all_experts(tile: Array, out: Array) -> Array:
        rows, is_own = tiling.rows(slice(None), tile)
        y = _for_each_expert(multiply, take_rows(x, rows), w, target).astype(out.dtype)
        return out.at[jnp.where(is_own, rows, num_rows)].set(y, mode="drop")

    # The CPU would convert all of a 16-bit array to update a slice of it.
    out = jnp.zeros((num_rows, width), jnp.float32 if target.platform == "cpu" else dtype)
    return _visit_tiles(tiling, one_expert, all_experts, out, num_rows, target).astype(dtype)


def _for_each_expert(
    multiply: Callable[[Any, Any], Array], x: Any, w: AnyWeight, target: Target
) -> Array:
    """One batched product, or several if it would need a large unpacked copy of the weights."""
    is_packed = isinstance(base := base_of(w), QArray) and base.layout != "plain"
    if target.is_sharded or not is_packed or math.prod(w.shape) <= _MOST_UNPACKED:
        return jax.vmap(multiply)(x, w)
    most = max(_MOST_UNPACKED // math.prod(w.shape[1:]), 1)
    # A divisor, because splitting off a remainder could copy the weights.
    batch = max(n for n in range(1, most + 1) if w.shape[0] % n == 0)
    return lax.map(lambda operands: multiply(*operands), (x, w), batch_size=batch)


def _weight_gradient(x: Array, dy: Array, group_sizes: Array, target: Target) -> Array:
    tiling = _Tiling.of(group_sizes, len(x), target)

    def outer(expert: Any, tile: Array) -> Array:
        rows, is_own = tiling.rows(expert, tile)
        left, right = (jnp.where(is_own[..., None], take_rows(a, rows), 0) for a in (x, dy))
        return contract("...mi,...mo->...io", left, right, target)

    def one_expert(expert: Array, tile: Array, total: Array) -> Array:
        return lax.dynamic_update_index_in_dim(
            total, total[expert] + outer(expert, tile), expert, axis=0
        )

    def all_experts(tile: Array, total: Array) -> Array:
        return total + outer(slice(None), tile)

    zeros = jnp.zeros((len(group_sizes), x.shape[1], dy.shape[1]), jnp.float32)
    return _visit_tiles(tiling, one_expert, all_experts, zeros, len(x), target)
