"""GPTQ (arXiv 2210.17323): rounds a matrix an input at a time, and later inputs make up for it.

With `covariance = U @ U.T` and U upper triangular, the expected squared error of the outputs is
`|U.T @ (weights - rounded)|^2`. Row k of that involves only inputs up to k, so each input in turn
takes the codes that bring its row nearest to zero. These are GPTQ's codes, found without its
inverse of the covariance.
"""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int8

from moe_jax.quant.weight_quantizer import nearest_codes

# Inputs go in blocks, and in blocks within those, so that most work is products.
_BLOCKS = (128, 8)

product = functools.partial(jnp.matmul, precision="highest")


def int4_codes(
    weights: Float[Array, "I O"], scales: Float[Array, "I O"], covariance: Float[Array, "I I"]
) -> Int8[Array, "I O"]:
    """Codes for these scales. `covariance`, of the inputs, must be positive definite."""
    size = len(weights)
    # The largest inputs go first, while there are the most others to make up for them.
    order = jnp.argsort(-jnp.diagonal(covariance))
    backwards = order[::-1]
    lower = lax.linalg.cholesky(covariance[backwards][:, backwards], symmetrize_input=False)
    feedback = jnp.tril((lower / jnp.diagonal(lower)).T[::-1, ::-1], -1)

    blocks = tuple(block for block in _BLOCKS if block < size)
    spare = (0, -size % max(blocks, default=1))
    weights, scales = (jnp.pad(a[order], (spare, (0, 0))) for a in (weights, scales))
    errors = _errors(weights, weights, scales, jnp.pad(feedback, spare), blocks)
    return nearest_codes(weights - errors, scales, "int4")[jnp.argsort(order)]


def _errors(
    targets: Array, weights: Array, scales: Array, feedback: Array, blocks: tuple[int, ...]
) -> Array:
    """`weights - rounded`, where row k is rounded from `targets[k] + feedback[k] @ errors`."""
    if not blocks:
        errors: list[Array] = []
        for k, target in enumerate(targets):
            target += sum(feedback[k, j] * error for j, error in enumerate(errors))
            errors.append(weights[k] - scales[k] * nearest_codes(target, scales[k], "int4"))
        return jnp.stack(errors)
    size = blocks[0]

    def round_block(index: Array, errors: Array) -> Array:
        own = functools.partial(lax.dynamic_slice_in_dim, start_index=index * size, slice_size=size)
        shifted = own(targets) + product(own(feedback), errors)  # Later rows are still zero.
        new = _errors(shifted, own(weights), own(scales), own(own(feedback), axis=1), blocks[1:])
        return lax.dynamic_update_slice_in_dim(errors, new, index * size, 0)

    return lax.fori_loop(0, len(targets) // size, round_block, jnp.zeros_like(targets))
