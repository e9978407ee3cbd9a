"""Gives layers low-rank adapters (arXiv 2106.09685)."""

import math
import numbers
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from moe_jax.nn.adapter_sites import MTP_PREFIX, routing_biases, sites_of
from moe_jax.nn.basic import Adapter, check_sizes
from moe_jax.nn.moe import MoE


def add_adapters(
    model: nnx.Module, rank: int, *, rngs: nnx.Rngs, alpha: float | None = None, dense: bool = False
) -> None:
    """Gives each routed expert's gate, up and down matrix a trainable change of low rank, in place.

    >>> layer = MoE(32, 16, 8, 2, rngs=nnx.Rngs(0))
    >>> add_adapters(layer, 4, rngs=nnx.Rngs(1))
    >>> nnx.state(layer, nnx.LoRAParam)["gate_adapter"]["a"].shape
    (8, 32, 4)

    A float or quantized matrix W then acts as `W + alpha / rank * a @ b`. The factors are float32
    `nnx.LoRAParam`s, and b starts at zero.

    Args:
        model: a layer, a loaded model, or any module that holds layers.
        alpha: by default `rank`.
        dense: also adapt attention's projections, shared experts and dense MLPs.
    """
    check_sizes(rank=rank)
    alpha = rank if alpha is None else alpha
    if not isinstance(alpha, numbers.Real) or not 0 < float(alpha) < math.inf:
        raise ValueError(f"alpha must be a positive number, got {alpha!r}")
    sites = [site for site in sites_of(model) if dense or isinstance(site.owner, MoE)]
    if not sites:
        lacks = "moe-jax layer to adapt" if dense else "experts; dense=True adapts other layers"
        raise ValueError(f"this {type(model).__name__} has no {lacks}")
    for site in sites:
        if site.adapter is not None:
            raise ValueError(f"the model already has adapters, such as {site.name}")
    for site in sites:
        a_shape, b_shape = site.factor_shapes(rank)
        bound = a_shape[-2] ** -0.5
        a = jax.random.uniform(rngs.params(), a_shape, jnp.float32, -bound, bound)
        site.attach(Adapter(a, jnp.zeros(b_shape, jnp.float32), float(alpha) / int(rank)))


def replace_adapters(
    model: nnx.Module,
    adapters: Mapping[str, Adapter | None],
    biases: Sequence[tuple[nnx.Variable, np.ndarray]],
) -> None:
    """Gives each site the adapter of its name, or none, and these biases their values."""
    sites = list(sites_of(model))
    has_adapters = any(site.adapter is not None for site in sites)
    # That layer only drafts, so a bias that stays behind in it changes no token.
    needed = {id(bias) for name, bias in routing_biases(model) if not name.startswith(MTP_PREFIX)}
    if has_adapters and needed - {id(bias) for bias, _ in biases}:
        raise ValueError(
            "these adapters need the base model's routing biases, which the model's present "
            "adapters may have changed; load them into a model without adapters"
        )
    for site in sites:
        site.attach(adapters.get(site.name))
    for bias, values in biases:
        bias.set_value(jnp.asarray(values, jnp.float32))
