"""The case of Native Sparse Attention's compression."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

import moe_jax as mj
from moe_jax.measure.cases import Case, Operands
from moe_jax.ops.core.call import Implementation


@dataclasses.dataclass(frozen=True, kw_only=True)
class NsaCompress(Case):
    """Packed sequences. In an edge case, NaN follows the last."""

    op = "nsa_compress"
    lengths: tuple[int, ...]
    width: int
    heads: int = 4
    block: int = 32
    stride: int = 16

    def operands(self, key: Array, device_kind: str | None) -> Operands:
        x_key, weight_key = jax.random.split(key)
        x = self.normal(x_key, sum(self.lengths), self.heads, self.width)
        if self.edge:
            x = jnp.pad(x, ((0, self.block + 1), (0, 0), (0, 0)), constant_values=jnp.nan)
        weight = jax.random.normal(weight_key, (self.block, self.heads))
        return x, weight, jnp.array(self.lengths, jnp.int32)

    def call(self, *operands: Any, implementation: Implementation | None) -> Any:
        return mj.nsa_compress(*operands, stride=self.stride, implementation=implementation)[0]
