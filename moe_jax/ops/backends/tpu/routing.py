"""Routing, and moving rows to and from their experts."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.ops.backends import Kernel, Tiles, tile_grid
from moe_jax.ops.backends.tpu.support import configured, hardware_refusal
from moe_jax.ops.xla.permute import sort_slots
from moe_jax.quant import QArray, effective_group
from pallas_kernels.tpu import combine, dispatch, route
from pallas_kernels.tpu.quantizer import Quantizer


def _route(logits: Array, bias: Array | None, *, tiles: Tiles, **rule: Any) -> tuple[Array, Array]:
    return route.route(
        logits.astype(jnp.float32),
        jnp.zeros(logits.shape[1], jnp.float32) if bias is None else bias,
        rule=route.Rule(**rule),
        tiles=configured(route.Tiles(), tiles),
    )


def _route_refusal(logits: Array, bias: Array | None, *, num_groups: int, **_: Any) -> str | None:
    if logits.shape[1] > route.MAX_EXPERTS or num_groups > route.MAX_GROUPS:
        return (
            f"at most {route.MAX_EXPERTS} experts in {route.MAX_GROUPS} groups fit the kernel, "
            f"got {logits.shape[1]} in {num_groups}"
        )
    return hardware_refusal()


def row_tokens(order: Array, group_sizes: Array, top_k: int) -> Array:
    """The token of each row, or -1 for a row that no slot fills."""
    return jnp.where(jnp.arange(len(order)) < group_sizes.sum(), order // top_k, -1)


def _dispatch(
    x: Array,
    experts: Array,
    *,
    num_experts: int,
    quantize: str,
    group_size: int | None,
    tiles: Tiles,
) -> tuple[QArray, Array, Array]:
    order, group_sizes, positions = sort_slots(experts, num_experts)
    rows = dispatch.quantize_and_gather(
        x,
        row_tokens(order, group_sizes, experts.shape[1]),
        quantizer=Quantizer(effective_group(group_size, x.shape[1])),
        tiles=configured(dispatch.Tiles(), tiles),
    )
    return QArray(rows.values, rows.scales, "int8", -1, group_size), group_sizes, positions


def _dispatch_refusal(
    x: Array, experts: Array, *, quantize: str | None, group_size: int | None, **_: Any
) -> str | None:
    if quantize is None:
        return "without quantization a dispatch is only a gather, and a kernel would save no pass"
    tokens, hidden = x.shape
    quantizer = Quantizer(effective_group(group_size, hidden))
    return hardware_refusal(x) or dispatch.refusal(tokens, hidden, experts.size, quantizer)


def _combine(y: Array, positions: Array, weights: Array, *, tiles: Tiles) -> Array:
    # Slots that were dropped after the dispatch leave gaps among the filled rows.
    rows = jnp.arange(len(y), dtype=jnp.int32)
    no_slots = jnp.full_like(rows, -1)
    row_slots = no_slots.at[positions.ravel()].set(rows, mode="drop", wrap_negative_indices=False)
    return combine.combine(
        y,
        row_slots,
        jnp.where(row_slots < 0, 0, rows + 1).max(),
        weights,
        dtype=y.dtype,
        tiles=configured(combine.Tiles(), tiles),
    )


def _combine_refusal(y: Array, positions: Array, weights: Array) -> str | None:
    return hardware_refusal(y) or combine.refusal(len(positions), positions.shape[1], y.dtype)


def _regime(x: Array, *_: Any, **__: Any) -> str:
    return "decode" if x.shape[0] <= 256 else "prefill"


KERNELS = {
    "route": Kernel(
        _route, _route_refusal, _regime, lambda *_, **__: tile_grid(tokens=(128, 512, 1024))
    ),
    "dispatch": Kernel(
        _dispatch, _dispatch_refusal, _regime, lambda *_, **__: tile_grid(rows=(32, 64, 256))
    ),
    "combine": Kernel(
        _combine,
        _combine_refusal,
        lambda y, positions, weights: _regime(weights),
        lambda *_: tile_grid(rows=(64, 256), columns=(2048, 8192)),
    ),
}
