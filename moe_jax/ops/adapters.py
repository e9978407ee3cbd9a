"""A product's gradients, with or without an adapter, from plain products of any kind."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.quant import Adapted, AnyWeight, QArray


class Products(NamedTuple):
    """Each takes two operands and the result's dtype."""

    plain: Callable[..., Array]  # x @ w
    transposed: Callable[..., Array]  # dy @ w.T
    outer: Callable[..., Array]  # x.T @ dy
    of_factors: "Products | None" = None  # for an adapter's, if these do not suit them

    def pull_back(self, x: Array, w: AnyWeight, dy: Array, dx_dtype: Any) -> tuple[Array, Any]:
        """The gradients of x and w. A QArray's is None."""
        if not isinstance(w, Adapted):
            dw = None if isinstance(w, QArray) else self.outer(x, dy, w.dtype)
            return self.transposed(dy, w, dx_dtype), dw
        thin, wide = self.of_factors or self, jnp.dtype(jnp.float32)
        dx, d_base = self.pull_back(x, w.base, dy, dx_dtype)
        d_narrow, db = thin.pull_back(w.scale * thin.plain(x, w.a, wide), w.b, dy, wide)
        more, da = thin.pull_back(x, w.a, w.scale * d_narrow, wide)
        return (dx + more).astype(dx_dtype), Adapted(d_base, da, db, w.scale)
