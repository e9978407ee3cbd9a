"""The MoE layer across devices: expert parallelism, and experts on workers of their own."""

from moe_jax.parallel.expert_parallel import expert_parallel_ffn
from moe_jax.parallel.batching import Batch, batch_async, batch_polled, batch_scheduled
from moe_jax.parallel.inbox import Inbox, Schedule
from moe_jax.parallel.placement import Placement

__all__ = [
    "Batch",
    "Inbox",
    "Placement",
    "Schedule",
    "batch_async",
    "batch_polled",
    "batch_scheduled",
    "expert_parallel_ffn",
]
