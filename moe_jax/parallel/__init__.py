"""The MoE layer across devices: expert parallelism, and experts on workers of their own."""

from moe_jax.parallel.placement import Placement

__all__ = [
    "Placement",
]
