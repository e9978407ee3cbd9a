"""What a model's weights and cache take on each device, and whether there is room for them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from moe_jax.models.decoder import Decoder
from moe_jax.native import limits
from moe_jax.ops.core.target import default_device

SMALLEST_CACHE_TOKENS = 2048  # What an engine starts with.
_UNPADDED_PAGE = 1024
_UNKNOWN = 2**31 - 1


def weight_bytes(model: Any) -> int:
    """On one device. The model may hold shapes in place of arrays."""
    return sum(map(_bytes_on_one_device, jax.tree.leaves(model)))


def cache_bytes(
    model: Decoder,
    tokens: int,
    quantize: Any = None,
    *,
    page_size: int = _UNPADDED_PAGE,
    mtp: bool = False,
) -> int:
    """On one device. Small pages may be padded. `mtp` adds the multi-token-prediction layer's."""
    # On a mesh, a layer is one device's share already.
    blocks = [*model.blocks, model.require_mtp().block] if mtp else model.blocks
    page = jax.eval_shape(lambda: [block.init_cache(1, page_size, quantize) for block in blocks])
    return weight_bytes(page) * tokens // page_size


def working_bytes(model: Decoder) -> int:
    """An allowance for the compiler, threads and activations, where they share the weights' memory.

    JAX aborts if they find none. Generating took 0.2 GB with a tiny model and 0.4 with Granite 1B.
    """
    if (devices := devices_of(model))[0].platform != "cpu":
        return 0
    return (2**28 + min(weight_bytes(model) // 5, 2**30)) // len(devices)


def devices_of(model: Decoder) -> Sequence[Any]:
    """This process's devices that hold the model, or will."""
    if model.sharding:
        return model.sharding.mesh.local_devices
    return [default_device()]


def free_bytes(devices: Sequence[Any]) -> int | None:
    """What each of these devices can still take; None if they do not say."""
    if devices[0].platform == "cpu":
        return limits.free_bytes() // len(devices)
    reports = [device.memory_stats() or {} for device in devices]
    if not all("bytes_limit" in report for report in reports):
        return None
    return min(report["bytes_limit"] - report["bytes_in_use"] for report in reports)


def agreed_free_bytes(devices: Sequence[Any], least: Callable[[np.ndarray], Any]) -> int | None:
    """The same in all processes, which must give the cache one size. `least` asks them all."""
    free = free_bytes(devices) if devices else None
    kibibytes = _UNKNOWN if free is None else min(free // 1024, _UNKNOWN - 1)
    agreed = int(least(np.array(kibibytes, np.int32)))
    return None if agreed == _UNKNOWN else agreed * 1024


def require_room(model: Decoder, what: object, is_new: bool = False) -> None:
    """Refuses a model, given as shapes, whose weights and smallest cache cannot fit."""
    devices, tokens = devices_of(model), smallest_cache_tokens(model)
    weights, cache = weight_bytes(model), cache_bytes(model, tokens, mtp=model.mtp is not None)
    working, free = working_bytes(model), free_bytes(devices)
    if free is not None and weights + cache + working > free:
        to_run = f", {in_units(working)} to compile and run," if working else ""
        smaller = "Quantize it further (int4 is the smallest), keep fewer layers"
        smaller = "Choose a smaller config or param_dtype" if is_new else smaller
        raise ValueError(
            f"{what} does not fit in memory: it needs {in_units(weights)} for weights{to_run} and "
            f"{in_units(cache)} for a cache of {tokens:,} tokens, but {_free_on(devices, free)}. "
            f"{smaller}, or split it over more devices"
        )


def require_room_for_cache(
    model: Decoder, num_pages: int, page_size: int, page_bytes: int, free: int | None
) -> None:
    devices, needed = devices_of(model), num_pages * page_bytes
    if free is not None and needed > free:
        raise ValueError(
            f"a cache of {num_pages:,} pages of {page_size} tokens does not fit in memory: "
            f"it needs {in_units(needed)}, but {_free_on(devices, free)}"
        )


def smallest_cache_tokens(model: Decoder) -> int:
    return min(SMALLEST_CACHE_TOKENS, model.config.max_length or SMALLEST_CACHE_TOKENS)


def in_units(count: int) -> str:
    power = min(max(len(str(count)) - 1, 3) // 3, 4)
    return f"{count / 1000**power:,.1f} {'kMGT'[power - 1]}B"


def _bytes_on_one_device(leaf: Any) -> int:
    shape = leaf.shape if leaf.sharding is None else leaf.sharding.shard_shape(leaf.shape)
    return math.prod(shape) * leaf.dtype.itemsize


def _free_on(devices: Sequence[Any], free: int) -> str:
    kind = devices[0].device_kind
    where = f"the {kind}" if len(devices) == 1 else f"each of {len(devices)} devices ({kind})"
    return f"{in_units(free)} is free on {where}"
