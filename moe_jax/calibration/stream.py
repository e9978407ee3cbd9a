"""Takes the samples through a decoder whose blocks need to exist only one at a time."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from moe_jax.calibration.experts import ExpertInputs
from moe_jax.calibration.samples import PADDING, Samples
from moe_jax.models.block import Block, traced_once
from moe_jax.models.decoder import Decoder
from moe_jax.models.mtp import MTP


class ResidualStream:
    """Stages run a window at a time, which bounds their temporary memory."""

    def __init__(self, model: Decoder, samples: Samples):
        self._segments = samples.segments[:, None]
        self._masks = self._segments != PADDING
        self._windows = list(model.embed(jnp.asarray(samples.tokens[:, None]), None))
        self._indices: list[Array | None] = [None] * len(self._windows)
        # The model will have given up its embedding and norm by the time that they are needed.
        self._embedded, self._norm = [*self._windows] if model.mtp else [], nnx.clone(model.norm)

    def enter(self, mtp: MTP) -> None:
        """Goes on from the last block. A token counts only if its segment has a next one."""
        pairs = zip(self._embedded, self._windows, strict=True)
        self._windows = [mtp.stream(jnp.roll(e, -1, axis=1), self._norm(x)) for e, x in pairs]
        self._masks &= np.diff(self._segments, append=PADDING) == 0

    def attend(self, block: Block) -> None:
        for index, segments in enumerate(self._segments):
            attended = block.attend(self._windows[index], None, segments, self._indices[index])
            self._windows[index], self._indices[index] = attended.out, attended.indices

    def expert_inputs(self, block: Block) -> ExpertInputs:
        """What `feed_forward` would give the block's experts. It does not need their weights."""
        routed = [_routed(block, x) for x in self._windows]
        return ExpertInputs.of(
            *map(jnp.concatenate, zip(*routed, strict=True)), self._masks.ravel()
        )

    def feed_forward(self, block: Block) -> None:
        for index, mask in enumerate(self._masks):
            self._windows[index] = block.feed_forward(self._windows[index], mask)[0]

    def is_finite(self) -> bool:
        return all(map(_is_finite, self._windows))


@traced_once
def _routed(block: Block, x: Array) -> tuple[Array, Array, Array]:
    rows = block.ffn_norm(x[0])
    routing = block.ffn.router(rows)
    return rows, routing.experts, routing.weights


@jax.jit
def _is_finite(x: Array) -> Array:
    return jnp.isfinite(x).all()
