"""Group-limited top-k routing, with one top-k and no other sort."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.ops.core.target import Target
from moe_jax.reference.routing import nan_to_lowest, score, weigh


def route(
    logits: Float[Array, "T E"],
    bias: Float[Array, " E"] | None,
    *,
    scoring: str,
    normalize: bool,
    scale: float,
    **selection: Any,
) -> tuple[Int[Array, "T K"], Float[Array, "T K"]]:
    scores = score(logits, scoring)
    experts = choose_experts(scores if bias is None else scores + bias, **selection)
    return experts, weigh(scores, experts, normalize, scale)


def route_backward(
    operands: Any,
    results: Any,
    cotangents: Any,
    *,
    scoring: str,
    normalize: bool,
    scale: float,
    **_: Any,
) -> tuple[Array, Array | None]:
    """Keeps the forward pass's experts: choosing again could break a near tie the other way."""
    logits, bias = operands
    pull_back = jax.vjp(lambda x: weigh(score(x, scoring), results[0], normalize, scale), logits)[1]
    return pull_back(cotangents[1])[0], None if bias is None else jnp.zeros_like(bias)


def choose_experts(
    scores: Float[Array, "T E"],
    *,
    top_k: int,
    num_groups: int,
    top_groups: int,
    group_score: str,
    target: Target,
) -> Int[Array, "T K"]:
    scores = jnp.where(scores == 0, 0, nan_to_lowest(scores))  # top_k ranks -0 below 0.
    if top_groups < num_groups:
        groups = scores.reshape(len(scores), num_groups, -1)
        merits = groups.max(-1)
        if group_score == "top2":
            is_best = groups == merits[..., None]
            others = jnp.where(is_best, -jnp.inf, groups).max(-1)
            merits = nan_to_lowest(merits + jnp.where(is_best.sum(-1) > 1, merits, others))
        own, other = merits[:, :, None], merits[:, None, :]
        is_beaten = (other > own) | ((other == own) & jnp.tri(num_groups, k=-1, dtype=bool))
        is_kept = is_beaten.sum(-1, keepdims=True) < top_groups
        # Even an expert at -inf in a kept group must rank above those of other groups.
        kept = jnp.maximum(groups, jnp.finfo(jnp.float32).min)
        scores = jnp.where(is_kept, kept, -jnp.inf).reshape(scores.shape)
    return lax.top_k(scores, top_k)[1]
