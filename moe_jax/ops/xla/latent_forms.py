"""Latent attention from each head's query to its value, in the cheaper form for each sequence.

A logit and its share of the sum take `2 L + R` multiplications in the absorbed form, and
`D + R + V` in the expanded one: 1,088 and 320 for DeepSeek. Expanding a key takes `L (D + V)`,
so it pays in tiles of many queries. The einsums' letters are those of `attention`.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from moe_jax.ops.xla.attention import Attention
from moe_jax.ops.xla.tile_sizes import Sizes
from moe_jax.ops.xla.tiles import Chunk, Tiles
from moe_jax.quant import QArray

# A tile expands every key that it sees. A longer one would mask more of its logits.
_LONGEST_TILE = 1024


def long_tile(max_q_len: int, q_rope: Any, w_uk: Any, w_uv: Any) -> tuple[int, int]:
    """The queries in a tile of the expanded form, and how many must be in use for it to pay."""
    queries = -(-max_q_len // -(-max_q_len // _LONGEST_TILE))
    (_, rank, values), nope, rope = w_uv.shape, w_uk.shape[1], q_rope.shape[-1]
    expanded = queries * (nope + rope + values) + rank * (nope + values)
    # Padding costs memory traffic too, so at most half of a tile may be padding.
    return queries, max(expanded // (2 * rank + rope) + 1, queries // 2)


def mla_prefill(
    q_nope: Float[Array, "T N D"],
    q_rope: Float[Array, "T N R"],
    w_uk: Float[Array, "N D L"],
    w_uv: Float[Array, "N L V"],
    latent_cache: Float[Array, "P S L"] | QArray,
    rope_cache: Float[Array, "P S R"],
    block_table: Array,
    kv_lens: Array,
    q_lens: Array,
    **options: Any,
) -> Float[Array, "T N V"]:
    queries, fewest = long_tile(options["max_q_len"], q_rope, w_uk, w_uv)
    is_long = q_lens >= -(-q_lens // queries) * fewest
    tiles = max(len(q_nope) // fewest, 1)
    long_tiles = functools.partial(Sizes.for_long_tiles, queries=queries, tiles=tiles)

    def attend(form: type[_PerHead], is_chosen: Array, **more: Any) -> Array:
        """Gives zeros for the other sequences, as for any that has no keys."""
        sequences = (block_table, jnp.where(is_chosen, kv_lens, 0), q_lens)
        operands = ([q_nope, q_rope], [latent_cache, rope_cache], 0, sequences)
        return form(w_uk, w_uv, *operands, causal=True, window=None, **options, **more).forward()[0]

    return attend(_Expanded, is_long, choose_sizes=long_tiles) + attend(_Absorbed, ~is_long)


class _PerHead(Attention):
    def __init__(self, w_uk: Array, w_uv: Array, *operands: Any, **options: Any) -> None:
        super().__init__(*operands, **options)
        self.w_uk, self.w_uv, self.out_width = w_uk, w_uv, w_uv.shape[-1]


class _Absorbed(_PerHead):
    """Only the tiles that are visited pay for the two projections."""

    def queries_of(self, tiles: Tiles) -> list[Array]:
        q_nope, q_rope = super().queries_of(tiles)
        return [self._contract("xgqnd,ndl->xgqnl", q_nope, self.w_uk).astype(self.dtype), q_rope]

    def output(self, means: Array) -> Array:
        return self._contract("xgqnl,nlv->xgqnv", means, self.w_uv)


class _Expanded(_PerHead):
    """Each head has keys and values of its own, which exist for one chunk at a time."""

    def __init__(self, *operands: Any, **options: Any) -> None:
        super().__init__(*operands, **options)
        self.groups, _, self.value_width = self.w_uv.shape
        self.value_index = 1

    def queries_of(self, tiles: Tiles) -> list[Array]:
        return [jnp.concatenate(super().queries_of(tiles), axis=-1)]

    def keys_of(self, chunk: Chunk) -> list[Any]:
        latent, rope = super().keys_of(chunk)
        if isinstance(latent, QArray):
            latent = latent.codes * latent.scales
        k_nope = self._contract("xcl,gdl->xcgd", latent[:, :, 0], self.w_uk).astype(self.dtype)
        values = self._contract("xcl,glv->xcgv", latent[:, :, 0], self.w_uv).astype(self.dtype)
        k_rope = rope.astype(self.dtype).repeat(self.groups, axis=2)
        return [jnp.concatenate([k_nope, k_rope], axis=-1), values]
