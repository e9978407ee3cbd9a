"""Native Sparse Attention's compression."""

from typing import Any

from jaxtyping import Array

from moe_jax.ops.backends import Kernel, Tiles, tile_grid
from moe_jax.ops.backends.tpu.support import configured, hardware_refusal
from moe_jax.ops.xla.compression import window_starts
from pallas_kernels.tpu import compress

_DECODE_ROWS = 512


def _compress(x: Array, weight: Array, seq_lens: Array, *, stride: int, tiles: Tiles) -> Array:
    starts, _ = window_starts(seq_lens, len(x), len(weight), stride)
    return compress.compress(x, weight, starts, tiles=configured(compress.Tiles(), tiles))


def _refusal(x: Any, weight: Any, seq_lens: Any, *, stride: int) -> str | None:
    return hardware_refusal(x) or compress.refusal(x, len(weight), stride)


def _regime(x: Any, *_: Any, stride: int) -> str:
    return "decode" if len(x) // stride <= _DECODE_ROWS else "prefill"


KERNELS = {
    "nsa_compress": Kernel(
        _compress, _refusal, _regime, lambda *_, **__: tile_grid(tokens=(512, 2048, 4096))
    ),
}
