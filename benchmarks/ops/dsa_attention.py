"""DeepSeek Sparse Attention and its indexer against dense MLA at V3.2's sizes. Prints Markdown."""

import argparse
import itertools
from typing import Any, NamedTuple

import jax
import numpy as np
from sparse_rig import DEVIATION, PAGE_SIZE, assert_close, race, random_floats

import moe_jax as mj
from moe_jax.cli.arguments import add_rounds
from moe_jax.measure.dsa_cases import TOP_K

WIDTHS, INDEX_WIDTH = (512, 64), 128
SCALE = 2 / sum(WIDTHS) ** 0.5 / DEVIATION**2
CHUNK = 512
LENGTHS = (512, 1024, 2048, 4096, 8192, 16384, 32768, 65536)


class Queries(NamedTuple):
    latent: Any
    rope: Any
    index: Any
    weights: Any


class Caches(NamedTuple):
    latent: Any
    rope: Any
    index: Any


def attend(q: Queries, caches: Caches, paging: dict[str, Any], **options: Any) -> jax.Array:
    operands = q.latent, q.rope, caches.latent, caches.rope
    return mj.mla_attention(*operands, scale=SCALE, **paging, **options)


def choose(q: Queries, caches: Caches, paging: dict[str, Any], **how: str) -> jax.Array:
    return mj.choose_tokens(q.index, q.weights, caches.index, top_k=TOP_K, **paging, **how)


def sparse(*operands: Any, **how: str) -> jax.Array:
    return attend(*operands, indices=choose(*operands, **how), **how)


def compare(
    length: int, queries: int, sequences: int, heads: int, index_heads: int, rounds: int
) -> str:
    """The table is wider than `TOP_K` at any length, as an engine's is."""
    rng, count = np.random.default_rng(0), sequences * queries
    pages = max(length, 2 * TOP_K) // PAGE_SIZE
    shapes = *((heads, width) for width in WIDTHS), (index_heads, INDEX_WIDTH), (index_heads,)
    q = Queries(*(random_floats(rng, count, *shape) for shape in shapes))
    q = q._replace(weights=np.float32(q.weights))
    widths = *WIDTHS, INDEX_WIDTH
    caches = Caches(*(random_floats(rng, sequences * pages, PAGE_SIZE, w) for w in widths))
    paging = {
        "block_table": rng.permutation(sequences * pages).reshape(sequences, -1),
        "kv_lens": np.full(sequences, length),
        "q_lens": None if queries == 1 else np.full(sequences, queries),
    }
    operands = jax.device_put((q, caches, paging))
    programs = [jax.jit(attention) for attention in (attend, sparse)]
    latest: list[Any] = [None, None]

    def run(index: int) -> jax.Array:
        latest[index] = programs[index](*operands)
        return latest[index]

    def check() -> None:
        """The last query against the reference."""
        last_q, last_paging = jax.tree.map(lambda x: x[-1:], (q, paging | {"q_lens": None}))
        for actual, attention in zip(latest, (attend, sparse), strict=True):
            expected = attention(last_q, caches, last_paging, implementation="reference")
            assert_close(actual[-1:], expected)

    cells = race(lambda: run(0), lambda: run(1), check, rounds)
    seen, per_key = np.arange(length - queries, length) + 1, heads * (sum(WIDTHS) + WIDTHS[0])
    scoring = seen[seen > TOP_K].sum() * index_heads * INDEX_WIDTH
    return (
        f"{cells} | {seen.sum() * per_key / (scoring + seen.clip(max=TOP_K).sum() * per_key):.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for phase, default in (("--decode", LENGTHS[2:]), ("--chunk", (2048, 8192, 32768))):
        parser.add_argument(phase, type=int, nargs="*", choices=LENGTHS, default=default)
    parser.add_argument("--sequences", type=int, nargs="+", choices=range(1, 17), default=(1, 4))
    parser.add_argument("--heads", type=int, choices=(16, 32, 64, 128), default=128)
    parser.add_argument("--index-heads", type=int, choices=(16, 32, 64), default=64)
    parser.add_argument("--chunk-rounds", type=int, choices=range(1, 32), default=3, metavar="N")
    add_rounds(parser, 41)
    arguments = parser.parse_args()

    print("| length | sequences | queries each | dense | sparse | speed-up | ratio of arithmetic |")
    print("|---|---|---|---|---|---|---|")
    steps = itertools.product(arguments.sequences, arguments.decode)
    cases = [(length, 1, sequences, arguments.rounds) for sequences, length in steps]
    cases += [(length, CHUNK, 1, arguments.chunk_rounds) for length in arguments.chunk]
    for length, queries, sequences, rounds in cases:
        cells = compare(length, queries, sequences, arguments.heads, arguments.index_heads, rounds)
        print(f"| {length:,} | {sequences} | {queries} | {cells} |", flush=True)
    print(f"\njax {jax.__version__} on {jax.devices()[0].device_kind}")


if __name__ == "__main__":
    main()
