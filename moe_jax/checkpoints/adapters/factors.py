"""Cuts and joins changes of low rank, as the matrices that they belong to are cut and joined."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from moe_jax.nn.basic import Adapter


class Factors(NamedTuple):
    """The change `scale * a @ b`, on the host. None stands for no change."""

    a: Float[np.ndarray, "... I R"]
    b: Float[np.ndarray, "... R O"]
    scale: float

    @classmethod
    def of(cls, adapter: Adapter) -> "Factors":
        a, b = (np.asarray(factor[...], np.float32) for factor in (adapter.a, adapter.b))
        return cls(a, b, float(adapter.scale))

    def as_adapter(self) -> Adapter:
        return Adapter(jnp.asarray(self.a), jnp.asarray(self.b), self.scale)

    @property
    def rank(self) -> int:
        return self.a.shape[-1]

    def columns(self, start: int, count: int) -> "Factors | None":
        """The change to these outputs, without the ranks that only serve others."""
        b = self.b[..., start : start + count]
        others = (*range(b.ndim - 2), -1)
        kept = b.any(others) | ~self.b.any(others)  # An untrained rank may yet serve any.
        return Factors(self.a[..., kept], b[..., kept, :], self.scale) if kept.any() else None

    def b_for(self, scale: float) -> np.ndarray:
        """The b that gives the same change with another scale."""
        return self.b if scale == self.scale else self.b * np.float32(self.scale / scale)


def side_by_side(pieces: Sequence[Factors | None], widths: Sequence[int]) -> Factors | None:
    """The change to matrices that are joined along their outputs. Ranks add, unless a is shared."""
    if not (present := [piece for piece in pieces if piece]):
        return None
    first, scale = present[0], _common_scale(present)
    is_shared = all(np.array_equal(piece.a, first.a) for piece in present[1:])
    a = first.a if is_shared else np.concatenate([piece.a for piece in present], -1)
    b = np.zeros((*a.shape[:-2], a.shape[-1], sum(widths)), np.float32)
    row = column = 0
    for piece, width in zip(pieces, widths, strict=True):
        if piece:
            b[..., row : row + piece.rank, column : column + width] = piece.b_for(scale)
            row += 0 if is_shared else piece.rank
        column += width
    return Factors(a, b, scale)


def stacked(pieces: Sequence[Factors | None]) -> Factors | None:
    """The change to a stack of experts. Zeros fill each up to the largest rank."""
    if not (present := [piece for piece in pieces if piece]):
        return None
    rank, scale = max(piece.rank for piece in present), _common_scale(present)
    a = np.zeros((len(pieces), present[0].a.shape[0], rank), np.float32)
    b = np.zeros((len(pieces), rank, present[0].b.shape[1]), np.float32)
    for expert, piece in enumerate(pieces):
        if piece:
            a[expert, :, : piece.rank], b[expert, : piece.rank] = piece.a, piece.b_for(scale)
    return Factors(a, b, scale)


def _common_scale(pieces: Sequence[Factors]) -> float:
    """The largest, which is zero only if all are."""
    return max((piece.scale for piece in pieces), key=abs)
