"""The weighted sum of each token's expert outputs, gathered and added in one pass."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from pallas_kernels.gpu.lanes import along_row, launch, share, store, vector_length


@dataclasses.dataclass(frozen=True)
class CombineTiles:
    vectors: int = 1  # 16-byte loads per thread and slot


def combine(
    y: Float[Array, "M H"],
    positions: Int32[Array, "T K"],
    weights: Float[Array, "T K"],
    *,
    dtype: Any = None,
    tiles: CombineTiles = CombineTiles(),
) -> Float[Array, "T H"]:
    """Sums `weights * y[positions]` in float32. A position outside `y` adds nothing."""
    rows, width = y.shape
    tokens, top_k = positions.shape
    thread_map, span = along_row(width, vector_length(y.dtype, width))
    tile = span * min(tiles.vectors, width // span)
    blocks_per_token = width // tile

    def body(y_ref: Any, positions_ref: Any, weights_ref: Any, out_ref: Any) -> None:
        block = lax.axis_index("block")
        token = lax.div(block, blocks_per_token)

        @share(lax.rem(block, blocks_per_token), tile, width)
        def add_slots(columns: Any) -> None:
            total = thread_map.broadcast(jnp.float32(0), (tile,))
            # No branches, so that all the slots' loads are in flight together.
            for k in range(top_k):
                row = positions_ref[token, k]
                used = (row >= 0) & (row < rows)
                values = thread_map.load(y_ref.at[jnp.where(used, row, 0), columns])
                total += jnp.where(used, values.astype(jnp.float32) * weights_ref[token, k], 0.0)
            store(out_ref.at[token, columns], total.astype(out_ref.dtype))

    out_type = jax.ShapeDtypeStruct((tokens, width), dtype or y.dtype)
    kernel = launch("combine", body, out_type, block=tokens * blocks_per_token)
    return kernel(y, positions, weights.astype(jnp.float32))
