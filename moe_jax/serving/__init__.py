"""Text generation over a paged cache."""

from moe_jax.serving.disaggregated import DisaggregatedEngine
from moe_jax.serving.engine import Completion, Engine

__all__ = ["Completion", "DisaggregatedEngine", "Engine"]
