"""Group-limited top-k routing, by repeated maximum and mask.

Tokens lie along the lanes and experts across registers, so each maximum is an elementwise one
over a whole tile of tokens, and the scores are read from memory once.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float32, Int32

from pallas_kernels.tpu import common
from pallas_kernels.tpu.common import LANES, iota

MAX_EXPERTS = 4096
MAX_GROUPS = 64


@dataclasses.dataclass(frozen=True)
class Tiles:
    tokens: int = 256

    def __post_init__(self) -> None:
        common.check_multiples(self, tokens=LANES)


@dataclasses.dataclass(frozen=True)
class Rule:
    top_k: int
    scoring: str  # "sigmoid" or "softmax"
    num_groups: int
    top_groups: int
    group_score: str  # "top2" or "max"
    normalize: bool
    scale: float


@functools.partial(jax.jit, static_argnames=("rule", "tiles"))
def route(
    logits: Float32[Array, "T E"], bias: Float32[Array, " E"], *, rule: Rule, tiles: Tiles
) -> tuple[Int32[Array, "T K"], Float32[Array, "T K"]]:
    """The chosen experts, best first, and their weights."""
    tokens, experts = logits.shape
    groups = rule.num_groups if rule.top_groups < rule.num_groups else 1
    by_group = (groups, experts // groups)
    block = min(tiles.tokens, common.round_up(tokens, LANES))
    out_spec = pl.BlockSpec((rule.top_k, block), lambda i: (0, i))
    chosen, weights = pl.pallas_call(
        functools.partial(_kernel, rule=rule),
        out_shape=[jax.ShapeDtypeStruct((rule.top_k, tokens), t) for t in (jnp.int32, jnp.float32)],
        grid=(pl.cdiv(tokens, block),),
        in_specs=[
            pl.BlockSpec((*by_group, block), lambda i: (0, 0, i)),
            pl.BlockSpec((*by_group, 1), lambda i: (0, 0, 0)),
        ],
        out_specs=[out_spec, out_spec],
        compiler_params=common.compiler_params(parallel=1, serial=0),
        name="route",
    )(logits.T.reshape(*by_group, tokens), bias.reshape(*by_group, 1))
    return chosen.T, weights.T


def _kernel(logits_ref: Any, bias: Any, chosen_ref: Any, weights_ref: Any, *, rule: Rule) -> None:
    logits = logits_ref[...]
    if rule.scoring == "sigmoid":
        scores = jax.nn.sigmoid(logits)
    else:
        scores = jnp.exp(logits - _reduce(jnp.max, logits))
        scores /= _reduce(jnp.sum, scores)
    choice = scores + bias[...]
    choice = jnp.where(choice == choice, choice, -jnp.inf)

    groups, group_size, _ = logits.shape
    experts = groups * group_size
    expert = _as_float(iota(logits.shape, 0) * group_size + iota(logits.shape, 1))
    # An expert is ruled out through its id as well as its score, so that one which scores -inf
    # is still preferred to it.
    candidate = expert
    if groups > 1:
        kept = jnp.broadcast_to(_group_ranks(choice, rule), choice.shape) < rule.top_groups
        choice, candidate = jnp.where(kept, choice, -jnp.inf), jnp.where(kept, expert, experts)

    def take_best(slot: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        choice, candidate, chosen, weights = carry
        best = _reduce(jnp.min, jnp.where(choice == _reduce(jnp.max, choice), candidate, experts))
        taken, here = expert == best, iota(chosen.shape, 0) == slot
        return (
            jnp.where(taken, -jnp.inf, choice),
            jnp.where(taken, experts, candidate),
            jnp.where(here, best[0], chosen),
            jnp.where(here, _reduce(jnp.sum, jnp.where(taken, scores, 0))[0], weights),
        )

    empty = jnp.zeros(weights_ref.shape, jnp.float32)
    *_, chosen, weights = lax.fori_loop(0, rule.top_k, take_best, (choice, candidate, empty, empty))
    if rule.normalize:
        weights /= jnp.sum(weights, axis=0, keepdims=True) + 1e-20
    chosen_ref[...] = chosen.astype(jnp.int32)
    weights_ref[...] = weights * rule.scale


def _group_ranks(choice: Array, rule: Rule) -> Array:
    """For each group [groups, 1, tokens], how many beat it. The lower index wins a tie."""
    score = jnp.max(choice, axis=1, keepdims=True)
    if rule.group_score == "top2":
        is_best = choice == score
        repeated = jnp.sum(jnp.where(is_best, 1.0, 0.0), axis=1, keepdims=True) > 1
        runner_up = jnp.max(jnp.where(is_best, -jnp.inf, choice), axis=1, keepdims=True)
        score += jnp.where(repeated, score, runner_up)
        score = jnp.where(score == score, score, -jnp.inf)  # inf - inf
    ranks = jnp.zeros_like(score)
    for rival in range(choice.shape[0]):
        theirs = score[rival : rival + 1]
        beaten = (theirs > score) | ((theirs == score) & (rival < iota(score.shape, 0)))
        ranks += jnp.where(beaten, 1.0, 0.0)
    return ranks


def _reduce(reduction: Any, x: Array) -> Array:
    """Over all experts: between registers first, and within one register last."""
    return reduction(reduction(x, axis=0), axis=0, keepdims=True)[None]


def _as_float(ids: Array) -> Array:
    """Ids are exact in float32, for which the vector unit has a minimum."""
    return ids.astype(jnp.float32)
