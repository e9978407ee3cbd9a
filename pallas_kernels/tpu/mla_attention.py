"""Paged multi-head latent attention, for decode and ragged prefill.

All heads share one key, so a tile of tokens times heads is one matrix against it. Each block of
pages is used for the scores and again as the values. Int8 latents are multiplied as they are, and
their scales applied to the scores and the weights.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float, Float32, Int32, Shaped

from pallas_kernels.tpu import common, page_scales
from pallas_kernels.tpu.common import LANES, SUBLANES, Visits, count_of, float_dot, iota, widen
from pallas_kernels.tpu.page_stream import (
    LONGEST_COPY,
    Keys,
    PageStream,
    Progress,
    kept_in_hbm,
    page_refusal,
    table_refusal,
)
from pallas_kernels.tpu.softmax import Softmax, merge

_WIDEST_KEY = 1152


@dataclasses.dataclass(frozen=True)
class Tiles:
    rows: int  # tokens times heads in a tile, at most
    step_keys: int  # keys in one step of the online softmax
    block_steps: int  # steps in each half of the buffer
    key_splits: int = 1  # parts of each sequence, for separate cores, merged by log-sum-exp
    head_splits: int = 1  # parts of the heads, for separate cores; they need no merge

    def __post_init__(self) -> None:
        common.check_multiples(
            self, rows=SUBLANES, step_keys=LANES, block_steps=1, key_splits=1, head_splits=1
        )

    @property
    def block_keys(self) -> int:
        return self.step_keys * self.block_steps


DECODE = Tiles(rows=512, step_keys=1024, block_steps=2)
PREFILL = Tiles(rows=512, step_keys=512, block_steps=2)


def is_decode(heads: int, max_q_len: int) -> bool:
    return max_q_len * heads <= DECODE.rows


def default_tiles(heads: int, max_q_len: int, cores: int) -> Tiles:
    if is_decode(heads, max_q_len):
        return dataclasses.replace(DECODE, key_splits=cores)
    if heads % (cores * 2 * SUBLANES) == 0:
        return dataclasses.replace(PREFILL, head_splits=cores)
    return dataclasses.replace(PREFILL, key_splits=cores)


def refusal(q_latent: Array, rope_cache: Array, table: Array) -> str | None:
    return size_refusal(q_latent, rope_cache) or table_refusal(table, len(q_latent))


def size_refusal(q_latent: Array, rope_cache: Array) -> str | None:
    (_, heads, latent), (_, page_size, rope) = q_latent.shape, rope_cache.shape
    if latent % LANES:
        return f"the latent rank must be a multiple of {LANES}, got {latent}"
    if heads > DECODE.rows or latent + rope > _WIDEST_KEY:
        return (
            f"at most {DECODE.rows} heads and keys of {_WIDEST_KEY} values fit VMEM, "
            f"got {heads} and {latent + rope}"
        )
    return page_refusal(page_size)


class Pair(NamedTuple):
    latent: Any
    rope: Any


class _Cache(NamedTuple):
    latent: Any
    rope: Any
    scales: Any  # None unless the latents are int8


@functools.partial(jax.jit, static_argnames=("scale", "max_q_len", "causal", "tiles"))
def mla_attention(
    q_latent: Float[Array, "T N L"],
    q_rope: Float[Array, "T N R"],
    latent_cache: Shaped[Array, "P S L"],
    latent_scales: Float32[Array, "P padded_S 1"] | None,
    rope_cache: Float[Array, "P S R"],
    block_table: Int32[Array, "B pages"],
    kv_lens: Int32[Array, " B"],
    q_lens: Int32[Array, " B"],
    *,
    scale: float,
    max_q_len: int,
    causal: bool,
    tiles: Tiles,
) -> tuple[Float[Array, "T N L"], Float32[Array, "T N"]]:
    """The attention output and its log-sum-exp."""
    tokens, heads, latent = q_latent.shape
    pages, page_size, rope = rope_cache.shape
    block_heads = common.round_up(pl.cdiv(heads, tiles.head_splits), SUBLANES)
    padded_heads = block_heads * tiles.head_splits
    block_tokens = max(min(tiles.rows // block_heads, max_q_len, tokens), 1)
    rows = block_tokens * block_heads
    padding = ((0, 0), (0, padded_heads - heads), (0, 0))
    queries = Pair(jnp.pad(q_latent, padding), jnp.pad(q_rope, padding))

    # XLA stores a narrow array with its long axis along the lanes, so this swap moves nothing.
    keys_in_lanes = page_size % LANES == 0 and rope % LANES != 0
    rope_block = (rope, tiles.block_keys) if keys_in_lanes else (tiles.block_keys, rope)
    rope_cache = rope_cache.swapaxes(1, 2) if keys_in_lanes else rope_cache
    cache, scales_buffer = _Cache(latent_cache, rope_cache, None), None
    piece = math.gcd(page_size, tiles.block_keys, LONGEST_COPY)
    if latent_scales is not None:
        cache = cache._replace(scales=page_scales.in_rows(latent_scales))
        scales_buffer = page_scales.buffer(tiles.block_keys, page_size)

    visits, steps = common.plan_visits(q_lens, tokens, block_tokens)
    kv_lens = jnp.clip(kv_lens, 0, block_table.shape[1] * page_size)
    table = jnp.clip(block_table, 0, pages - 1).reshape(-1)

    def query_spec(a: Array) -> pl.BlockSpec:
        shape = (block_tokens, block_heads, a.shape[2])
        return pl.BlockSpec(shape, lambda _, h, i, v, *__: (v.tile[i], h, 0))

    merges = tiles.key_splits > 1
    parts = (tiles.key_splits, tokens, padded_heads)
    outputs = (
        jax.ShapeDtypeStruct((*parts, latent), jnp.float32 if merges else q_latent.dtype),
        jax.ShapeDtypeStruct((*parts[:2], tiles.head_splits, 1, block_heads), jnp.float32),
    )
    kernel = functools.partial(
        _kernel, scale=scale, causal=causal, keys_in_lanes=keys_in_lanes, piece=piece, tiles=tiles
    )
    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    out, lse = pl.pallas_call(
        kernel,
        out_shape=outputs,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(tiles.key_splits, tiles.head_splits, steps),
            in_specs=[jax.tree.map(query_spec, queries), jax.tree.map(lambda _: in_hbm, cache)],
            out_specs=(
                pl.BlockSpec(
                    (None, block_tokens, block_heads, latent),
                    lambda s, h, i, v, *_: (s, v.tile[i], h, 0),
                ),
                pl.BlockSpec(
                    (None, block_tokens, None, 1, block_heads),
                    lambda s, h, i, v, *_: (s, v.tile[i], h, 0, 0),
                ),
            ),
            scratch_shapes=[
                _Cache(
                    pltpu.VMEM((2, tiles.block_keys, latent), latent_cache.dtype),
                    pltpu.VMEM((2, *rope_block), rope_cache.dtype),
                    scales_buffer,
                ),
                Progress(pltpu.SemaphoreType.DMA((len(jax.tree.leaves(cache)), 2))),
                Softmax.scratch((rows,), latent),
            ],
        ),
        # Pages and lengths were clipped above, so each DMA can do without its own check.
        compiler_params=common.compiler_params(parallel=2, serial=1, disable_bounds_checks=True),
        name="mla_attention",
    )(visits, kv_lens, table, queries, kept_in_hbm(cache))

    out, lse = merge(out, lse.reshape(parts))
    return out[:, :heads].astype(q_latent.dtype), lse[:, :heads]


def _kernel(
    visits: Visits,
    kv_lens: Any,
    table: Any,
    queries: Pair,
    cache: _Cache,
    out: Any,
    lse: Any,
    buffer: _Cache,
    progress: Progress,
    softmax: Softmax,
    *,
    scale: float,
    causal: bool,
    keys_in_lanes: bool,
    piece: int,
    tiles: Tiles,
) -> None:
    split, step = pl.program_id(0), pl.program_id(2)
    block_tokens, heads, latent = out.shape
    page_size = cache.latent.shape[1]

    def window(refs: _Cache, index: Array, keys: Any) -> Pair:
        rope = refs.rope.at[index, :, keys] if keys_in_lanes else refs.rope.at[index, keys]
        return Pair(refs.latent.at[index, keys], rope)

    scales = None
    if cache.scales is not None:
        scales = page_scales.PageScales(cache.scales, buffer.scales, page_size)

    def sources(page: Array, keys: Any, _: Any) -> list[Any]:
        return [*window(cache, page, keys), *([scales.source(page, keys)] if scales else [])]

    def targets(half: Array, keys: Any) -> list[Any]:
        return [*window(buffer, half, keys), *([scales.target(half, keys)] if scales else [])]

    stream = PageStream(
        lambda i: table[i], sources, targets, progress, page_size, tiles.block_keys, piece
    )

    def keys_of(step: Array) -> Keys:
        sequence, end = visits.group[step], visits.end[step]
        later_tokens = jnp.maximum(end - (visits.tile[step] + 1) * block_tokens, 0) if causal else 0
        length = jnp.where(end > 0, kv_lens[sequence] - later_tokens, 0)
        keys = Keys(sequence * (table.shape[0] // kv_lens.shape[0]), jnp.int32(0), length)
        return keys.part(split, tiles.key_splits, stream.piece)

    keys = keys_of(step)
    walk = stream.open(keys, keys_of(step + 1), step == 0)
    tile_start = visits.tile[step] * block_tokens
    start, end = visits.start[step] - tile_start, visits.end[step] - tile_start
    first, kv_len = jnp.maximum(start, 0), kv_lens[visits.group[step]]

    def visible_to(token: Array) -> Array:
        return jnp.minimum((kv_len - end + 1 if causal else kv_len) + token, keys.stop)

    def attend(first_token: Any, count: int) -> None:
        rows, tokens = count * heads, pl.ds(first_token, count)
        state = softmax.at(slice(rows))
        state.reset()
        visible = visible_to(first_token + iota((count, heads, LANES), 0)).reshape(rows, LANES)

        def attend_block(block_start: Array, half: Array) -> None:
            def attend_step(i: Array) -> None:
                position = block_start + i * tiles.step_keys
                own_keys = common.aligned(i, tiles.step_keys)
                k = window(buffer, half, own_keys)
                if scales is None:
                    is_masked = position + tiles.step_keys > visible_to(first)
                    pl.when(is_masked)(
                        lambda: _set_aside_nonfinite(k.latent, visible - position, state)
                    )
                q = Pair(*(ref[tokens].reshape(rows, -1) for ref in queries))
                values = k.latent[...] if scales is None else k.latent[...].astype(jnp.bfloat16)
                factors = None if scales is None else scales.read(half, own_keys)
                seen = iota((rows, tiles.step_keys), 1) < widen(visible - position, tiles.step_keys)
                k = Pair(values, k.rope[...])
                attend_keys(state, q, k, factors, seen, scale=scale, keys_in_lanes=keys_in_lanes)

            left = jnp.minimum(keys.stop - block_start, tiles.block_keys)
            pl.loop(0, count_of(left, tiles.step_keys))(attend_step)

        walk(attend_block)

        def store(ref: Any, block: Array) -> None:
            if count > 1:
                own = iota(block.shape, 0)
                block = jnp.where((start <= own) & (own < end), block, ref[...].astype(block.dtype))
            ref[tokens] = block.astype(ref.dtype)

        mean, log_total = state.results()
        store(out, mean.reshape(count, heads, latent))
        store(lse, _heads_to_lanes(log_total, heads))

    if block_tokens == 1:
        attend(0, 1)
        return

    @pl.when(visits.opens_tile(step))
    def _() -> None:
        out[...] = jnp.zeros(out.shape, out.dtype)
        lse[...] = jnp.full(lse.shape, -jnp.inf, lse.dtype)

    # A decoding sequence in a batch with prompts pays for its one token, not for the tile.
    own_tokens = jnp.minimum(end, block_tokens) - first
    pl.when(own_tokens == 1)(lambda: attend(first, 1))
    pl.when(own_tokens > 1)(lambda: attend(0, block_tokens))


def attend_keys(
    state: Softmax,
    q: Pair,
    k: Pair,
    factors: Float32[Array, "1 keys"] | None,
    seen: Bool[Array, "rows keys"],
    *,
    scale: float,
    keys_in_lanes: bool = False,
) -> None:
    """One step of the online softmax. `factors` are the scales of int8 latents."""
    scores = float_dot(q.latent, k.latent, transpose_rhs=True)
    scores = scores if factors is None else scores * factors
    scores += float_dot(q.rope, k.rope, transpose_rhs=not keys_in_lanes)
    logits = jnp.where(seen, scores * scale, -jnp.inf)
    factors = None if factors is None else jnp.where(seen, factors, 0)
    state.update(logits, k.latent, q.latent.dtype, factors)


def _set_aside_nonfinite(latent: Any, visible: Array, state: Softmax) -> None:
    """Replaces NaN and Inf by zero, and puts NaN in the totals of just the rows that see them.

    Unused slots and later tokens may hold them, and a weight of zero would not remove them.
    """
    values = latent[...].astype(jnp.float32)
    is_finite = jnp.abs(values) < jnp.inf
    spoiled = jnp.where(is_finite, jnp.inf, iota(values.shape, 0).astype(jnp.float32))
    earliest = jnp.min(jnp.min(spoiled, axis=0, keepdims=True), axis=1, keepdims=True)
    state.total[...] = jnp.where(visible.astype(jnp.float32) > earliest, jnp.nan, state.total[...])
    latent[...] = jnp.where(is_finite, values, 0).astype(latent.dtype)


def _heads_to_lanes(lanes: Array, heads: int) -> Array:
    """[tokens, 1, heads]. Stored as a column, each value would be padded to 128."""
    square = widen(lanes, heads).reshape(-1, heads, heads)
    diagonal = iota(square.shape, 1) == iota(square.shape, 2)
    return jnp.sum(jnp.where(diagonal, square, 0), axis=1, keepdims=True)
