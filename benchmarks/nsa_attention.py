"""Native Sparse Attention against full paged attention, at the paper's sizes. Prints Markdown."""

import argparse
import itertools
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import moe_jax as mj

HEADS, KV_HEADS, WIDTHS = 64, 4, (192, 128)
BLOCK, STRIDE, SELECT_BLOCK, NUM_SELECTED, WINDOW = 32, 16, 64, 16, 512
PAGE_SIZE = 64
SCALE = 2 / WIDTHS[0] ** 0.5 / 74**2  # Random bytes have a deviation of 74.
LENGTHS = (2048, 4096, 8192, 16384, 32768, 65536)
# Each call draws its pages afresh from 500 MB of tokens and 170 MB of entries, so none is cached.
TOKEN_PAGES, ENTRY_PAGES = 3072, 1024
WARM_UP = 3

Pair = tuple[Any, ...]  # Keys and values.


class Batch(NamedTuple):
    """The sequences' queries, and each branch's pages."""

    q: Any
    gates: Any
    kv_lens: Any
    q_lens: Any
    entries: Any
    compressed: Any
    selected: Any
    window: Any


def nsa(entries: Pair, tokens: Pair, weights: Pair, x: Batch) -> tuple[Pair, jax.Array]:
    """Compresses the new tokens, and sums the three gated branches."""
    new = {"stride": STRIDE, "q_lens": x.q_lens, "num_tokens": len(x.q)}
    entries = tuple(
        mj.nsa_compress_cache(*arrays, x.entries, x.compressed, x.kv_lens, **new)
        for arrays in zip(entries, tokens, weights, strict=True)
    )
    common = {"scale": SCALE, "q_lens": x.q_lens}
    sizes = {"block": BLOCK, "stride": STRIDE, "num_selected": NUM_SELECTED}
    coarse, blocks = mj.nsa_compressed_attention(
        x.q, *entries, x.entries, x.kv_lens, select_block=SELECT_BLOCK, **sizes, **common
    )
    fine = mj.nsa_selected_attention(
        x.q, *tokens, x.selected, x.kv_lens, blocks, select_block=SELECT_BLOCK, **common
    )
    local = mj.paged_attention(x.q, *tokens, x.window, x.kv_lens, window=WINDOW, **common)
    gated = (gate * out for gate, out in zip(x.gates, (coarse, fine, local), strict=True))
    return entries, sum(gated, jnp.float32(0)).astype(x.q.dtype)


def full(tokens: Pair, x: Batch) -> jax.Array:
    return mj.paged_attention(x.q, *tokens, x.selected, x.kv_lens, scale=SCALE, q_lens=x.q_lens)


class Layer:
    """Random caches, and both kinds of attention over them."""

    def __init__(self, token_pages: int, entry_pages: int) -> None:
        self.rng = np.random.default_rng(0)
        self.tokens, self.entries = (
            tuple(self.random(pages, PAGE_SIZE, KV_HEADS, width) for width in WIDTHS)
            for pages in (token_pages, entry_pages)
        )
        self.weights = tuple(self.random(BLOCK, KV_HEADS) / (74 * BLOCK**0.5) for _ in WIDTHS)
        self._nsa, self._full = jax.jit(nsa, donate_argnums=0), jax.jit(full)

    def random(self, *shape: int) -> jax.Array:
        return jnp.array(self.rng.integers(-127, 128, shape, np.int8).astype(jnp.bfloat16))

    def batch(self, length: int, queries: int = 1, sequences: int = 1) -> Batch:
        pages, tokens = length // PAGE_SIZE, sequences * queries
        drawn = [self.rng.permutation(len(self.tokens[0]))[: 3 * pages] for _ in range(sequences)]
        tables = np.reshape(drawn, (sequences, 3, pages)).swapaxes(0, 1)
        entries = self.rng.permutation(len(self.entries[0]))[: sequences * -(-pages // STRIDE)]
        gates = self.rng.random((3, tokens, HEADS, 1), np.float32)
        q_lens = None if queries == 1 else np.full(sequences, queries)
        q, kv_lens = self.random(tokens, HEADS, WIDTHS[0]), np.full(sequences, length)
        x = Batch(q, gates, kv_lens, q_lens, entries.reshape(sequences, -1), *tables)
        return jax.block_until_ready(jax.device_put(x))

    def nsa(self, x: Batch) -> jax.Array:
        self.entries, out = self._nsa(self.entries, self.tokens, self.weights, x)
        return out

    def full(self, x: Batch) -> jax.Array:
        return self._full(self.tokens, x)

    def check_full(self, x: Batch, out: jax.Array) -> None:
        """Compares the last query's result with NumPy's."""
        keys, values = read(self.tokens, x.selected, np.arange(x.kv_lens[0]))
        assert_close(np.asarray(out)[-1], attend(x.q, keys, values)[0])

    def check_nsa(self, x: Batch, out: jax.Array) -> None:
        """Likewise, and the last entry too."""
        length, q = int(x.kv_lens[0]), x.q
        positions = np.arange(length)
        entries = read(self.entries, x.entries, np.arange((length - BLOCK) // STRIDE + 1))
        sources = read(self.tokens, x.compressed, positions[-BLOCK:])
        for made, source, weight in zip(entries, sources, self.weights, strict=True):
            assert_close(
                made[:, -1], np.einsum("gtd,tg->gd", source, np.asarray(weight, np.float32))
            )

        coarse, drawn = attend(q, *entries)
        overlap = np.convolve(np.ones(BLOCK // STRIDE), np.ones(SELECT_BLOCK // STRIDE))
        step = SELECT_BLOCK // STRIDE
        scores = np.array([np.convolve(row, overlap)[step - 1 :: step] for row in drawn.sum(1)])
        scores = scores[:, : length // SELECT_BLOCK]
        scores[:, [0, -2, -1]] = np.inf
        blocks = np.argsort(-scores)[:, :NUM_SELECTED]
        chosen = positions.reshape(-1, SELECT_BLOCK)[blocks].reshape(KV_HEADS, -1)
        fine, _ = attend(q, *read(self.tokens, x.selected, chosen))
        local, _ = attend(q, *read(self.tokens, x.window, positions[-WINDOW:]))
        expected = (np.asarray(x.gates)[:, -1] * [coarse, fine, local]).sum(0)
        assert_close(np.asarray(out)[-1], expected)


def read(caches: Pair, table: jax.Array, positions: np.ndarray) -> Pair:
    """The last sequence's keys and values `[G, n, width]` at positions `[n]` or `[G, n]`."""
    pages, heads = np.asarray(table)[-1, positions // PAGE_SIZE], np.arange(KV_HEADS)[:, None]
    rows = (pages, positions % PAGE_SIZE, heads)
    return tuple(np.asarray(cache)[rows].astype(np.float32) for cache in caches)


def attend(q: jax.Array, keys: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The last query's output and probabilities."""
    last = np.asarray(q)[-1].astype(np.float32).reshape(KV_HEADS, -1, WIDTHS[0])
    weights = np.exp(SCALE * last @ keys.swapaxes(1, 2))
    weights /= weights.sum(-1, keepdims=True)
    return np.concatenate(weights @ values), weights


def assert_close(actual: np.ndarray, expected: np.ndarray) -> None:
    tolerance = np.abs(expected).max() / 100  # A few roundings to bfloat16.
    np.testing.assert_allclose(actual.astype(np.float32), expected, rtol=0, atol=tolerance)


def timed(function: Callable[[Batch], jax.Array], x: Batch) -> tuple[float, jax.Array]:
    start = time.perf_counter()
    out = function(x).block_until_ready()
    return time.perf_counter() - start, out


def decode_times(layer: Layer, length: int, sequences: int, rounds: int) -> np.ndarray:
    """The median seconds of full attention and of NSA."""
    x = layer.batch(length, sequences=sequences)
    layer.check_full(x, layer.full(x))
    layer.check_nsa(x, layer.nsa(x))
    times = [
        [timed(run, layer.batch(length, sequences=sequences))[0] for run in (layer.full, layer.nsa)]
        for _ in range(WARM_UP + rounds)
    ]
    return np.median(times[WARM_UP:], axis=0)


def decode(lengths: list[int], batches: list[int], rounds: int) -> None:
    layer = Layer(TOKEN_PAGES, ENTRY_PAGES)
    print("\n| decode at | sequences | full attention | NSA step | speed-up | ratio of keys read |")
    print("|---|---|---|---|---|---|")
    for sequences, length in itertools.product(batches, lengths):
        dense, sparse = decode_times(layer, length, sequences, rounds) * 1e3
        ratio = length / (length // STRIDE + NUM_SELECTED * SELECT_BLOCK + WINDOW)
        cells = f"{dense:.2f} ms | {sparse:.2f} ms | {dense / sparse:.1f} | {ratio:.1f}"
        print(f"| {length:,} | {sequences} | {cells} |", flush=True)


def peak_bytes() -> int:
    """The most that the device has held; on a CPU, this process, with the kernels' scratch."""
    if stats := jax.devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def prefill_once(length: int, with_full: bool) -> tuple[float | None, float, int]:
    """The seconds of full attention and of NSA, and NSA's peak memory."""
    pages = length // PAGE_SIZE
    layer = Layer(3 * pages, -(-pages // STRIDE))
    x = layer.batch(length, length)
    no_queries = x._replace(q_lens=x.q_lens * 0)  # To compile with.
    timed(layer.nsa, no_queries)
    sparse, out = timed(layer.nsa, x)
    peak = peak_bytes()
    layer.check_nsa(x, out)
    if not with_full:
        return None, sparse, peak
    timed(layer.full, no_queries)
    dense, out = timed(layer.full, x)
    layer.check_full(x, out)
    return dense, sparse, peak


def prefill(lengths: list[int], longest_full: int) -> None:
    """Each length has a process of its own, because a peak never falls."""
    print(
        "\n| prefill of | full attention | NSA | speed-up | NSA's peak memory | per added token |"
    )
    print("|---|---|---|---|---|---|")
    before = None
    for length in lengths:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            dense, sparse, peak = process.submit(
                prefill_once, length, length <= longest_full
            ).result()
        times = f" | {sparse:.2f} s | "
        times = f"{dense:.2f} s{times}{dense / sparse:.1f}" if dense else times
        growth = f"{(peak - before[1]) / (length - before[0]) / 1e3:.0f} kB" if before else ""
        print(f"| {length:,} | {times} | {peak / 1e6:,.0f} MB | {growth} |", flush=True)
        before = length, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for phase, default in (("--decode", LENGTHS[1:]), ("--prefill", LENGTHS[:4])):
        parser.add_argument(phase, type=int, nargs="*", choices=LENGTHS, default=default)
    parser.add_argument("--longest-full-prefill", type=int, default=8192, metavar="TOKENS")
    parser.add_argument("--sequences", type=int, nargs="+", choices=range(1, 17), default=(1, 4))
    parser.add_argument("--rounds", type=int, default=101, help="of decode")
    arguments = parser.parse_args()

    if arguments.prefill:  # First, because a child inherits its parent's peak.
        prefill(sorted(set(arguments.prefill)), arguments.longest_full_prefill)
    if arguments.decode:
        decode(sorted(set(arguments.decode)), arguments.sequences, max(arguments.rounds, 1))
    print(f"\njax {jax.__version__} on {jax.devices()[0].device_kind}")


if __name__ == "__main__":
    main()
