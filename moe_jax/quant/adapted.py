"""A weight with a low-rank adapter, which the products take as one operand."""

import dataclasses
import functools
from typing import Any

import jax
from jaxtyping import Array, Float

from moe_jax.quant.qarray import Weight


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["base", "a", "b"], meta_fields=["scale"]
)
@dataclasses.dataclass(frozen=True, eq=False)
class Adapted:
    """Acts as `base + scale * a @ b`. Activations meet the factors unquantized."""

    base: Weight
    a: Float[Array, "... I R"]
    b: Float[Array, "... R O"]
    scale: float

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape


AnyWeight = Weight | Adapted


def base_of(w: Any) -> Any:
    return w.base if isinstance(w, Adapted) else w
