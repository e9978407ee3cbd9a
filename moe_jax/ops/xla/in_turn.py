"""The CPU's grouped products: a loop over the tiles that hold rows, one expert at a time.

`lax.ragged_dot` would multiply every row by every expert there.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from moe_jax.ops.adapters import Products
from moe_jax.ops.core.target import Target
from moe_jax.ops.xla.arithmetic import contract
from moe_jax.ops.xla.product import product, transposed_product

_MOST_ROWS = 128


def products(starts: Int[Array, " E"], ends: Int[Array, " E"], target: Target) -> Products:
    groups = _Groups(starts, ends)

    def plain(x: Any, w: Any, dtype: Any) -> Array:
        multiply = functools.partial(product, target=target)
        return groups.map(multiply, x, w, w.shape[2]).astype(dtype)

    def transposed(dy: Array, w: Any, dtype: Any) -> Array:
        multiply = functools.partial(transposed_product, dtype=dtype, target=target)
        return groups.map(multiply, dy, w, w.shape[1]).astype(dtype)

    def outer(x: Array, dy: Array, dtype: Any) -> Array:
        def add_tile(expert: Array, tile: _Tile, total: Array) -> Array:
            left, right = (jnp.where(tile.is_own, tile.cut(a), 0) for a in (x, dy))
            part = contract("mi,mo->io", left, right, target)
            return lax.dynamic_update_index_in_dim(total, total[expert] + part, expert, axis=0)

        zeros = jnp.zeros((len(ends), x.shape[1], dy.shape[1]), jnp.float32)
        return groups.fold(add_tile, zeros, len(x)).astype(dtype)

    return Products(plain, transposed, outer)


@dataclasses.dataclass(frozen=True)
class _Tile:
    first: Int[Array, ""]
    is_own: Bool[Array, "C 1"]

    def cut(self, rows: Array) -> Array:
        return lax.dynamic_slice_in_dim(rows, self.first, len(self.is_own))


@dataclasses.dataclass(frozen=True)
class _Groups:
    starts: Int[Array, " E"]
    ends: Int[Array, " E"]

    def fold(self, visit: Callable[[Array, _Tile, Array], Array], state: Array, rows: int) -> Array:
        mean = min(-(-rows // len(self.ends)), _MOST_ROWS)
        size = min(1 << (mean - 1).bit_length(), rows)
        counts = (self.ends - self.starts + size - 1) // size
        tile_ends = jnp.cumsum(counts)

        def step(index: Array, state: Array) -> Array:
            expert = (index >= tile_ends).sum(dtype=jnp.int32)
            start = self.starts[expert] + (index - tile_ends[expert] + counts[expert]) * size
            first = jnp.minimum(start, rows - size)
            own = first + jnp.arange(size)[:, None]
            return visit(expert, _Tile(first, (own >= start) & (own < self.ends[expert])), state)

        return lax.fori_loop(0, tile_ends[-1], step, state)

    def map(self, multiply: Callable[[Any, Any], Array], x: Any, w: Any, width: int) -> Array:
        def write_tile(expert: Array, tile: _Tile, out: Array) -> Array:
            # The barrier keeps a conversion of the slice from being hoisted onto all the weights.
            weights, expert = lax.optimization_barrier((w, expert))
            y = multiply(jax.tree.map(tile.cut, x), jax.tree.map(lambda a: a[expert], weights))
            y = jnp.where(tile.is_own, y, tile.cut(out))
            return lax.dynamic_update_slice_in_dim(out, y, tile.first, axis=0)

        rows = len(jax.tree.leaves(x)[0])
        # The CPU would convert all of a 16-bit array to update a slice of it.
        return self.fold(write_tile, jnp.zeros((rows, width), jnp.float32), rows)
