"""Paged MLA attention on Hopper."""

from typing import Any

from jaxtyping import Array

from moe_jax.ops.backends import Kernel, Tiles
from pallas_kernels.gpu import mla

_SPECULATIVE_QUERIES = 8


def _run(
    *operands: Any, scale: float, max_q_len: int, causal: bool, tiles: Tiles
) -> tuple[Array, Array]:
    return mla.mla_attention(*operands, scale=scale, causal=causal, tiling=mla.Tiling(**tiles))


def _refusal(
    q_latent: Any, q_rope: Any, latent: Any, rope: Any, block_table: Any, *_: Any, **__: Any
) -> str | None:
    dtypes = sorted({x.dtype.name for x in (q_latent, q_rope, latent, rope)})
    if dtypes not in (["bfloat16"], ["float16"]):
        return f"queries and caches must all be bfloat16 or all float16, got {', '.join(dtypes)}"
    (tokens, heads, rank), (_, page_size, rope_width) = q_latent.shape, rope.shape
    if rank not in mla.LATENT_RANKS:
        return f"the latent rank must be one of {mla.LATENT_RANKS}, got {rank}"
    if rope_width != mla.ROPE_WIDTH:
        return f"the rotary width must be {mla.ROPE_WIDTH}, got {rope_width}"
    if page_size % 8:
        return f"the page size must be a multiple of 8, got {page_size}"
    sequences, pages = block_table.shape
    if not mla.fits_32_bits(tokens, heads, sequences, pages, page_size):
        return (
            f"{tokens} tokens of {heads} heads over a block table of shape {block_table.shape} "
            "are more work than 32-bit counters can schedule"
        )
    return None


def _regime(*_: Any, max_q_len: int, **__: Any) -> str:
    return "decode" if max_q_len <= _SPECULATIVE_QUERIES else "prefill"


def _candidates(*_: Any, **__: Any) -> list[Tiles]:
    return [{"least_share": 8}]


KERNELS = {"mla_attention": Kernel(_run, _refusal, _regime, _candidates)}
