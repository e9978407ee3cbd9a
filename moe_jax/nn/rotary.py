"""Rotary position embedding, with YaRN's context extension."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moe_jax.nn.basic import unless_pallas
from moe_jax.ops import Implementation
from moe_jax.ops.rowwise import rotate


@dataclasses.dataclass(frozen=True)
class Yarn:
    """YaRN (arXiv 2309.00071): stretches a context of `original_length` by `factor`.

    With g(m) = 1 + 0.1 m ln(factor), the default softmax scale grows by g(mscale_all_dim)^2.
    Cosines and sines are multiplied by `attention_factor`, or else by
    g(mscale) / g(mscale_all_dim).

    >>> round(192**-0.5 * Yarn(40, mscale_all_dim=1).softmax_gain, 6)
    0.135234
    """

    factor: float
    _: dataclasses.KW_ONLY
    original_length: int = 4096
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float = 1.0
    mscale_all_dim: float = 0.0
    attention_factor: float | None = None

    def __post_init__(self) -> None:
        for name in ("factor", "original_length", "beta_fast", "beta_slow"):
            if not getattr(self, name) > 0:
                raise ValueError(f"YaRN's {name} must be positive, got {getattr(self, name)}")

    def _gain(self, mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(self.factor, 1))

    @property
    def softmax_gain(self) -> float:
        return self._gain(self.mscale_all_dim) ** 2

    @property
    def amplitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        return self._gain(self.mscale) / self._gain(self.mscale_all_dim)


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Turns pairs of the first `width` features by angles proportional to the position."""

    width: int
    theta: float
    interleaved: bool  # Pairs are adjacent features, rather than one from each half.
    yarn: Yarn | None = None

    def __post_init__(self) -> None:
        if self.width % 2:
            raise ValueError(f"the rotary width must be even, got {self.width}")
        if not self.theta > 1:
            raise ValueError(f"rope_theta must be above 1, got {self.theta}")

    def softmax_scale(self, head_dim: int) -> float:
        return head_dim**-0.5 * (self.yarn.softmax_gain if self.yarn else 1.0)

    def ramp(self) -> tuple[int, int]:
        """The last pair that YaRN leaves alone, and the first that it stretches in full."""
        if not (yarn := self.yarn):
            return self.width, self.width

        def pair_turning(times: float) -> float:
            period = yarn.original_length / (2 * math.pi * times)
            return self.width * math.log(period) / (2 * math.log(self.theta))

        low = max(math.floor(pair_turning(yarn.beta_fast)), 0)
        return low, min(math.ceil(pair_turning(yarn.beta_slow)), self.width - 1)

    def frequencies(self) -> np.ndarray:
        pair = np.arange(self.width // 2)
        frequencies = self.theta ** (-2 * pair / self.width)
        if yarn := self.yarn:
            low, high = self.ramp()
            stretched = np.clip((pair - low) / max(high - low, 0.001), 0, 1)
            frequencies *= 1 - stretched + stretched / yarn.factor
        return frequencies.astype(np.float32)

    def __call__(
        self,
        x: Float[Array, "*T N R"],
        positions: Int[Array, "*T"],
        implementation: Implementation = None,
    ) -> Float[Array, "*T N R"]:
        angles = positions[..., None].astype(jnp.float32) * self.frequencies()
        amplitude = self.yarn.amplitude if self.yarn else 1.0
        turns = amplitude * jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=-2)
        # As one array behind a barrier, they are computed once, not for every head and layer.
        turns, how = jax.lax.optimization_barrier(turns), unless_pallas(implementation)
        return rotate(x, turns, interleaved=self.interleaved, implementation=how)
