"""Paged multi-head latent attention, for decode and ragged prefill.

All heads share one key, so a tile of tokens times heads is one matrix against it. Pages arrive by
DMA into one half of a buffer while the other half is used, for the scores and again as the values.
The last block of a sequence fetches the first block of the next, so the stream does not pause.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.tpu import common
from pallas_kernels.tpu.common import LANES, SUBLANES, Visits, divide, float_dot, iota

_WIDEST_KEY = 1152
_PAGE_MULTIPLE = 16  # rows in a bfloat16 register
_LONGEST_COPY = 512  # keys; a long page is read in pieces, and only as far as the length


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
    (tokens, heads, latent), (_, page_size, rope) = q_latent.shape, rope_cache.shape
    if latent % LANES:
        return f"the latent rank must be a multiple of {LANES}, got {latent}"
    if page_size % _PAGE_MULTIPLE:
        return f"the page size must be a multiple of {_PAGE_MULTIPLE}, got {page_size}"
    if heads > DECODE.rows or latent + rope > _WIDEST_KEY:
        return (
            f"at most {DECODE.rows} heads and keys of {_WIDEST_KEY} values fit VMEM, "
            f"got {heads} and {latent + rope}"
        )
    if 4 * (table.size + table.shape[0]) + 16 * tokens > common.SMEM_BUDGET:
        return f"a block table of shape {table.shape}, with {tokens} tokens, does not fit SMEM"
    return None


class _Pair(NamedTuple):
    latent: Any
    rope: Any


class _Softmax(NamedTuple):
    """Running values for each row. The first two are repeated across the lanes."""

    top: Any
    total: Any
    weighted: Any


@functools.partial(jax.jit, static_argnames=("scale", "max_q_len", "causal", "tiles"))
def mla_attention(
    q_latent: Float[Array, "T N L"],
    q_rope: Float[Array, "T N R"],
    latent_cache: Float[Array, "P S L"],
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
    queries = _Pair(jnp.pad(q_latent, padding), jnp.pad(q_rope, padding))

    # XLA stores a narrow array with its long axis along the lanes, so this swap moves nothing.
    keys_in_lanes = page_size % LANES == 0 and rope % LANES != 0
    rope_block = (rope, tiles.block_keys) if keys_in_lanes else (tiles.block_keys, rope)
    cache = _Pair(latent_cache, rope_cache.swapaxes(1, 2) if keys_in_lanes else rope_cache)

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
        _kernel, scale=scale, causal=causal, keys_in_lanes=keys_in_lanes, tiles=tiles
    )
    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    out, lse = pl.pallas_call(
        kernel,
        out_shape=outputs,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(tiles.key_splits, tiles.head_splits, steps),
            in_specs=[jax.tree.map(query_spec, queries), _Pair(in_hbm, in_hbm)],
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
                _Pair(
                    pltpu.VMEM((2, tiles.block_keys, latent), latent_cache.dtype),
                    pltpu.VMEM((2, *rope_block), rope_cache.dtype),
                ),
                _Pair(pltpu.SemaphoreType.DMA((2,)), pltpu.SemaphoreType.DMA((2,))),
                pltpu.SMEM((1,), jnp.int32),
                _Softmax(*(pltpu.VMEM((rows, n), jnp.float32) for n in (LANES, LANES, latent))),
            ],
        ),
        # Pages and lengths were clipped above, so each DMA can do without its own check.
        compiler_params=common.compiler_params(parallel=2, serial=1, disable_bounds_checks=True),
        name="mla_attention",
    )(visits, kv_lens, table, queries, cache)

    lse = lse.reshape(parts)
    out, lse = _merge(out, lse) if merges else (out[0], lse[0])
    return out[:, :heads].astype(q_latent.dtype), lse[:, :heads]


def _merge(outs: Array, lses: Array) -> tuple[Array, Array]:
    lse = jax.nn.logsumexp(lses, axis=0)
    shares = jnp.exp(lses - jnp.where(lse == -jnp.inf, 0, lse))
    return jnp.sum(outs * shares[..., None], axis=0), lse


class _Keys(NamedTuple):
    """The keys start <= position < stop of the sequence whose pages begin at `table_row`."""

    table_row: Array
    start: Array
    stop: Array


@dataclasses.dataclass(frozen=True)
class _PageStream:
    """Copies the first block of some keys into one half of the buffer."""

    table: Any
    cache: _Pair
    buffer: _Pair
    arrived: _Pair
    keys_in_lanes: bool

    @property
    def piece(self) -> int:
        return math.gcd(self.cache.latent.shape[1], self.buffer.latent.shape[1], _LONGEST_COPY)

    def window(self, refs: _Pair, index: Any, start: Any, size: int) -> _Pair:
        keys = pl.ds(start if isinstance(start, int) else pl.multiple_of(start, size), size)
        rope = refs.rope.at[index, :, keys] if self.keys_in_lanes else refs.rope.at[index, keys]
        return _Pair(refs.latent.at[index, keys], rope)

    def start(self, keys: _Keys, half: Array) -> None:
        page_size = self.cache.latent.shape[1]

        def start_piece(i: Array) -> None:
            position = keys.start + i * self.piece
            page = divide(position, page_size)
            offset = 0 if self.piece == page_size else position - page * page_size
            source = self.window(self.cache, self.table[keys.table_row + page], offset, self.piece)
            target = self.window(self.buffer, half, i * self.piece, self.piece)
            for src, dst, arrived in zip(source, target, self.arrived, strict=True):
                pltpu.make_async_copy(src, dst, arrived.at[half]).start()

        pl.loop(0, self._pieces(keys))(start_piece)

    def wait(self, keys: _Keys, half: Array) -> None:
        def wait_for(size: int) -> None:
            target = self.window(self.buffer, half, 0, size)
            for dst, arrived in zip(target, self.arrived, strict=True):
                pltpu.make_async_copy(dst, dst, arrived.at[half]).wait()

        # A semaphore counts bytes, so one wait serves a full block.
        block_keys, pieces = self.buffer.latent.shape[1], self._pieces(keys)
        lax.cond(
            pieces == block_keys // self.piece,
            lambda: wait_for(block_keys),
            lambda: pl.loop(0, pieces)(lambda _: wait_for(self.piece)),
        )

    def _pieces(self, keys: _Keys) -> Array:
        return _count(jnp.minimum(keys.stop - keys.start, self.buffer.latent.shape[1]), self.piece)


def _kernel(
    visits: Visits,
    kv_lens: Any,
    table: Any,
    queries: _Pair,
    cache: _Pair,
    out: Any,
    lse: Any,
    buffer: _Pair,
    arrived: _Pair,
    next_half: Any,
    softmax: _Softmax,
    *,
    scale: float,
    causal: bool,
    keys_in_lanes: bool,
    tiles: Tiles,
) -> None:
    split, step = pl.program_id(0), pl.program_id(2)
    block_tokens, heads, latent = out.shape
    stream = _PageStream(table, cache, buffer, arrived, keys_in_lanes)

    def keys_of(step: Array) -> _Keys:
        sequence, end = visits.group[step], visits.end[step]
        later_tokens = jnp.maximum(end - (visits.tile[step] + 1) * block_tokens, 0) if causal else 0
        length = jnp.where(end > 0, kv_lens[sequence] - later_tokens, 0)
        share = _count(length, tiles.key_splits * stream.piece) * stream.piece
        table_row = sequence * (table.shape[0] // kv_lens.shape[0])
        return _Keys(table_row, split * share, jnp.minimum((split + 1) * share, length))

    keys, next_keys = keys_of(step), keys_of(step + 1)
    blocks = _count(keys.stop - keys.start, tiles.block_keys)
    tile_start = visits.tile[step] * block_tokens
    start, end = visits.start[step] - tile_start, visits.end[step] - tile_start
    kv_len = kv_lens[visits.group[step]]

    @pl.when(step == 0)
    def _() -> None:
        next_half[0] = 0
        stream.start(keys, jnp.int32(0))

    first_half = next_half[0]
    next_half[0] = (first_half + blocks) & 1
    pl.when(blocks == 0)(lambda: stream.start(next_keys, first_half))

    def attend(first_token: Any, count: int) -> None:
        rows, tokens = count * heads, pl.ds(first_token, count)
        state = _Softmax(*(ref.at[:rows] for ref in softmax))
        for ref, value in zip(state, (-jnp.inf, 0, 0), strict=True):
            ref[...] = jnp.full(ref.shape, value, jnp.float32)
        token = first_token + iota((count, heads, LANES), 0)
        visible = jnp.minimum((kv_len - end + 1 if causal else kv_len) + token, keys.stop)
        visible = visible.reshape(rows, LANES)

        def attend_block(block: Array) -> None:
            half = (first_half + block) & 1
            here = keys._replace(start=keys.start + block * tiles.block_keys)
            ahead = here._replace(start=here.start + tiles.block_keys)
            pick = functools.partial(jnp.where, block + 1 < blocks)
            stream.start(jax.tree.map(pick, ahead, next_keys), 1 - half)
            stream.wait(here, half)

            def attend_step(i: Array) -> None:
                position = here.start + i * tiles.step_keys
                k = stream.window(buffer, half, i * tiles.step_keys, tiles.step_keys)
                _zero_from(k.latent, keys.stop - position)
                q = _Pair(*(ref[tokens].reshape(rows, -1) for ref in queries))
                values = k.latent[...]
                scores = float_dot(q.latent, values, transpose_rhs=True)
                scores += float_dot(q.rope, k.rope[...], transpose_rhs=not keys_in_lanes)
                seen = iota(scores.shape, 1) < _widen(visible - position, tiles.step_keys)
                _update(state, jnp.where(seen, scores * scale, -jnp.inf), values, q.latent.dtype)

            left = jnp.minimum(keys.stop - here.start, tiles.block_keys)
            pl.loop(0, _count(left, tiles.step_keys))(attend_step)

        pl.loop(0, blocks)(attend_block)

        def store(ref: Any, block: Array) -> None:
            if count > 1:
                own = iota(block.shape, 0)
                block = jnp.where((start <= own) & (own < end), block, ref[...].astype(block.dtype))
            ref[tokens] = block.astype(ref.dtype)

        total = state.total[...]
        mean = state.weighted[...] * _widen(jnp.where(total == 0, 0, 1 / total), latent)
        store(out, mean.reshape(count, heads, latent))
        store(lse, _heads_to_lanes(state.top[...] + jnp.log(total), heads))

    if block_tokens == 1:
        attend(0, 1)
        return

    @pl.when(visits.opens_tile(step))
    def _() -> None:
        out[...] = jnp.zeros(out.shape, out.dtype)
        lse[...] = jnp.full(lse.shape, -jnp.inf, lse.dtype)

    # A decoding sequence in a batch with prompts pays for its one token, not for the tile.
    first = jnp.maximum(start, 0)
    own_tokens = jnp.minimum(end, block_tokens) - first
    pl.when(own_tokens == 1)(lambda: attend(first, 1))
    pl.when(own_tokens > 1)(lambda: attend(0, block_tokens))


def _update(state: _Softmax, scores: Array, values: Array, query_dtype: Any) -> None:
    old_top = state.top[...]
    top = jnp.maximum(old_top, jnp.max(scores, axis=1, keepdims=True))
    shift = jnp.where(top == -jnp.inf, 0, top)
    weights = jnp.exp(scores - _widen(shift, scores.shape[1]))
    decay = jnp.exp(old_top - shift)
    state.top[...] = top
    state.total[...] = decay * state.total[...] + jnp.sum(weights, axis=1, keepdims=True)
    carried = _widen(decay, values.shape[1]) * state.weighted[...]
    weights = weights.astype(jnp.promote_types(query_dtype, values.dtype))
    state.weighted[...] = carried + float_dot(weights, values)


def _zero_from(ref: Any, row: Array) -> None:
    """Unused slots may hold NaN, which a weight of zero would not remove."""

    @pl.when(row < ref.shape[0])
    def _() -> None:
        kept = jnp.where(iota(ref.shape, 0) < row, ref[...].astype(jnp.float32), 0)
        ref[...] = kept.astype(ref.dtype)


def _widen(lanes: Array, width: int) -> Array:
    return jnp.concatenate([lanes] * pl.cdiv(width, LANES), axis=1)[:, :width]


def _heads_to_lanes(lanes: Array, heads: int) -> Array:
    """[tokens, 1, heads]. Stored as a column, each value would be padded to 128."""
    square = _widen(lanes, heads).reshape(-1, heads, heads)
    diagonal = iota(square.shape, 1) == iota(square.shape, 2)
    return jnp.sum(jnp.where(diagonal, square, 0), axis=1, keepdims=True)


def _count(length: Array, size: int) -> Array:
    return divide(jnp.maximum(length, 0) + size - 1, size)
