"""Native Sparse Attention against full paged attention, at the paper's sizes. Prints Markdown."""

import argparse
import functools
import itertools
import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sparse_rig import DEVIATION, PAGE_SIZE, assert_close, race, random_floats

import moe_jax as mj
from moe_jax.cli.arguments import add_rounds
from moe_jax.measure.nsa_cases import BLOCK, NSA, NUM_SELECTED, SELECT_BLOCK, STRIDE
from moe_jax.measure.timing import seconds_of

HEADS, KV_HEADS, WIDTHS = NSA["heads"], NSA["kv_heads"], (NSA["head_size"], NSA["value_size"])
WINDOW = 512
SCALE = 2 / WIDTHS[0] ** 0.5 / DEVIATION**2
LENGTHS = (2048, 4096, 8192, 16384, 32768, 65536)

Pair = tuple[Any, ...]  # Keys and values.


class Inputs(NamedTuple):
    """The sequences' queries, and each branch's pages."""

    q: Any
    gates: Any
    kv_lens: Any
    q_lens: Any
    entries: Any
    compressed: Any
    selected: Any
    window: Any


def nsa(
    entries: Pair, tokens: Pair, weights: Pair, x: Inputs, **how: str
) -> tuple[Pair, jax.Array]:
    """Compresses the new tokens, and sums the three gated branches."""
    new = {"stride": STRIDE, "q_lens": x.q_lens, "num_tokens": len(x.q), **how}
    entries = tuple(
        mj.nsa_compress_cache(*arrays, x.entries, x.compressed, x.kv_lens, **new)
        for arrays in zip(entries, tokens, weights, strict=True)
    )
    common = {"scale": SCALE, "q_lens": x.q_lens, **how}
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


def full(tokens: Pair, x: Inputs, **how: str) -> jax.Array:
    paging = x.selected, x.kv_lens
    return mj.paged_attention(x.q, *tokens, *paging, scale=SCALE, q_lens=x.q_lens, **how)


class Layer:
    """Random caches in shuffled pages, and both kinds of attention over them."""

    def __init__(self, length: int, queries: int = 1, sequences: int = 1) -> None:
        rng, pages, count = np.random.default_rng(0), length // PAGE_SIZE, sequences * queries
        random = functools.partial(random_floats, rng)
        tables = rng.permutation(3 * sequences * pages).reshape(3, sequences, -1)
        entries = rng.permutation(sequences * -(-pages // STRIDE)).reshape(sequences, -1)
        self.tokens, self.entries = (
            tuple(random(table.size, PAGE_SIZE, KV_HEADS, width) for width in WIDTHS)
            for table in (tables, entries)
        )
        self.weights = tuple(random(BLOCK, KV_HEADS) / (DEVIATION * BLOCK**0.5) for _ in WIDTHS)
        q, gates = random(count, HEADS, WIDTHS[0]), rng.random((3, count, HEADS, 1), np.float32)
        lens = np.full(sequences, length), None if queries == 1 else np.full(sequences, queries)
        self.x = jax.device_put(Inputs(q, gates, *lens, entries, *tables))
        self._nsa, self._full = jax.jit(nsa, donate_argnums=0), jax.jit(full)

    def nsa(self, **changes: Any) -> jax.Array:
        x = self.x._replace(**changes)
        self.entries, self.sparse = self._nsa(self.entries, self.tokens, self.weights, x)
        return self.sparse

    def full(self, **changes: Any) -> jax.Array:
        self.dense = self._full(self.tokens, self.x._replace(**changes))
        return self.dense

    def check(self, with_full: bool = True) -> None:
        """The latest results of the last query, and the entry it wrote, against the reference."""
        x = jax.tree.map(lambda a: a[-1:], self.x._replace(q_lens=None))
        x = x._replace(gates=self.x.gates[:, -1:])
        reference = jax.jit(functools.partial(nsa, implementation="reference"))
        entries, sparse = reference(self.entries, self.tokens, self.weights, x)
        pairs = [(self.sparse[-1:], sparse), *zip(self.entries, entries, strict=True)]
        if with_full:
            pairs.append((self.dense[-1:], full(self.tokens, x, implementation="reference")))
        for actual, expected in pairs:
            assert_close(actual, expected)


def decode(lengths: list[int], batches: list[int], rounds: int) -> None:
    print("\n| decode at | sequences | full attention | NSA step | speed-up | ratio of keys read |")
    print("|---|---|---|---|---|---|")
    for sequences, length in itertools.product(batches, lengths):
        layer = Layer(length, sequences=sequences)
        cells = race(layer.full, layer.nsa, layer.check, rounds)
        ratio = length / (length // STRIDE + NUM_SELECTED * SELECT_BLOCK + WINDOW)
        print(f"| {length:,} | {sequences} | {cells} | {ratio:.1f} |", flush=True)


def peak_bytes() -> int:
    """The most that the device has held; on a CPU, this process, with the kernels' scratch."""
    if stats := jax.devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def prefill_once(length: int, with_full: bool) -> tuple[float | None, float, int]:
    """The seconds of full attention and of NSA, and NSA's peak memory."""
    layer = Layer(length, queries=length)

    def seconds(attend: Callable[..., jax.Array]) -> float:
        attend(q_lens=layer.x.q_lens * 0).block_until_ready().delete()  # To compile it.
        return seconds_of(attend)

    sparse, peak = seconds(layer.nsa), peak_bytes()
    dense = seconds(layer.full) if with_full else None
    layer.check(with_full)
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
    add_rounds(parser, 101)
    arguments = parser.parse_args()

    if arguments.prefill:  # First, because a child inherits its parent's peak.
        prefill(sorted(set(arguments.prefill)), arguments.longest_full_prefill)
    if arguments.decode:
        decode(sorted(set(arguments.decode)), arguments.sequences, arguments.rounds)
    print(f"\njax {jax.__version__} on {jax.devices()[0].device_kind}")


if __name__ == "__main__":
    main()
