"""The scales of an int8 cache, which travel with its pages and lie along the lanes.

In HBM a page has whole rows of 128 scales, the last of them padded. A copy takes whole rows, so a
short page fills only the start of its row in the buffer too.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float32

from pallas_kernels.tpu.common import LANES, divide


def refusal(page_size: int) -> str | None:
    if page_size % LANES and LANES % page_size:
        return f"the size of int8 pages must divide {LANES} or be a multiple of it, got {page_size}"
    return None


def in_rows(scales: Float32[Array, "P padded_S 1"]) -> Float32[Array, "rows 1 128"]:
    """XLA stores them this way already, so nothing moves."""
    return scales.reshape(-1, 1, LANES)


def buffer(block_keys: int, page_size: int) -> Any:
    return pltpu.VMEM((2, block_keys // min(page_size, LANES), 1, LANES), jnp.float32)


@dataclasses.dataclass(frozen=True)
class PageScales:
    """Slices of keys are whole pieces, and a piece is a short page or whole rows."""

    rows: Any
    buffer: Any
    page_size: int

    @property
    def row_keys(self) -> int:
        return min(self.page_size, LANES)

    def source(self, page: Array, keys: Any) -> Any:
        return self.rows.at[self._rows_of(keys, page * pl.cdiv(self.page_size, LANES))]

    def target(self, half: Array, keys: Any) -> Any:
        return self.buffer.at[half, self._rows_of(keys)]

    def read(self, half: Array, keys: Any) -> Float32[Array, "1 keys"]:
        rows = self.target(half, keys)
        return jnp.concatenate([rows[i][:, : self.row_keys] for i in range(rows.shape[0])], axis=1)

    def _rows_of(self, keys: Any, first: Any = 0) -> Any:
        return pl.ds(first + divide(keys.start, self.row_keys), keys.size // self.row_keys)
