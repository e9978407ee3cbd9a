"""What drafts cost, and how many are worth it.

It counts and never times, so all processes of a mesh decide alike.
"""

import collections
import functools
from collections.abc import Sequence

from moe_jax.models import Decoder
from moe_jax.models.block import Block
from moe_jax.models.config import Config
from moe_jax.models.memory import weight_bytes
from moe_jax.models.specs import LayerSpec
from moe_jax.serving.inputs import FEWEST_TOKENS, next_power_of_two

# In steps of one token. They are rough figures for Granite on a CPU, and err towards fewer drafts.
_EXPERTS_COST = 0.45  # Of reading one token's experts.
_TOKEN_COST = 0.1  # Of a token's arithmetic.
_SLOT_COST = 0.03  # Of the part of it that padding has too.


def draft_lengths(
    chances: Sequence[Sequence[float]], room: int, share: float, overhead: float = 0.0
) -> tuple[dict[int, int], float]:
    """The lengths, by request, that promise the most tokens for their cost; and that speed-up.

    Args:
        chances: of each request's guess.
        room: the most tokens in all drafts together.
        share: of the experts, that one token uses.
        overhead: what guessing costs, as a share of a step without drafts.
    """
    if not (count := len(chances)):
        return {}, 1.0
    ranked = sorted((-chance, index) for index, each in enumerate(chances) for chance in each)
    plain = step_cost(count, count, share)
    expected, best_rate, best = float(count), count / (plain + overhead * plain), 0
    for drafted, (negated, _) in enumerate(ranked[: max(room, 0)], 1):
        expected, tokens = expected - negated, count + drafted
        cost = step_cost(tokens, max(next_power_of_two(tokens), FEWEST_TOKENS), share)
        if (rate := expected / (cost + overhead * plain)) > best_rate:
            best_rate, best = rate, drafted
    return collections.Counter(index for _, index in ranked[:best]), best_rate / (count / plain)


@functools.cache
def step_cost(tokens: int, slots: int, share: float) -> float:
    """Tokens often share experts, so each costs less than the one before."""
    experts = (1 - (1 - share) ** tokens) / share
    return 1 + _EXPERTS_COST * (experts - 1) + _TOKEN_COST * (tokens - 1) + _SLOT_COST * (slots - 1)


def experts_share(config: Config) -> float:
    return min((moe.top_k / moe.num_experts for moe in config.moes), default=1.0)


def guess_cost(model: Decoder) -> float:
    """Of one pass through the multi-token-prediction layer and the head, by the weights read."""
    mtp, spec, head = model.require_mtp(), model.config.mtp, weight_bytes(model.head)
    assert spec is not None
    step = sum(map(_bytes_read, model.blocks, model.config.layers)) + head
    return (weight_bytes(mtp.joined) + _bytes_read(mtp.block, spec) + head) / step


def _bytes_read(block: Block, spec: LayerSpec) -> float:
    """For one token."""
    if spec.moe is None:
        return weight_bytes(block)
    routed = weight_bytes((block.ffn.gate, block.ffn.up, block.ffn.down))
    return weight_bytes(block) - routed * (1 - spec.moe.top_k / spec.moe.num_experts)
