"""Each query's best tokens, in the tiles and chunks of paged attention.

A batch of tiles scores its keys a chunk at a time, and keeps one score for each. Nothing is sorted:
the cut is found on the scores' bits, and a running count says where each token above it goes.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.ops.core.target import Target
from moe_jax.ops.xla.arithmetic import contract
from moe_jax.ops.xla.bounded_loops import largest
from moe_jax.ops.xla.floors import top_k_floors, weight_floors
from moe_jax.ops.xla.permute import take_rows
from moe_jax.ops.xla.tile_sizes import Extent, Sizes
from moe_jax.ops.xla.tiles import Chunk, Schedule, Tiles

_BLOCK = 128
_NARROWEST = 4096  # Scores in a row. Searching fewer would save less than compiling it takes.


def choose_tokens(
    q: Float[Array, "T J D"],
    weights: Float[Array, "T J"],
    k_cache: Float[Array, "P S D"],
    block_table: Int[Array, "B W"],
    kv_lens: Int[Array, " B"],
    q_lens: Int[Array, " B"] | None,
    starts: Int[Array, " T"] | None,
    *,
    top_k: int,
    max_q_len: int,
    target: Target,
) -> Int[Array, "T K"]:
    def choose_sizes(extent: Extent) -> Sizes:
        is_cpu = target.platform == "cpu"
        usual = Sizes.for_cpu(extent, keys=1024) if is_cpu else Sizes.for_accelerator(extent)
        return usual.keeping_scores(extent, least_keys=top_k + 1)

    how: dict[str, Any] = {"max_q_len": max_q_len, "causal": True, "window": None, "target": target}
    schedule = Schedule.of(
        q, [k_cache], block_table, kv_lens, q_lens, choose_sizes=choose_sizes, **how
    )
    cache, sizes = schedule.in_spans(k_cache), schedule.sizes

    def scores_of(tiles: Tiles) -> Float[Array, "x q keys"]:
        queries, shares = take_rows(q, tiles.tokens), take_rows(weights, tiles.tokens)

        def score(chunk: Chunk, scores: Array) -> Array:
            new = _scores(queries, shares, schedule.read(cache, chunk)[:, :, 0], target)
            return lax.dynamic_update_slice_in_dim(scores, new, chunk.offset, 2)

        shape = (*tiles.tokens.shape, sizes.chunks * sizes.spans * sizes.span)
        return schedule.fold_chunks(tiles, score, jnp.zeros(shape, jnp.float32))

    def choose(tiles: Tiles, chosen: Array) -> Array:
        ends = tiles.ends
        firsts = tiles.starts if starts is None else take_rows(starts, tiles.tokens).clip(0, ends)
        earliest = jnp.where(firsts < ends, firsts, ends.max(1)[:, None]).min(1)[:, None]
        origin = earliest // sizes.span * sizes.span  # The position of a tile's first score.

        def all_tokens() -> Array:
            ranks = jnp.arange(top_k, dtype=jnp.int32)
            return jnp.where(ranks < (ends - firsts)[..., None], firsts[..., None] + ranks, -1)

        def best_tokens() -> Array:
            scores = scores_of(tiles._replace(starts=jnp.broadcast_to(origin, ends.shape)))
            rows = (lax.collapse(x, 0, 2) for x in (scores, firsts - origin, ends - origin))
            best = _best_between(*rows, top_k=top_k, target=target).reshape(*ends.shape, top_k)
            return jnp.where(best < 0, -1, origin[..., None] + best)

        if schedule.capacity <= top_k:
            new = all_tokens()
        else:
            new = lax.cond(largest(ends - firsts) > top_k, best_tokens, all_tokens)
        return chosen.at[tiles.tokens].set(new, mode="drop")

    return schedule.fold_batches(choose, jnp.full((len(q), top_k), -1, jnp.int32))


def _scores(
    q: Float[Array, "x q j d"],
    weights: Float[Array, "x q j"],
    keys: Float[Array, "x c d"],
    target: Target,
) -> Float[Array, "x q c"]:
    if target.platform != "cpu":  # The sum is in one pass with the relu, and is never rounded.
        dots = contract("xqjd,xcd->xqjc", q, keys, target)
        return (weights[..., None] * jnp.where(dots < 0, 0, dots)).sum(2)
    # As the second operand, keys would be gathered value by value. A maximum may drop NaN.
    dots = contract("xcd,xqjd->xcqj", keys, q, target)
    return contract("xcqj,xqj->xqc", jnp.where(dots < 0, 0, dots), weights, target)


def _best_between(
    scores: Float[Array, "R N"],
    firsts: Int[Array, " R"],
    ends: Int[Array, " R"],
    *,
    top_k: int,
    target: Target,
) -> Int[Array, "R K"]:
    """A switch picks among widths, so that the work follows the ends."""

    def within(width: int) -> Array:
        keys, near = jnp.arange(width), scores[:, :width]
        is_seen = (keys >= firsts[:, None]) & (keys < ends[:, None])
        near = jnp.where(is_seen, jnp.where(jnp.isnan(near), jnp.inf, near), jnp.nan)
        return _places(_running_count(near, top_k, target), top_k, target)

    widths = [scores.shape[1]]
    while widths[0] // 4 > max(top_k, _NARROWEST):
        widths.insert(0, widths[0] // 4)
    branches = [functools.partial(within, width) for width in widths]
    return lax.switch((largest(ends) > jnp.array(widths[:-1], int)).sum(), branches)


def _running_count(scores: Float[Array, "R N"], top_k: int, target: Target) -> Int[Array, "R N"]:
    """How many of the best lie at or before each position. A score of NaN is never among them."""
    ks = jnp.full(len(scores), top_k, jnp.int32)
    if target.platform == "cpu":
        floors = top_k_floors(scores, ks)[:, None]
    else:
        floors = weight_floors(scores, jnp.ones((1, 1), jnp.int32), ks)
    floors = jnp.where(jnp.isnan(floors), -jnp.inf, floors)
    above, tied = (jnp.cumsum(x, 1, jnp.int32) for x in (scores > floors, scores == floors))
    return above + jnp.minimum(tied, top_k - above[:, -1:])


def _places(counts: Int[Array, "R N"], top_k: int, target: Target) -> Int[Array, "R K"]:
    """Where a running count reaches 1, 2 and so on, or -1 if it never does."""
    ranks = jnp.arange(top_k, dtype=jnp.int32)
    if target.platform == "cpu":
        places = jax.vmap(lambda row: jnp.searchsorted(row, ranks, side="right"))(counts)
    else:  # First the block, then the place in it: no loop, and no gather of single values.
        padded = jnp.pad(counts, [(0, 0), (0, -counts.shape[1] % _BLOCK)], constant_values=top_k)
        blocks = padded.reshape(len(counts), -1, _BLOCK)
        block = (blocks[:, None, :-1, -1] <= ranks[:, None]).sum(-1, dtype=jnp.int32)
        found = jnp.take_along_axis(blocks, block[..., None], 1, mode="promise_in_bounds")
        places = block * _BLOCK + (found <= ranks[:, None]).sum(-1, dtype=jnp.int32)
    return jnp.where(ranks < counts[:, -1:], places, -1)
