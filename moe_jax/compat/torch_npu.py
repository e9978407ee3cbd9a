"""torch_npu's signature for FFN worker batching."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from moe_jax.compat.ffn_context import MAX_EXPERTS, FfnContext, in_range
from moe_jax.ops import Implementation, checks
from moe_jax.parallel import Batch, Inbox, Schedule, batch_async, batch_polled, batch_scheduled
from moe_jax.parallel.inbox import NO_EXPERT


def ffn_worker_batching(
    context: bytes,
    expert_num: int,
    max_out_shape: Sequence[int],
    *,
    token_dtype: int = 0,
    need_schedule: int = 0,
    layer_num: int = 0,
    sync_flag: int = 0,
    implementation: Implementation = None,
) -> tuple[Array, Array, Array, Array, Array, Array, Array | None, Array]:
    """`npu_ffn_worker_batching` on a saved context file.

    Args:
        context: the file, as `FfnContext` reads it.
        expert_num: this worker's experts, in all its layers together.
        max_out_shape: [A, BS, S, H], which must agree with the file.
        token_dtype: 0 for float16, 1 for bfloat16, 2 for int8.
        need_schedule: 0 follows the file's schedule. 1 polls its descriptors, and raises a
            ValueError where torch_npu would wait.
        layer_num: how many layers share `expert_num`. As upstream, only asynchronous polling
            numbers experts by layer.
        sync_flag: 1 makes polling asynchronous.
        implementation: that of `dispatch`.

    Returns:
        y, group_list, session_ids, micro_batch_ids, token_ids, expert_offsets, dynamic_scale and
        actual_token_num, as `moe_jax.parallel.Batch` describes them.
    """
    expert_num = in_range("expert_num", checks.positive("expert_num", expert_num), 1, MAX_EXPERTS)
    checks.one_of("sync_flag", sync_flag, (0, 1))
    if layer_num != 0:
        layer_num = in_range("layer_num", checks.positive("layer_num", layer_num), 0, expert_num)
    is_async = need_schedule == 1 and sync_flag == 1
    if is_async and (layer_num == 0 or expert_num % layer_num):
        raise ValueError(f"layer_num must divide expert_num={expert_num}, got {layer_num}")
    if np.shape(max_out_shape) != (4,):
        raise ValueError(f"max_out_shape must be [A, BS, S, H], got {max_out_shape!r}")
    shape = [checks.positive(f"max_out_shape[{i}]", size) for i, size in enumerate(max_out_shape)]

    saved = FfnContext.from_bytes(
        context, shape[3], token_dtype=token_dtype, need_schedule=need_schedule
    )
    num_sessions, _, *sizes = saved.inbox.tokens.shape
    if shape != (expected := [num_sessions, *sizes]):
        raise ValueError(
            f"max_out_shape must be the context's [A, BS, S, H], {expected}, got {shape}"
        )
    if need_schedule:
        _check_ready(saved.inbox, is_async)
    num_layers = layer_num if is_async else None
    batch = _batch(saved.inbox, saved.schedule, expert_num, num_layers, implementation)
    return (
        batch.y,
        batch.group_list,
        batch.session_ids,
        batch.micro_batch_ids,
        batch.token_ids,
        batch.expert_offsets,
        batch.dynamic_scale,
        batch.actual_token_num,
    )


def _check_ready(inbox: Inbox, is_async: bool) -> None:
    ready, index = np.asarray(inbox.ready), int(inbox.polling_index)
    if is_async and not ready.any():
        raise ValueError("the context is not ready: no ready flag is set in its descriptors")
    if not is_async and not ready[:, index].all():
        raise ValueError(
            f"the context is not ready: in its descriptors, session {ready[:, index].argmin()} "
            f"has no ready flag for the micro-batch at polling_index={index}"
        )


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _batch(
    inbox: Inbox,
    schedule: Schedule | None,
    num_experts: int,
    num_layers: int | None,
    implementation: Implementation,
) -> Batch:
    if schedule is not None:
        return batch_scheduled(inbox, schedule, num_experts, implementation=implementation)[0]
    if num_layers is None:
        return batch_polled(inbox, num_experts, implementation=implementation)[0]
    if num_layers == 1:  # `batch_async` would ignore layer ids, and upstream masks all but 0.
        ids = jnp.where(inbox.layer_ids[..., None, None] == 0, inbox.expert_ids, NO_EXPERT)
        inbox = dataclasses.replace(inbox, expert_ids=ids)
    return batch_async(inbox, num_experts, num_layers=num_layers, implementation=implementation)[0]
