"""Native Sparse Attention's compression on Hopper."""

from typing import Any

from jaxtyping import Array

from moe_jax.ops.backends import Kernel, Tiles
from moe_jax.ops.xla.compression import window_starts
from pallas_kernels.gpu.compress import MAX_BLOCK, MAX_OPEN_WINDOWS, CompressTiles, compress

_DECODE_ROWS = 512


def _compress(x: Array, weight: Array, seq_lens: Array, *, stride: int, tiles: Tiles) -> Array:
    starts, _ = window_starts(seq_lens, len(x), len(weight), stride)
    return compress(x, weight, starts, stride=stride, tiles=CompressTiles(**tiles))


def _refusal(x: Any, weight: Any, seq_lens: Any, *, stride: int) -> str | None:
    if len(weight) > min(MAX_BLOCK, MAX_OPEN_WINDOWS * stride):
        return (
            f"the registers hold a block of at most {MAX_BLOCK} tokens and {MAX_OPEN_WINDOWS} "
            f"strides, got block {len(weight)} and stride {stride}"
        )
    return None


def _regime(x: Any, *_: Any, stride: int) -> str:
    return "decode" if len(x) // stride <= _DECODE_ROWS else "prefill"


def _candidates(*_: Any, **__: Any) -> list[Tiles]:
    return [{"rows": rows} for rows in (2, 4, 16)]


KERNELS = {"nsa_compress": Kernel(_compress, _refusal, _regime, _candidates)}
