"""Group-limited top-k routing without a sort.

A warp holds one token's scores in registers. Scores become integers of the same order, because
Hopper reduces integers across a warp in one instruction; each pick is then a maximum and a mask.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int32

from pallas_kernels.gpu.lanes import (
    BARRED,
    LANES,
    WARPS,
    ThreadMap,
    bar,
    from_ordered_bits,
    launch,
    load,
    ordered_bits,
    share,
    store,
    tile_for,
)

MAX_EXPERTS = 1024  # with each group padded to whole warps; more would spill registers
MAX_TOP_K = 32


def padded_experts(num_experts: int, num_groups: int) -> int:
    return num_groups * pl.cdiv(num_experts // num_groups, LANES) * LANES


def route(
    logits: Float[Array, "T E"],
    bias: Float[Array, " E"] | None,
    *,
    top_k: int,
    scoring: str | None,
    num_groups: int,
    top_groups: int,
    group_score: str,
    normalize: bool,
    scale: float,
) -> tuple[Int32[Array, "T K"], Float[Array, "T K"]]:
    """The chosen experts of each token, best first, and their float32 weights.

    Without a `scoring`, the logits are the scores.
    """
    tokens, num_experts = logits.shape
    group_size = num_experts // num_groups
    width = padded_experts(num_experts, num_groups) // num_groups
    rows = tile_for(tokens, WARPS)
    shape = (rows, num_groups, width)
    thread_map = ThreadMap((rows, 1, 1), (1, 1, LANES))
    per_token = ThreadMap((rows, 1), (1, 1))

    def over_experts(x: Array) -> Array:
        return thread_map.broadcast(x, shape, 0)

    def highest(x: Array) -> Array:
        return x.max(axis=1).max(axis=1)

    def body(*refs: Any) -> None:
        share(lax.axis_index("block"), rows, tokens)(lambda block: route_block(block, *refs))

    def route_block(
        block: Any, logits_ref: Any, bias_ref: Any, experts_ref: Any, weights_ref: Any
    ) -> None:
        member = thread_map.iota(shape, 2)
        is_expert = member < group_size
        expert = thread_map.iota(shape, 1) * group_size + member

        x = thread_map.load(logits_ref.at[block]).astype(jnp.float32)
        if scoring == "softmax":
            x = jnp.where(is_expert, x, -jnp.inf)
            x = jnp.exp(x - over_experts(highest(x)))
            scores = x / over_experts(x.sum(axis=1).sum(axis=1))
        else:
            scores = lax.logistic(x) if scoring == "sigmoid" else x
        biased = scores
        if bias_ref is not None:
            shared = load(bias_ref, thread_map.layout.reduce(0))
            biased += thread_map.broadcast(shared.astype(jnp.float32), shape, 1, 2)
        keys = jnp.where(is_expert, ordered_bits(biased, nan=-jnp.inf), BARRED)
        if top_groups < num_groups:
            keys = _keep_best_groups(
                keys, thread_map, top_groups, group_score == "top2" and group_size > 1
            )

        picks = (rows, top_k)
        slot = per_token.iota(picks, 1)
        experts, weights = slot, slot.astype(jnp.float32)
        score_bits = lax.bitcast_convert_type(scores, jnp.int32)
        for k in range(top_k):
            is_best = keys == over_experts(highest(keys))
            best = -highest(jnp.where(is_best, -expert, BARRED))
            taken = is_expert & (expert == over_experts(best))
            keys = bar(keys, taken)
            weight = lax.bitcast_convert_type(
                highest(jnp.where(taken, score_bits, BARRED)), jnp.float32
            )
            experts = jnp.where(slot == k, per_token.broadcast(best, picks, 0), experts)
            weights = jnp.where(slot == k, per_token.broadcast(weight, picks, 0), weights)
        if normalize:
            weights /= per_token.broadcast(weights.sum(axis=1) + 1e-20, picks, 0)
        store(experts_ref.at[block], experts)
        store(weights_ref.at[block], weights * scale)

    def by_group(x: Array) -> Array:
        x = x.reshape(*x.shape[:-1], num_groups, group_size)
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - group_size)])

    out_type = (
        jax.ShapeDtypeStruct((tokens, top_k), jnp.int32),
        jax.ShapeDtypeStruct((tokens, top_k), jnp.float32),
    )
    kernel = launch("route", body, out_type, block=tokens // rows)
    return kernel(by_group(logits), None if bias is None else by_group(bias))


def _keep_best_groups(
    keys: Array, thread_map: ThreadMap, top_groups: int, sum_top_two: bool
) -> Array:
    """Bars every expert of the other groups. `keys` is [tokens, groups, members]."""
    shape = keys.shape
    group_keys = keys.max(axis=2)
    if sum_top_two:
        is_first = keys == thread_map.broadcast(group_keys, shape, 0, 1)
        tied = jnp.where(is_first, 1, 0).sum(axis=2) > 1
        second = jnp.where(tied, group_keys, bar(keys, is_first).max(axis=2))
        both = from_ordered_bits(group_keys) + from_ordered_bits(second)
        group_keys = ordered_bits(both, nan=-jnp.inf)

    # Every lane now has all the groups' keys, so the rest needs no communication.
    by_group = ThreadMap(thread_map.warps[:2], (1, 1))
    group = by_group.iota(shape[:2], 1)
    for _ in range(top_groups):
        is_best = group_keys == by_group.broadcast(group_keys.max(axis=1), shape[:2], 0)
        best = jnp.where(is_best, group, shape[1]).min(axis=1)
        group_keys = bar(group_keys, group == by_group.broadcast(best, shape[:2], 0))
    return jnp.where(thread_map.broadcast(group_keys, shape, 0, 1) == BARRED, keys, BARRED)
