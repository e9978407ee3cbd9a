"""FastDeploy's routing signature."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.ops import Implementation, checks
from moe_jax.ops.routing import choose_experts
from moe_jax.reference.routing import weigh


def noaux_tc(
    scores: Float[Array, "T E"],
    scores_with_bias: Float[Array, "T E"],
    n_group: int,
    topk_group: int,
    top_k: int,
    routed_scaling_factor: float,
    *,
    implementation: Implementation = None,
) -> tuple[Float[Array, "T E"], Float[Array, "T K"], Int[Array, "T K"]]:
    """`moe_jax.route` on ready-made scores, always normalized.

    Returns the final weights as a dense array that is zero for experts not chosen, the same
    weights by slot, and the experts' ids.
    """
    scores = checks.floats("scores", scores).astype(jnp.float32)
    biased = checks.floats("scores_with_bias", scores_with_bias).astype(jnp.float32)
    checks.shapes(scores=(scores, "T E"), scores_with_bias=(biased, "T E"))
    scale = checks.finite("routed_scaling_factor", routed_scaling_factor)
    experts = choose_experts(biased, top_k, n_group, topk_group, implementation)
    weights = weigh(scores, experts, True, scale)
    dense = jnp.zeros_like(scores).at[jnp.arange(len(scores))[:, None], experts].set(weights)
    return dense, weights, experts
