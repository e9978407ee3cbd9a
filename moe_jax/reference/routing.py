"""Group-limited top-k routing."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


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


def score(logits: Float[Array, "T E"], scoring: str) -> Float[Array, "T E"]:
    logits = logits.astype(jnp.float32)
    return jax.nn.sigmoid(logits) if scoring == "sigmoid" else jax.nn.softmax(logits)


def choose_experts(
    scores: Float[Array, "T E"], *, top_k: int, num_groups: int, top_groups: int, group_score: str
) -> Int[Array, "T K"]:
    scores = nan_to_lowest(scores)
    groups = scores.reshape(len(scores), num_groups, -1)
    best = jnp.sort(groups, descending=True)[..., : 2 if group_score == "top2" else 1]
    ranks = jnp.argsort(jnp.argsort(-nan_to_lowest(best.sum(-1)), stable=True))
    is_excluded = jnp.repeat(ranks >= top_groups, groups.shape[-1], axis=-1)
    return jnp.lexsort((-scores, is_excluded))[:, :top_k].astype(jnp.int32)


def weigh(
    scores: Float[Array, "T E"], experts: Int[Array, "T K"], normalize: bool, scale: float
) -> Float[Array, "T K"]:
    weights = jnp.take_along_axis(scores, experts, axis=-1, mode="clip")
    if normalize:
        weights /= weights.sum(-1, keepdims=True) + 1e-20
    return weights * scale


def nan_to_lowest(x: Array) -> Array:
    return jnp.where(jnp.isnan(x), -jnp.inf, x)
