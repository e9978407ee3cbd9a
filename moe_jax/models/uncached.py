"""The decoder's passes over whole sequences, with no cache. They see one device's share."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from moe_jax.models.block import Block, Context
from moe_jax.nn.causal import per_token
from moe_jax.nn.paging import integers
from moe_jax.ops import Routing

if TYPE_CHECKING:
    from moe_jax.models.decoder import Decoder

_PADDING = -(2**31)  # Its segment id.


class Rows(NamedTuple):
    """A call's arguments. Each is None or [B, T], so that all can be split among devices."""

    tokens: Int[Array, "B T"]
    positions: Int[Array, "B T"] | None = None
    segment_ids: Int[Array, "B T"] | None = None
    mask: Bool[Array, "B T"] | None = None
    loss_mask: Bool[Array, "B T"] | None = None

    @classmethod
    def checked(
        cls, tokens: Any, positions: Any = None, segment_ids: Any = None, **masks: Any
    ) -> "Rows":
        tokens, arrays = integers("tokens", tokens, ("B", "T")), {}
        for name, given in {"positions": positions, "segment_ids": segment_ids}.items():
            if given is not None:
                arrays[name] = per_token(name, given, given, tokens)
        for name, given in masks.items():
            if given is not None:
                arrays[name] = mask = jnp.asarray(given).astype(bool)
                if mask.shape != tokens.shape:
                    raise ValueError(f"{name} must have shape {tokens.shape}, got {mask.shape}")
        return cls(tokens, **arrays)

    @property
    def context(self) -> Context:
        """Padding is a segment of its own."""
        segment_ids = self.segment_ids
        if self.mask is not None:
            segments = jnp.zeros_like(self.tokens) if segment_ids is None else segment_ids
            segment_ids = jnp.where(self.mask, segments.astype(jnp.int32), _PADDING)
        return Context(self.positions, segment_ids, self.mask)

    @property
    def is_token(self) -> Bool[Array, "B T"]:
        return jnp.ones_like(self.tokens, bool) if self.mask is None else self.mask

    def shifted(self) -> "Rows":
        """Each token's successor in its place. The last of a row or a segment becomes padding."""
        has_next = self.is_token.at[:, -1].set(False)
        if (segment_ids := self.context.segment_ids) is not None:
            has_next &= segment_ids == _following(segment_ids)
        loss_mask = None if self.loss_mask is None else _following(self.loss_mask)
        return self._replace(tokens=_following(self.tokens), mask=has_next, loss_mask=loss_mask)


class Pass(NamedTuple):
    """What a stack of blocks makes of `Rows`. Both arrays are zero for padding."""

    hidden: Float[Array, "B T H"]  # After the final norm.
    routings: tuple[Routing, ...]
    indexer_loss: Float[Array, "B T"]


def main_pass(model: "Decoder", rows: Rows, **how: bool) -> Pass:
    """`how` has keywords of `MLA.attend`."""
    x = model.embed(rows.tokens, rows.mask)
    x, routings, indexer_loss = _through(model.blocks, x, rows.context, remat=model.remat, **how)
    return Pass(model.norm(x), routings, indexer_loss)


def mtp_pass(model: "Decoder", shifted: Rows, hidden: Float[Array, "B T H"], **how: bool) -> Pass:
    """From the main pass's state at each token, and the token that follows it."""
    mtp = model.require_mtp()
    x = mtp.stream(model.embed(shifted.tokens, shifted.mask), hidden)
    x, routings, indexer_loss = _through([mtp.block], x, shifted.context, remat=model.remat, **how)
    return Pass(mtp.norm(x), routings, indexer_loss)


def logits(model: "Decoder", rows: Rows, *, return_routing: bool) -> Any:
    hidden, routings, _ = main_pass(model, rows)
    return (model.project(hidden), routings) if return_routing else model.project(hidden)


def mtp_logits(model: "Decoder", rows: Rows) -> Float[Array, "B T-1 vocab"]:
    guessing = mtp_pass(model, rows.shifted(), main_pass(model, rows).hidden)
    return model.project(guessing.hidden)[:, :-1]


def all_routings(model: "Decoder", rows: Rows) -> tuple[Routing, ...]:
    hidden, routings, _ = main_pass(model, rows)
    return routings + (mtp_pass(model, rows.shifted(), hidden).routings if model.mtp else ())


def _through(
    blocks: Iterable[Block], x: Float[Array, "B T H"], context: Context, **how: bool
) -> tuple[Float[Array, "B T H"], tuple[Routing, ...], Float[Array, "B T"]]:
    routings, indices, indexer_loss = [], None, jnp.zeros_like(x[..., 0])
    for block in blocks:
        (x, indices, loss), routing = block(x, context, indices, **how)
        routings += [] if routing is None else [routing]
        indexer_loss = indexer_loss if loss is None else indexer_loss + loss
    if (mask := context.mask) is not None:
        x, indexer_loss = jnp.where(mask[..., None], x, 0), jnp.where(mask, indexer_loss, 0)
    return x, tuple(routings), indexer_loss


def _following(values: Array) -> Array:
    return jnp.roll(values, -1, axis=1)
