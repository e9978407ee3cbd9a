"""The MoE layer across devices: expert parallelism, and experts on workers of their own."""

from moe_jax.parallel.batching import Batch, batch_async, batch_polled, batch_scheduled
from moe_jax.parallel.expert_parallel import expert_parallel_ffn
from moe_jax.parallel.inbox import Inbox, Schedule
from moe_jax.parallel.placement import Placement
from moe_jax.parallel.round_trip import (
    Message,
    combine_slots,
    deliver,
    return_rows,
    run_experts,
    send,
)
from moe_jax.parallel.workers import call_workers

__all__ = [
    "Batch",
    "Inbox",
    "Message",
    "Placement",
    "Schedule",
    "batch_async",
    "batch_polled",
    "batch_scheduled",
    "call_workers",
    "combine_slots",
    "deliver",
    "expert_parallel_ffn",
    "return_rows",
    "run_experts",
    "send",
]
