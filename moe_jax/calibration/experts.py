"""Rounds one expert's three matrices, given the tokens that reach its layer."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from moe_jax.calibration.covariance import covariance, isotropic
from moe_jax.calibration.gptq import int4_codes, product
from moe_jax.quant import QArray
from moe_jax.quant.layouts import Format
from moe_jax.quant.qarray import encode
from moe_jax.quant.weight_quantizer import quantize_weights

# Added to a covariance, in units of its mean variance. GPTQ moves error into directions that the
# sample leaves empty, and other text fills them: with the usual 0.01, an expert of Granite errs
# more on text of another kind than if it were not calibrated.
_DAMPING = 0.5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExpertInputs:
    """The tokens as a layer's experts get them. Padding has weight zero."""

    rows: Float[Array, "T H"]
    experts: Int[Array, "T K"]
    weights: Float[Array, "T K"]
    pooled: Float[Array, "H H"]  # The covariance of all rows, for experts that get few.

    @staticmethod
    @jax.jit
    def of(rows: Array, experts: Array, weights: Array, mask: Bool[Array, " T"]) -> "ExpertInputs":
        pooled = covariance(rows, mask.astype(jnp.float32), isotropic(rows.shape[1]))
        return ExpertInputs(rows, experts, jnp.where(mask[:, None], weights, 0), pooled)


@functools.partial(jax.jit, static_argnames="format")
def round_expert(
    inputs: ExpertInputs,
    expert: int,
    gate: Float[Array, "F H"],
    up: Float[Array, "F H"],
    down: Float[Array, "H F"],
    *,
    format: Format,
) -> tuple[QArray, QArray, QArray]:
    """The three as `[in, out]`, with the scales that they would have without calibration."""
    format = dataclasses.replace(format, axis=-2)
    weights = jnp.sum(inputs.weights, axis=1, where=inputs.experts == expert)
    # Gate and up have the same inputs, so they are rounded as one matrix.
    gate_up = jnp.concatenate([gate.astype(jnp.float32), up.astype(jnp.float32)]).T

    def hidden(rows: Array) -> Array:
        gated, linear = jnp.split(product(rows, gate_up), 2, axis=1)
        return jax.nn.silu(gated) * linear

    codes, scales = _rounded(gate_up, covariance(inputs.rows, weights, inputs.pooled), format)
    halves = zip(jnp.split(codes, 2, axis=1), jnp.split(scales, 2, axis=1), strict=True)
    of_hidden = covariance(inputs.rows, weights, isotropic(len(gate)), hidden)
    first, second, last = *halves, _rounded(down.astype(jnp.float32).T, of_hidden, format)
    return encode(*first, format), encode(*second, format), encode(*last, format)


def _rounded(matrix: Float[Array, "I O"], of_inputs: Array, format: Format) -> tuple[Array, Array]:
    size = len(matrix)
    scales = quantize_weights(matrix, format).scales
    by_input = scales[jnp.arange(size) // (format.group_size or size)]
    return int4_codes(matrix, by_input, of_inputs + _DAMPING * isotropic(size)), scales
