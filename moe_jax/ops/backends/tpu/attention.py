"""Paged attention: MLA, DeepSeek Sparse Attention, grouped-query, and NSA's branches."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.ops.backends import Kernel, Tiles, tile_grid
from moe_jax.ops.backends.tpu import support
from moe_jax.ops.backends.tpu.support import configured, hardware_refusal
from moe_jax.ops.xla.tiles import query_positions
from moe_jax.quant import QArray, to_layout
from pallas_kernels.tpu import choose_tokens as choose
from pallas_kernels.tpu import mla_attention as mla
from pallas_kernels.tpu import mla_selected_attention as mla_selected
from pallas_kernels.tpu import page_scales
from pallas_kernels.tpu import paged_attention as paged
from pallas_kernels.tpu import selected_attention as selected
from pallas_kernels.tpu.block_selection import Selection
from pallas_kernels.tpu.common import LANES


def _codes_and_scales(latent_cache: Array | QArray) -> tuple[Array, Array | None]:
    if not isinstance(latent_cache, QArray):
        return latent_cache, None
    padded = to_layout(latent_cache, "tpu_pages")
    return padded.stored_codes, padded.stored_scales


def _latent_refusal(*operands: Array) -> str | None:
    is_int8, page_size = isinstance(operands[2], QArray), operands[3].shape[1]
    return (page_scales.refusal(page_size) if is_int8 else None) or hardware_refusal(*operands[:4])


def _mla_attention(
    q_latent: Array,
    q_rope: Array,
    latent_cache: Array | QArray,
    rope_cache: Array,
    block_table: Array,
    kv_lens: Array,
    q_lens: Array | None,
    *,
    scale: float,
    max_q_len: int,
    causal: bool,
    tiles: Tiles,
) -> tuple[Array, Array]:
    longest = 1 if q_lens is None else max_q_len
    default = mla.default_tiles(q_latent.shape[1], longest, support.cores())
    return mla.mla_attention(
        q_latent,
        q_rope,
        *_codes_and_scales(latent_cache),
        rope_cache,
        block_table,
        kv_lens,
        jnp.ones_like(kv_lens) if q_lens is None else q_lens,
        scale=scale,
        max_q_len=longest,
        causal=causal,
        tiles=configured(default, tiles),
    )


def _mla_refusal(*operands: Array, **_: Any) -> str | None:
    return _latent_refusal(*operands) or mla.refusal(operands[0], *operands[3:5])


def _mla_regime(q_latent: Array, *operands: Array | None, max_q_len: int, **_: Any) -> str:
    heads, q_lens = q_latent.shape[1], operands[-1]
    stage = "decode" if q_lens is None or mla.is_decode(heads, max_q_len) else "prefill"
    kind = "int8 " if isinstance(operands[1], QArray) else ""
    return f"{kind}{stage}, {'up to' if heads <= 32 else 'over'} 32 heads"


def _mla_candidates(*operands: Any, **options: Any) -> list[Tiles]:
    if "decode" in _mla_regime(*operands, **options):
        return tile_grid(step_keys=(256, 512, 2048), block_steps=(1, 2))
    return tile_grid(rows=(256, 1024), step_keys=(256, 512, 1024))


def _mla_selected(*operands: Any, scale: float, tiles: Tiles) -> tuple[Array, Array]:
    q_latent, q_rope, latent_cache, *rest = operands
    config = configured(mla_selected.default_tiles(len(q_latent), support.cores()), tiles)
    return mla_selected.mla_selected_attention(
        q_latent, q_rope, *_codes_and_scales(latent_cache), *rest, scale=scale, tiles=config
    )


def _mla_selected_refusal(*operands: Array, **_: Any) -> str | None:
    return _latent_refusal(*operands) or mla_selected.refusal(operands[0], *operands[3:5])


def _mla_selected_regime(*operands: Array, **_: Any) -> str:
    return ("int8 " if isinstance(operands[2], QArray) else "") + _selected_regime(*operands)


def _mla_selected_candidates(*_: Any, **__: Any) -> list[Tiles]:
    return tile_grid(keys=(256, 1024), items=(4, 16))


def _choose_tokens(*operands: Any, top_k: int, max_q_len: int, tiles: Tiles) -> Array:
    q, weights, k_cache, block_table, kv_lens, q_lens, starts = operands
    kv_lens = kv_lens.clip(0, block_table.shape[1] * k_cache.shape[1])
    sequences, positions = query_positions(len(q), kv_lens, q_lens)
    stops = jnp.maximum(positions + 1, 0)
    starts = jnp.zeros_like(stops) if starts is None else starts.clip(0, stops)
    config = configured(choose.default_tiles(q, support.cores()), tiles)
    operands = q, weights, k_cache, block_table, sequences, starts, stops
    return choose.choose_tokens(*operands, top_k=top_k, max_q_len=max_q_len, tiles=config)


def _choose_refusal(*operands: Array, top_k: int, **_: Any) -> str | None:
    q, k_cache, block_table = operands[0], *operands[2:4]
    return hardware_refusal(q, k_cache) or choose.refusal(q, k_cache, block_table, top_k)


def _choose_regime(*_: Any, max_q_len: int, **__: Any) -> str:
    return "decode" if max_q_len == 1 else "prefill"


def _choose_candidates(*_: Any, max_q_len: int, **__: Any) -> list[Tiles]:
    if max_q_len == 1:
        return tile_grid(keys=(2048, 8192))
    return tile_grid(queries=(8, 32), keys=(2048, 8192))


def _paged_rule(
    *, scale: float, max_q_len: int, causal: bool = True, window: int | None = None, **sizes: int
) -> paged.Rule:
    """From the options of `paged_attention` or of `nsa_compressed_attention`."""
    return paged.Rule(scale, max_q_len, causal, window, Selection(**sizes) if sizes else None)


def _paged_attention(*operands: Any, tiles: Tiles, **options: Any) -> tuple[Array, ...]:
    q, k_cache, v_cache, block_table, kv_lens, q_lens = operands
    rule = _paged_rule(**options)
    config = configured(paged.default_tiles(q, k_cache, v_cache, rule, support.cores()), tiles)
    q_lens = jnp.ones_like(kv_lens) if q_lens is None else q_lens
    return paged.paged_attention(
        q, k_cache, v_cache, block_table, kv_lens, q_lens, rule=rule, tiles=config
    )


def _paged_refusal(*operands: Array, **options: Any) -> str | None:
    q, k_cache, v_cache, block_table = operands[:4]
    rule = _paged_rule(**options)
    return hardware_refusal(q, k_cache) or paged.refusal(q, k_cache, v_cache, block_table, rule)


def _paged_regime(q: Array, k_cache: Array, *_: Any, max_q_len: int, **options: Any) -> str:
    stage = "decode" if paged.is_decode(q, k_cache, max_q_len) else "prefill"
    return f"{stage}, window" if options.get("window") else stage


def _paged_candidates(*operands: Any, **options: Any) -> list[Tiles]:
    if _paged_regime(*operands, **options).startswith("decode"):
        return tile_grid(keys=(256, 512, 1024), heads=(2, 8))
    return tile_grid(rows=(256, 1024), keys=(256, 512, 1024))


def _selected_attention(
    q: Array, k_cache: Array, v_cache: Array, *selection: Array, scale: float, tiles: Tiles
) -> tuple[Array, Array]:
    config = configured(selected.default_tiles(q, k_cache, v_cache, support.cores()), tiles)
    return selected.selected_attention(q, k_cache, v_cache, *selection, scale=scale, tiles=config)


def _selected_refusal(*operands: Array, **_: Any) -> str | None:
    return hardware_refusal(*operands[:3]) or selected.refusal(*operands[:4])


def _selected_regime(*operands: Array, **_: Any) -> str:
    lens = operands[-1]
    return "decode" if lens.size <= 2 * LANES else "prefill"


def _selected_candidates(*_: Any, **__: Any) -> list[Tiles]:
    return tile_grid(keys=(256, 512, 1024), items=(16, 128))


_PAGED = Kernel(_paged_attention, _paged_refusal, _paged_regime, _paged_candidates)
KERNELS = {
    "paged_attention": _PAGED,
    "nsa_compressed_attention": _PAGED,
    "nsa_selected_attention": Kernel(
        _selected_attention, _selected_refusal, _selected_regime, _selected_candidates
    ),
    "mla_attention": Kernel(_mla_attention, _mla_refusal, _mla_regime, _mla_candidates),
    "mla_selected_attention": Kernel(
        _mla_selected, _mla_selected_refusal, _mla_selected_regime, _mla_selected_candidates
    ),
    "choose_tokens": Kernel(_choose_tokens, _choose_refusal, _choose_regime, _choose_candidates),
}
