"""The online softmax of the attention kernels."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from pallas_kernels.tpu.common import LANES, float_dot, widen


class Softmax(NamedTuple):
    """References to each row's running values. The first two are repeated across the lanes."""

    top: Any
    total: Any
    weighted: Any

    @classmethod
    def scratch(cls, rows: tuple[int, ...], width: int) -> "Softmax":
        return cls(*(pltpu.VMEM((*rows, n), jnp.float32) for n in (LANES, LANES, width)))

    def at(self, *index: Any) -> "Softmax":
        return Softmax(*(ref.at[index] for ref in self))

    def reset(self) -> None:
        for ref, value in zip(self, (-jnp.inf, 0, 0), strict=True):
            ref[...] = jnp.full(ref.shape, value, jnp.float32)

    def update(
        self, logits: Array, values: Array, query_dtype: Any, value_scales: Array | None = None
    ) -> None:
        old_top = self.top[...]
        top = jnp.maximum(old_top, jnp.max(logits, axis=1, keepdims=True))
        shift = finite_shift(top)
        weights = jnp.exp(logits - widen(shift, logits.shape[1]))
        decay = jnp.exp(old_top - shift)
        self.top[...] = top
        self.total[...] = decay * self.total[...] + jnp.sum(weights, axis=1, keepdims=True)
        carried = widen(decay, values.shape[1]) * self.weighted[...]
        weights = weights if value_scales is None else weights * value_scales
        weights = weights.astype(jnp.promote_types(query_dtype, values.dtype))
        self.weighted[...] = carried + float_dot(weights, values)

    def results(self) -> tuple[Array, Array]:
        """The mean of the values, and the log-sum-exp across the lanes."""
        total, weighted = self.total[...], self.weighted[...]
        mean = weighted * widen(jnp.where(total == 0, 0, 1 / total), weighted.shape[1])
        return mean, self.top[...] + jnp.log(total)


def finite_shift(top: Array) -> Array:
    """What to subtract from logits, so that a row with no keys gets weights of zero."""
    return jnp.where(top == -jnp.inf, 0, top)


def merge(outs: Array, lses: Array) -> tuple[Array, Array]:
    """Joins the results for separate parts of the keys, which lie along the first axis."""
    if len(outs) == 1:
        return outs[0], lses[0]
    lse = jax.nn.logsumexp(lses, axis=0)
    return jnp.sum(outs * jnp.exp(lses - finite_shift(lse))[..., None], axis=0), lse
