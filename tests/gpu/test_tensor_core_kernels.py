"""Paths of the Hopper products and attention that the shared suites' sizes do not reach.

There are only a few blocks, so that each wraps its ring and takes several tiles. On a GPU these
run on the card, and otherwise in the interpreter.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from tests.gpu.running import MARKS, check
from tests.ops.harness import normal, paged, weight

pytestmark = MARKS


@pytest.mark.parametrize(
    ("kv_lens", "q_lens", "heads", "page_size", "blocks"),
    [
        ([500, 0, 65, 1], None, 16, 64, 4),
        ([330, 7, 0, 64], [5, 0, 2, 3], 20, 72, 4),
        ([200, 64], [2, 1], 128, 128, 6),
    ],
    ids=["a sequence in three pieces", "tiles and pages that 64 does not divide", "two lanes"],
)
def test_attention_shared_among_workers(kv_lens, q_lens, heads, page_size, blocks):
    tokens = len(kv_lens) if q_lens is None else sum(q_lens) + 2
    queries = [normal(n, tokens, heads, n, dtype="bfloat16") for n in (128, 64)]
    caches = paged(0, kv_lens, page_size, (128,), (64,), dtype="bfloat16")
    latent, _, table, _ = caches
    latent[table[-1, 0], kv_lens[-1] - 1, 5] = np.nan  # It may reach the last query alone.
    options = {"scale": 0.1, "q_lens": q_lens, "return_lse": True}
    tiles = {"blocks": blocks, "least_share": 1}
    check(mj.mla_attention, *queries, *caches, **options, tiles=tiles)


@pytest.mark.parametrize("workers", [1, 7, 132])
def test_schedule_covers_each_block_once_and_evenly(workers):
    from pallas_kernels.gpu.attention_schedule import Mask, Shares, Tile, make_schedule

    rng = np.random.default_rng(workers)
    kv_lens, q_lens = rng.integers(0, 30_000, 9, np.int32), rng.integers(0, 9, 9, np.int32)
    sizes = {"tokens": 80, "heads": 20, "tile_rows": 64, "page_size": 64}
    options = {"mask": Mask(causal=True), "workers": workers, "least_share": 4}
    schedule = jax.device_get(make_schedule(kv_lens, q_lens, **sizes, **options))
    tiles = Tile(*schedule.tiles)

    rows = [np.arange(*span) for span in zip(tiles.first_row, tiles.end_row, strict=True)]
    np.testing.assert_array_equal(np.concatenate(rows), np.arange(80 * 20))
    taken, loads = [[] for _ in tiles.blocks], np.zeros(workers)
    shares = Shares(schedule)
    for worker in range(workers):
        for index in range(shares.first_tile(worker), shares.end_tile(worker)):
            piece = shares.piece(worker, index)
            taken[index].append(range(piece.first_block, piece.end_block))
            loads[worker] += len(taken[index][-1])
    assert all(taken), "a tile without keys still needs its zeros written"
    for pieces, blocks in zip(taken, tiles.blocks, strict=True):
        assert [block for piece in pieces for block in piece] == list(range(blocks))
    assert loads.max() <= 1.1 * schedule.ends[-1] / workers + 1


@pytest.mark.parametrize(
    ("kind", "group_size", "activation_group"),
    [("bfloat16", None, None), ("int8", None, None), ("int8", 256, 128), ("int4", None, None)],
)
def test_blocks_take_many_unaligned_tiles(kind, group_size, activation_group):
    sizes = np.int32([3, 0, 37, 1, 0, 18, 2, 9, 5])  # more than a band of tiles, and 6 rows over
    x = normal(0, 81, 384, dtype="bfloat16")
    x[40], x[75:] = np.nan, np.inf  # neither may reach the rows that share their tiles
    w = weight(1, len(sizes), 384, 192, kind=kind, group_size=group_size)
    tiles = {"rows": 16, "panels": 1, "multiprocessors": 3}
    check(mj.grouped_matmul, x, w, sizes, activation_group=activation_group, tiles=tiles)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_split_sums_are_exact(kind):
    x, w = normal(0, 5, 1280), weight(1, 1280, 64, kind=kind)
    whole, split = (check(mj.matmul, x, w, tiles={"splits": n, "panels": 1}) for n in (1, 3))
    np.testing.assert_array_equal(split, whole)


@pytest.mark.parametrize(
    ("tiles", "cause"), [({"panels": 3}, "power"), ({"residents": 0}, "posit")]
)
def test_impossible_tiles_are_refused(tiles, cause):
    w = weight(1, 1536, 64, kind="int8", group_size=512)
    with pytest.raises(ValueError, match=cause):
        check(mj.matmul, normal(0, 5, 1536), w, tiles=tiles)


def test_sizes_past_the_rows_stay_in_bounds():
    x, w = normal(0, 20, 128), weight(1, 3, 128, 64, kind="int8")
    check(mj.grouped_matmul, x, w, jnp.array([-5, 2**31 - 1, 2**31 - 1]), tiles={})
