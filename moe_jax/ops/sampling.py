"""The engine's choice of the next tokens. It is private, and trusts its arguments."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Int32, UInt32

from moe_jax import reference
from moe_jax.ops import xla
from moe_jax.ops.core.apply import apply
from moe_jax.ops.core.call import Implementation, Op


def draw(
    logits: Float[Array, "B vocab"],
    temperatures: Float[Array, " B"],
    top_ps: Float[Array, " B"],
    top_ks: Int[Array, " B"],
    keys: UInt32[Array, "B 2"],
    positions: Int[Array, " B"],
    *,
    implementation: Implementation = None,
) -> Int32[Array, " B"]:
    """Greedy at temperature 0. A row's draw depends on its own operands alone.

    Top-p applies to the tempered probabilities of what top-k left; a top-k of 0 leaves all. Equal
    logits are kept or dropped together. A row with NaN or +inf, or with nothing but -inf, gets
    `NO_TOKEN`.
    """
    operands = (logits, temperatures, top_ps, top_ks, keys, positions)
    return apply(_DRAW, *operands, implementation=implementation)


def _tokens(logits: Array, *settings: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(logits.shape[:1], jnp.int32)


_DRAW = Op("draw", _tokens, reference.draw, xla.draw, row_operands=6)
