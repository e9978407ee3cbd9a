"""What drafts cost, and how many are worth it.

It counts and never times, so all processes of a mesh decide alike.
"""

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

from moe_jax.models import Decoder
from moe_jax.models.block import Block
from moe_jax.models.config import Config
from moe_jax.models.specs import LayerSpec
from moe_jax.quant import total_bytes
from moe_jax.serving.inputs import FEWEST_TOKENS, next_power_of_two

# In steps of one token. They are rough figures for a CPU, and err towards fewer drafts.
_READING_COST = 0.64  # Of reading once more all the weights that a token uses.
_TOKEN_COST = 0.1  # Of a token's arithmetic.
_SLOT_COST = 0.03  # Of the part of it that padding has too.


class Experts(NamedTuple):
    """What the cost of one more token depends on."""

    share: float  # Of the routed experts, that one token uses.
    weight: float = 0.7  # Their part of the bytes that it reads. This is Granite's.

    @classmethod
    def of(cls, config: Config) -> "Experts":
        return cls(min((moe.top_k / moe.num_experts for moe in config.moes), default=1.0))

    @classmethod
    def weighed(cls, model: Decoder) -> "Experts":
        routed = sum(map(_routed_bytes_read, model.blocks, model.config.layers))
        return cls.of(model.config)._replace(weight=routed / _step_bytes(model))


def draft_lengths(
    chances: Sequence[Sequence[float]], room: int, experts: Experts, overhead: float = 0.0
) -> tuple[dict[int, int], float]:
    """The lengths, by request, that promise the most tokens for their cost; and that speed-up.

    Args:
        chances: of each request's guess.
        room: the most tokens in all drafts together.
        overhead: what guessing costs, as a share of a step without drafts.
    """
    if not (count := len(chances)):
        return {}, 1.0
    ranked = sorted((-chance, index) for index, each in enumerate(chances) for chance in each)
    plain = step_cost(count, count, experts)
    expected, best_rate, best = float(count), count / (plain + overhead * plain), 0
    for drafted, (negated, _) in enumerate(ranked[: max(room, 0)], 1):
        expected, tokens = expected - negated, count + drafted
        cost = step_cost(tokens, max(next_power_of_two(tokens), FEWEST_TOKENS), experts)
        if (rate := expected / (cost + overhead * plain)) > best_rate:
            best_rate, best = rate, drafted
    return collections.Counter(index for _, index in ranked[:best]), best_rate / (count / plain)


@functools.cache
def step_cost(tokens: int, slots: int, experts: Experts) -> float:
    """Tokens often share experts, so each costs less than the one before."""
    share, weight = experts
    reading = _READING_COST * weight * ((1 - (1 - share) ** tokens) / share - 1)
    return 1 + reading + _TOKEN_COST * (tokens - 1) + _SLOT_COST * (slots - 1)


def guess_cost(model: Decoder) -> float:
    """Of one pass through the multi-token-prediction layer and the head, by the weights read."""
    mtp, spec = model.require_mtp(), model.config.mtp
    assert spec is not None
    read = total_bytes((mtp.joined, model.head)) + _bytes_read(mtp.block, spec)
    return read / _step_bytes(model)


def _step_bytes(model: Decoder) -> float:
    return sum(map(_bytes_read, model.blocks, model.config.layers)) + total_bytes(model.head)


def _bytes_read(block: Block, spec: LayerSpec) -> float:
    """For one token."""
    return total_bytes(block) - _routed_bytes(block, spec) + _routed_bytes_read(block, spec)


def _routed_bytes_read(block: Block, spec: LayerSpec) -> float:
    return _routed_bytes(block, spec) * spec.moe.top_k / spec.moe.num_experts if spec.moe else 0


def _routed_bytes(block: Block, spec: LayerSpec) -> int:
    return total_bytes((block.ffn.gate, block.ffn.up, block.ffn.down)) if spec.moe else 0
