"""How the grouped matmul is tiled for a call, and which other tilings are worth timing.

A table entry serves every shape of its regime. So its `rows` is an upper bound, and `splits`
follows from the shape unless it is given.
"""

import dataclasses
from typing import Any

from moe_jax.ops.backends import Tiles
from moe_jax.quant import QArray, effective_group, is_integer
from pallas_kernels.gpu.matmul_operands import PANEL_BYTES
from pallas_kernels.gpu.matmul_plan import Tiling
from pallas_kernels.gpu.row_tiles import ROW_ALIGNMENT

_ROWS = (8, 16, 32, 64, 96, 128, 160, 192, 256)
_LEAST_SPLIT_INPUTS = 1024


@dataclasses.dataclass(frozen=True)
class Product:
    """The sizes and formats of one launch."""

    rows: int
    experts: int | None
    inputs: int
    outputs: int
    kind: str
    groups: tuple[int, ...]  # of the weights and of the activations, where they have any
    unpacked: bool
    gated: bool
    transposed: bool = False  # The sum is along the weights' outputs.

    @classmethod
    def of(cls, rows: int, w: Any, activation_group: int | None, gated: bool = False) -> "Product":
        *experts, inputs, outputs = w.shape
        quantized = isinstance(w, QArray)
        sizes = (w.group_size, activation_group if is_integer(w) else None) if quantized else ()
        return cls(
            rows,
            experts[0] if experts else None,
            inputs,
            outputs,
            kind=w.kind if quantized else "float",
            groups=tuple(filter(None, (effective_group(size, inputs) for size in sizes))),
            unpacked=quantized and w.layout != "hopper",
            gated=gated,
        )

    def turned(self) -> "Product":
        return dataclasses.replace(self, inputs=self.outputs, outputs=self.inputs, transposed=True)

    @property
    def widened(self) -> bool:
        """Whether codes become bfloat16. Scaling short groups' sums takes longer than that."""
        if self.kind in ("float", "fp8"):
            return self.kind == "fp8"
        return self.transposed or any(size < PANEL_BYTES for size in self.groups)

    @property
    def rows_per_expert(self) -> int:
        return -(-self.rows // (self.experts or 1))

    @property
    def phase(self) -> str:
        decode, batch = (32, 256) if self.experts is None else (16, 96)
        rows = self.rows_per_expert
        return "decode" if rows <= decode else "batch" if rows <= batch else "prefill"

    @property
    def regime(self) -> str:
        words = (self.kind, self.groups and "grouped", self.phase, self.unpacked and "unpacked")
        return " ".join(word for word in words if isinstance(word, str))

    @property
    def most_rows(self) -> int:
        """As many as there are registers for, and shared memory for two steps of."""
        if self.transposed:
            return 256
        if self.groups and not self.widened:  # with two groups' sums in flight
            return 128 - 32 * self.gated - 32 * (self.kind == "int4")
        return 128 if self.gated or self.widened else 256

    def candidates(self) -> list[Tiles]:
        """Besides the default."""
        return self._settings()[1:]

    def _settings(self) -> list[Tiles]:
        if self.transposed and self.widened:
            return [{"panels": 1}, {"rows": 128}]
        if self.phase == "decode":
            settings = [(2, 2, 1), (2, 1, 2), (1, 2, 2), (1, 1, 3)]
            if self.kind == "int4":  # whose panels are twice as deep
                settings = [(1, 2, 1), (1, 3, 1), (1, 1, 2), (1, 1, 3)]
            return [{"panels": p, "warpgroups": w, "residents": r} for p, w, r in settings]
        if self.widened:  # Fewer rows leave room for more stages.
            return [{"panels": 1}, {"rows": 96}]
        if self.groups and self.kind == "int8" and not self.gated:  # Only a step's groups overlap.
            return [{"panels": 2}, {"panels": 1}]
        return [{"panels": 1}, {"panels": 2, "rows": self.most_rows // 64 * 32}]

    def tiling(self, tiles: Tiles) -> Tiling:
        tiling = Tiling(**{**self._settings()[0], "rows": self.most_rows, **tiles})
        if self.widened and (self.transposed or self.phase != "decode"):
            tiling = dataclasses.replace(tiling, panels=1)  # Older tables may ask for more.
        wanted = self.rows
        if self.experts is not None:  # room for an unaligned start and for uneven routing
            wanted = min(wanted, self.rows_per_expert * 5 // 4 + ROW_ALIGNMENT - 1)
        most = min(tiling.rows, self.most_rows)
        allowed = [rows for rows in _ROWS if rows <= most] or [_ROWS[0]]
        rows = next((rows for rows in allowed if rows >= wanted), allowed[-1])

        splits = 1
        if self.experts is None and not self.gated:
            items = -(-self.rows // rows) * -(-self.outputs // (64 * tiling.warpgroups))
            spare = tiling.multiprocessors * tiling.residents // items
            splits = tiles.get("splits") or max(min(spare, self.inputs // _LEAST_SPLIT_INPUTS), 1)
        return dataclasses.replace(tiling, rows=rows, splits=splits)
