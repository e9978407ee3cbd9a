"""Choosing each token's experts."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax import reference
from moe_jax.ops import checks, xla
from moe_jax.ops.core.apply import apply
from moe_jax.ops.core.call import Implementation, Op
from moe_jax.reference.routing import score

_score = jax.jit(score, static_argnums=1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Routing:
    """Each token's experts and their weights.

    Attributes:
        experts: ids, best first. Ops skip an id outside [0, E), so -1 marks padding.
        weights: float32, normalized and scaled as asked.
        scores: every expert's score without the bias, for balance losses. Optional.
    """

    experts: Int[Array, "T K"]
    weights: Float[Array, "T K"]
    scores: Float[Array, "T E"] | None = None


def route(
    logits: Float[Array, "T E"],
    top_k: int,
    *,
    bias: Float[Array, " E"] | None = None,
    scoring: Literal["sigmoid", "softmax"] = "sigmoid",
    num_groups: int = 1,
    top_groups: int | None = None,
    group_score: Literal["top2", "max"] = "top2",
    normalize: bool = True,
    scale: float = 1.0,
    implementation: Implementation = None,
) -> Routing:
    """Chooses `top_k` experts for each token, from its best groups of experts only.

    >>> route(jnp.array([[0.0, 2.0, 1.0, -1.0]]), 2).experts.tolist()
    [[1, 2]]

    All arithmetic is float32. The lower index wins a tie and NaN counts as -inf, so the ids are
    distinct and in range whatever the input.

    Args:
        logits: the router's output.
        top_k: experts per token.
        bias: added to the scores for choosing. It does not reach the weights.
        scoring: turns logits into scores.
        num_groups: how many contiguous groups of equal size the experts form.
        top_groups: how many groups a token may use; all by default.
        group_score: ranks a group by the sum of its two best experts, or by its best.
        normalize: whether to divide the chosen scores by their sum.
        scale: multiplies the weights, normalized or not.
        implementation: "reference", "xla", "native" or "pallas"; None takes the fastest.
    """
    logits = checks.floats("logits", logits)
    bias = None if bias is None else checks.floats("bias", bias).astype(jnp.float32)
    sizes = checks.shapes(logits=(logits, "T E"), bias=(bias, "E"))
    checks.one_of("scoring", scoring, ("sigmoid", "softmax"))
    experts, weights = apply(
        _ROUTE,
        logits,
        bias,
        implementation=implementation,
        scoring=scoring,
        normalize=bool(normalize),
        scale=checks.finite("scale", scale),
        **_selection(sizes["E"], top_k, num_groups, top_groups, group_score),
    )
    return Routing(experts, weights, _score(logits, scoring))


def choose_experts(
    scores: Float[Array, "T E"],
    top_k: int,
    num_groups: int,
    top_groups: int,
    implementation: Implementation,
) -> Int[Array, "T K"]:
    """The choice that `route` makes, from float32 scores that already hold the bias."""
    selection = _selection(scores.shape[1], top_k, num_groups, top_groups, "top2")
    scores = jax.lax.stop_gradient(scores)
    return apply(_CHOOSE_EXPERTS, scores, implementation=implementation, **selection)


def _selection(
    num_experts: int, top_k: int, num_groups: int, top_groups: int | None, group_score: str
) -> dict[str, Any]:
    top_k, num_groups = checks.positive("top_k", top_k), checks.positive("num_groups", num_groups)
    top_groups = checks.optional_positive("top_groups", top_groups) or num_groups
    checks.one_of("group_score", group_score, ("top2", "max"))
    if num_experts % num_groups:
        raise ValueError(f"num_groups={num_groups} does not divide the {num_experts} experts")
    if top_groups > num_groups:
        raise ValueError(f"top_groups={top_groups} is more than num_groups={num_groups}")
    if top_k > (reachable := num_experts // num_groups * top_groups):
        raise ValueError(
            f"top_k={top_k} is more than the {reachable} experts that a token can reach, with "
            f"{num_experts} experts, num_groups={num_groups} and top_groups={top_groups}"
        )
    if top_groups == num_groups:
        num_groups = top_groups = 1
    elif group_score == "top2" and num_groups == num_experts:
        raise ValueError(
            f"group_score='top2' needs two experts in a group, but num_groups={num_groups} "
            f"leaves one of the {num_experts} in each"
        )
    return {
        "top_k": top_k,
        "num_groups": num_groups,
        "top_groups": top_groups,
        "group_score": group_score,
    }


def _ids(scores: Any, *, top_k: int, **_: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((len(scores), top_k), jnp.int32)


def _ids_and_weights(logits: Any, bias: Any, **options: Any) -> Any:
    ids = _ids(logits, **options)
    return ids, jax.ShapeDtypeStruct(ids.shape, jnp.float32)


_ROUTE = Op(
    "route",
    _ids_and_weights,
    reference.route,
    xla.route,
    xla.route_backward,
    row_operands=1,
    axes="T, _ -> T, T",
)
_CHOOSE_EXPERTS = Op(
    "choose_experts", _ids, reference.choose_experts, xla.choose_experts, row_operands=1
)
