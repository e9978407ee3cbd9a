"""What the shared suite does not reach of the kernels that choose tokens and attend to them."""

import functools
import operator
import re

import jax
import numpy as np
import pytest

import moe_jax as mj
from tests.gpu.running import MARKS, check, kernel_mode, run
from tests.ops.harness import normal, paged

pytestmark = MARKS


def test_top_k_in_three_launches():
    """Ties across segments, a start in the second, an end in the first, and nothing to choose."""
    from pallas_kernels.gpu.top_k import padded_length, top_positions

    length, k, segment = 4500, 1000, 2048
    rng, shape = np.random.default_rng(0), (4, padded_length(length, k, segment))
    scores = rng.integers(-(2**31) + 2, 2**31, shape, np.int32)
    scores[0] >>= 30
    starts, ends = np.int32([[0, 1900, 3, 70], [length, 4400, 1200, 9]])
    with run.context(), kernel_mode():
        choose = jax.jit(functools.partial(top_positions, length=length, k=k, segment=segment))
        chosen = np.asarray(choose(scores, starts, ends))
    for row, start, end, actual in zip(scores, starts, ends, chosen, strict=True):
        best = start + np.sort(np.argsort(-row[start:end], kind="stable")[:k])
        assert actual.tolist() == [*best, *[-1] * (k - len(best))]


@pytest.mark.parametrize(
    ("q_lens", "tokens", "chunk"),
    [([3, 0, 3], 7, 4), pytest.param(None, 3, 2, marks=pytest.mark.lengthy)],
)
def test_choice_in_chunks(q_lens, tokens, chunk):
    """Chunks cut a sequence, and the last overlaps. Padded heads must not meet the infinite key."""
    cache, table, kv_lens = paged(0, [70, 0, 20], 64, (64,), dtype="float16")
    q, weights = normal(1, tokens, 3, 64, dtype="float16"), normal(2, tokens, 3)
    q, weights, cache = (np.rint(4 * x) for x in (q, weights, cache))
    q[..., 0], cache[table[0, 0], 5, 0] = 1, -np.inf
    options = {"top_k": 6, "q_lens": q_lens, "tiles": {"chunk": chunk, "blocks": 1}}
    check(mj.choose_tokens, q, np.abs(weights), cache, table, kv_lens, **options)


@pytest.mark.parametrize(
    ("heads", "width", "page_size", "top_k", "tiles", "cause"),
    [
        (65, 128, 64, 4, {}, "at most 64 heads, got 65"),
        (8, 32, 64, 4, {}, "key width .* got 32"),
        (8, 64, 12, 4, {}, "multiple of 8, got 12"),
        (8, 64, 64, 8193, {}, "top_k may be at most 8192, got 8193"),
        (8, 64, 64, 4, {"segment": 2**15}, "segment must be from 1 to 20480"),
    ],
)
def test_refusals_name_their_cause(heads, width, page_size, top_k, tiles, cause):
    q, cache = (np.zeros((1, n, width), np.float16) for n in (heads, page_size))
    operands = q, q[..., 0], cache, np.zeros((1, 200), np.int32), [1]
    with pytest.raises(ValueError, match=cause):
        check(mj.choose_tokens, *operands, top_k=top_k, tiles=tiles)


THREAD = np.arange(128)
INSTRUCTIONS = {
    **{"add": operator.add, "mul": operator.mul, "mad": lambda a, b, c: a * b + c},
    **{"and": operator.and_, "xor": operator.xor, "shl": operator.lshift, "shr": operator.rshift},
    **{"setp.lt": operator.lt, "setp.eq": operator.eq, "selp": lambda a, b, p: np.where(p, a, b)},
    "mov": lambda a: a,
    "bfe": lambda a, low, bits: a >> low & (1 << bits) - 1,
    "shfl.sync.idx": lambda a, lane, *_: a[THREAD & ~31 | lane],
}


def copies_of(code, *operands):
    """Runs the PTX of a gather in a second warpgroup. Gives each byte's source; -1 is zero."""
    values, sources = {f"${i}": x for i, x in enumerate(operands)} | {"%tid.x": 128 + THREAD}, {}

    def value(text):
        terms = text.strip(" []").split("+")
        return sum((values[t] if t in values else int(t) for t in terms), 0 * THREAD)

    for guard, name, text in re.findall(r"(?:@(\w+) )?([\w.]+) ([^;]*);", code):
        first, *rest = text.split(",")
        if name.startswith("cp.async"):
            copies = np.stack([value(x) for x in (first, *rest)], 1)[value(guard or "1") != 0]
            for to, start, size, read in copies.tolist():
                assert to % size == start % size == 0 and to not in sources
                sources |= {to + i: start + i if i < read else -1 for i in range(size)}
        elif name != ".reg":
            [compute] = (f for prefix, f in INSTRUCTIONS.items() if name.startswith(prefix))
            values[first] = compute(*map(value, rest))
    return np.array([sources[to] for to in range(operands[0], operands[0] + len(sources))])


@pytest.mark.parametrize(("row_bytes", "tile_bytes"), [(1024, 128), (128, 128), (384, 64), (4, 0)])
def test_the_gathers_addresses(row_bytes, tile_bytes):
    """The interpreter runs array code in place of these instructions."""
    from pallas_kernels.gpu import gather

    numbers, count, source = np.random.default_rng(0).integers(0, 2**25, 64), 37, 2**40
    expected = source + numbers[:, None] * row_bytes + np.arange(row_bytes)
    expected[count:], code = -1, gather._SINGLE_WORDS
    if tile_bytes:
        code, parts = gather._swizzled_rows(row_bytes, tile_bytes), tile_bytes // 16
        tiles, row = expected.reshape(8, 8, -1, parts, 16).swapaxes(1, 2), np.arange(8)[:, None]
        expected = tiles[:, :, row, np.arange(parts) ^ row * parts // 8]
    actual = copies_of(code, 3072, source, numbers.repeat(2), count)
    np.testing.assert_array_equal(actual, expected.ravel())
