"""Paged attention on Hopper: MLA, grouped-query, and the parts of sparse attention."""

import functools
import math
from collections.abc import Callable
from typing import Any

from jaxtyping import Array

from moe_jax.ops.backends import Kernel, Tiles
from moe_jax.ops.backends.hopper.selection import (
    SPECULATIVE_QUERIES,
    choose_tokens,
    compressed_attention,
)
from moe_jax.quant import QArray
from pallas_kernels.gpu import attention, key_stream, key_weights, mla, top_k
from pallas_kernels.gpu.attention_schedule import BLOCK, Mask, Tiling, fits_32_bits, most_tiles


def _codes_and_scales(latent: Any) -> tuple[Array, Array | None]:
    return (latent.codes, latent.scales[..., 0]) if isinstance(latent, QArray) else (latent, None)


def _mla(
    *operands: Any, scale: float, max_q_len: int, causal: bool, tiles: Tiles
) -> tuple[Array, Array]:
    q_latent, q_rope, latent, *rest = operands
    options: dict[str, Any] = {"scale": scale, "causal": causal, "tiling": Tiling(**tiles)}
    return mla.mla_attention(q_latent, q_rope, *_codes_and_scales(latent), *rest, **options)


def _mla_selected(*operands: Any, scale: float, tiles: Tiles) -> tuple[Array, Array]:
    q_latent, q_rope, latent, *rest = operands
    return mla.mla_selected_attention(
        q_latent, q_rope, *_codes_and_scales(latent), *rest, scale=scale, tiling=Tiling(**tiles)
    )


def _paged(
    *operands: Any, scale: float, max_q_len: int, causal: bool, window: int | None, tiles: Tiles
) -> tuple[Array, ...]:
    q, k_cache, v_cache, *sequences = operands
    mask = Mask(causal and sequences[2] is not None, window)
    plan = key_stream.Plan.of(
        q, k_cache, *sequences, max_q_len=max_q_len, mask=mask, tiling=Tiling(**tiles)
    )
    return attention.attention(plan, q, k_cache, v_cache, scale=scale)


def _selected(*operands: Any, scale: float, tiles: Tiles) -> tuple[Array, ...]:
    return _paged(*operands, None, scale=scale, max_q_len=1, causal=False, window=None, tiles=tiles)


def _dtype_refusal(*arrays: Any) -> str | None:
    dtypes = sorted({x.dtype.name for x in arrays})
    if dtypes not in (["bfloat16"], ["float16"]):
        return f"queries and caches must all be bfloat16 or all float16, got {', '.join(dtypes)}"
    return None


def _too_much_work(q: Any, block_table: Any) -> str:
    return (
        f"{q.shape[0]} tokens of {q.shape[1]} heads over a block table of shape "
        f"{block_table.shape} are more work than 32-bit counters can schedule"
    )


def _latent_refusal(q_latent: Any, q_rope: Any, latent: Any, rope: Any) -> str | None:
    floats = (q_latent, q_rope, rope, *([] if isinstance(latent, QArray) else [latent]))
    if reason := _dtype_refusal(*floats):
        return reason
    if isinstance(latent, QArray) and rope.dtype != "bfloat16":
        return f"queries over an int8 cache must be bfloat16, got {q_latent.dtype}"
    rank, rope_width = q_latent.shape[2], rope.shape[2]
    if rank not in mla.LATENT_RANKS:
        return f"the latent rank must be one of {mla.LATENT_RANKS}, got {rank}"
    if rope_width != mla.ROPE_WIDTH:
        return f"the rotary width must be {mla.ROPE_WIDTH}, got {rope_width}"
    return None


def _mla_refusal(
    q_latent: Any, q_rope: Any, latent: Any, rope: Any, block_table: Any, *_: Any, **__: Any
) -> str | None:
    if reason := _latent_refusal(q_latent, q_rope, latent, rope):
        return reason
    (tokens, heads, _), page_size = q_latent.shape, rope.shape[1]
    if page_size % 8:
        return f"the page size must be a multiple of 8, got {page_size}"
    sequences, pages = block_table.shape
    if not mla.fits_32_bits(tokens, heads, sequences, pages, page_size):
        return _too_much_work(q_latent, block_table)
    return None


def _mla_selected_refusal(*operands: Any, **_: Any) -> str | None:
    if reason := _latent_refusal(*operands[:4]):
        return reason
    (tokens, heads, _), slots = operands[0].shape, operands[4]
    if not fits_32_bits(tokens, slots.shape[1] // BLOCK + 1, tokens * heads):
        return _too_much_work(operands[0], slots)
    return None


def _choice_refusal(
    q: Any, weights: Any, k: Any, table: Any, *_: Any, **options: Any
) -> str | None:
    if reason := _dtype_refusal(q, k):
        return reason
    (tokens, heads, width), page_size = q.shape, k.shape[1]
    sequences, keys = table.shape[0], table.shape[1] * page_size
    if width not in attention.KEY_WIDTHS:
        return f"the key width must be one of {attention.KEY_WIDTHS}, got {width}"
    if heads > key_weights.MOST_HEADS:
        return f"an indexer may have at most {key_weights.MOST_HEADS} heads, got {heads}"
    if page_size % 8:
        return f"the page size must be a multiple of 8, got {page_size}"
    if min(options["top_k"], keys) > top_k.LARGEST_K:
        return f"top_k may be at most {top_k.LARGEST_K}, got {options['top_k']}"
    counts = (tokens * key_weights.MOST_HEADS, tokens * (sequences + 1), 2 * keys)
    fits = fits_32_bits(tokens + sequences + 1, keys // BLOCK + 1, *counts)
    return None if fits else _too_much_work(q, table)


def _grouped_refusal(
    q: Any, k: Any, v: Any, table: Any, *_: Any, most_heads: int = key_stream.MOST_ROWS, **__: Any
) -> str | None:
    if reason := _dtype_refusal(q, k, v):
        return reason
    (tokens, heads, _), (_, page_size, key_heads, key_width) = q.shape, k.shape
    group, is_selected = heads // key_heads, table.ndim == 3
    if key_width not in attention.KEY_WIDTHS:
        return f"the key width must be one of {attention.KEY_WIDTHS}, got {key_width}"
    if v.shape[3] not in attention.VALUE_WIDTHS:
        return f"the value width must be one of {attention.VALUE_WIDTHS}, got {v.shape[3]}"
    if group > most_heads:
        return f"a key head may have at most {most_heads} query heads, got {group}"
    if page_size % 8 and is_selected:
        return f"8 must divide the page size and select_block, which share only {page_size}"
    if page_size % 8:
        return f"the page size must be a multiple of 8, got {page_size}"
    sequences, keys = math.prod(table.shape[:-1]), table.shape[-1] * page_size
    tiles = sequences if is_selected else most_tiles(tokens, group, sequences, BLOCK, packed=True)
    weights = key_heads * (keys + BLOCK)  # of one query, in selection
    counts = (tokens * heads, weights, 0 if is_selected else tokens * (sequences + 1))
    return None if fits_32_bits(tiles, keys // BLOCK + 1, *counts) else _too_much_work(q, table)


def _regime(*_: Any, max_q_len: int, **__: Any) -> str:
    return "decode" if max_q_len <= SPECULATIVE_QUERIES else "prefill"


def _selected_regime(q: Any, *_: Any, **__: Any) -> str:
    """Every token is a sequence here. What matters is whether they fill the card unsplit."""
    return "decode" if q.shape[0] <= 256 else "prefill"


def _by_cache(regime: Callable[..., str]) -> Callable[..., str]:
    """Int8 has its own entries, so that a card that has passed only with floats does not get it."""

    def named(*operands: Any, **options: Any) -> str:
        return ("int8 " if isinstance(operands[2], QArray) else "") + regime(*operands, **options)

    return named


def _candidates(*_: Any, **__: Any) -> list[Tiles]:
    return [{"least_share": 8}]


def _grouped_candidates(*_: Any, **__: Any) -> list[Tiles]:
    return [{"least_share": share} for share in (2, 8, 16)]


def _choice_candidates(*_: Any, max_q_len: int, **__: Any) -> list[Tiles]:
    segments: list[Tiles] = [{"segment": size} for size in (8192, 12288)]
    if max_q_len <= SPECULATIVE_QUERIES:
        return [*segments, {"least_share": 8}]
    return [*segments, {"team_rows": 64}, {"team_rows": 256}]


KERNELS = {
    "mla_attention": Kernel(_mla, _mla_refusal, _by_cache(_regime), _candidates),
    "mla_selected_attention": Kernel(
        _mla_selected, _mla_selected_refusal, _by_cache(_selected_regime), _grouped_candidates
    ),
    "choose_tokens": Kernel(choose_tokens, _choice_refusal, _regime, _choice_candidates),
    "paged_attention": Kernel(_paged, _grouped_refusal, _regime, _grouped_candidates),
    "nsa_compressed_attention": Kernel(
        compressed_attention,
        functools.partial(_grouped_refusal, most_heads=key_weights.MOST_HEADS),
        _regime,
        _grouped_candidates,
    ),
    "nsa_selected_attention": Kernel(
        _selected, _grouped_refusal, _selected_regime, _grouped_candidates
    ),
}
