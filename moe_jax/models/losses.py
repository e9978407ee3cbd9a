"""The decoder's training losses: at each token on its own device, and then their means."""

from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from moe_jax.models.uncached import Rows, main_pass, mtp_pass
from moe_jax.ops import Routing

if TYPE_CHECKING:
    from moe_jax.models.decoder import Decoder


class Losses(NamedTuple):
    """Each is a mean over tokens, and zero if the model lacks the part.

    Attributes:
        next_token: the cross-entropy that `loss` gives.
        mtp: the multi-token-prediction layer's cross-entropy on the token after next.
        indexer: the indexers' KL losses, summed over the layers. It trains nothing else.
        routings: of each layer that has experts, the multi-token-prediction layer last.
    """

    next_token: Float[Array, ""]
    mtp: Float[Array, ""]
    indexer: Float[Array, ""]
    routings: tuple[Routing, ...]


class Term(NamedTuple):
    values: Float[Array, "B T"]  # Zero where they do not count.
    is_counted: Bool[Array, "B T"]

    def mean(self) -> Float[Array, ""]:
        return self.values.sum() / jnp.maximum(self.is_counted.sum(), 1)


def next_token_term(model: "Decoder", rows: Rows) -> tuple[Term, tuple[Routing, ...]]:
    hidden, routings, _ = main_pass(model, rows)
    return _predicting(model, hidden, rows.shifted()), routings


def all_terms(
    model: "Decoder", rows: Rows, *, dense: bool
) -> tuple[tuple[Term, Term, Term], tuple[Routing, ...]]:
    """In the order of `Losses`."""
    hidden, routings, indexer = main_pass(model, rows, dense=dense, with_loss=True)
    shifted = rows.shifted()
    next_token = _predicting(model, hidden, shifted)
    mtp = next_token._replace(values=jnp.zeros_like(next_token.values))
    if model.mtp:
        guessing = mtp_pass(model, shifted, hidden, dense=dense, with_loss=True)
        mtp = _predicting(model, guessing.hidden, shifted.shifted())
        routings, indexer = routings + guessing.routings, indexer + guessing.indexer_loss
    return (next_token, mtp, Term(indexer, rows.is_token)), routings


def _predicting(model: "Decoder", hidden: Float[Array, "B T H"], targets: Rows) -> Term:
    is_counted = targets.is_token
    if targets.loss_mask is not None:
        is_counted &= targets.loss_mask
    return Term(model.cross_entropy(hidden, targets.tokens, is_counted), is_counted)
