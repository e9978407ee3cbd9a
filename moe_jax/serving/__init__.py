"""Text generation over a paged cache."""

from moe_jax.serving.disaggregated import DisaggregatedEngine
from moe_jax.serving.engine import Engine
from moe_jax.serving.request import Completion, Update

__all__ = ["Completion", "DisaggregatedEngine", "Engine", "Update"]
