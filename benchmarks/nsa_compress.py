"""`nsa_compress` at the paper's sizes, against how fast this machine reads memory. Prints Markdown.

The yardstick is the fastest of several SIMD loops that only read the same arrays, on all cores.
It is compiled here, so this needs `c++`.
"""

import argparse
import ctypes
import functools
import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import moe_jax as mj

TOKENS, HEADS, WIDTHS, BLOCK, STRIDE = 65536, 4, (192, 128), 32, 16
DTYPES = ("bfloat16", "float16", "float32")
ROTATED_BYTES = 600e6  # Calls take turns on copies this large in all, so none finds its own cached.
GOAL = 0.7
CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
READ_PATTERNS = list(itertools.product((1, 2, 4), (0, 2048)))  # streams, and bytes prefetched ahead

READER = """
using Vector = long __attribute__((vector_size(32), aligned(1)));
extern "C" long read_all(const char* data, long bytes, long streams, long ahead) {
  Vector a{}, b{}, c{}, d{};
  const long length = bytes / streams;
  for (long i = 0; i + 128 <= length; i += 128) {
    for (const char* at = data + i; at < data + streams * length; at += length) {
      if (ahead) __builtin_prefetch(at + ahead), __builtin_prefetch(at + ahead + 64);
      const Vector* vectors = reinterpret_cast<const Vector*>(at);
      a ^= vectors[0], b ^= vectors[1], c ^= vectors[2], d ^= vectors[3];
    }
  }
  a ^= b ^ c ^ d;
  return a[0] ^ a[1] ^ a[2] ^ a[3];
}
"""


def build_reader(folder: str) -> Callable[..., None]:
    library = Path(folder, "reader.so")
    command = ["c++", "-O3", "-march=native", "-shared", "-fPIC", "-xc++", "-", "-o", library]
    subprocess.run(command, input=READER, text=True, check=True)
    read_all = ctypes.CDLL(str(library)).read_all
    read_all.argtypes = [ctypes.c_void_p, *[ctypes.c_long] * 3]
    threads = ThreadPoolExecutor(CORES)

    def read(x: jax.Array, pattern: tuple[int, int]) -> None:
        start, share = x.unsafe_buffer_pointer(), x.nbytes // CORES
        shares = [(start + core * share, share, *pattern) for core in range(CORES)]
        others = [threads.submit(read_all, *arguments) for arguments in shares[1:]]
        read_all(*shares[0])
        for other in others:
            other.result()

    return read


def check(out: jax.Array, x: np.ndarray, weight: np.ndarray) -> None:
    """Against float64, on every 37th window and the last."""
    last = (TOKENS - BLOCK) // STRIDE
    rows = np.array([*range(0, last, 37), last])
    windows = x[rows[:, None] * STRIDE + np.arange(BLOCK)].astype(np.float64)
    expected = np.einsum("rjgd,jg->rgd", windows, weight)
    half_step = float(jnp.finfo(x.dtype).eps) / 2
    np.testing.assert_allclose(np.asarray(out)[rows].astype(np.float64), expected, half_step, 1e-5)


def measure(dtype: str, width: int, read: Callable[..., None], rounds: int) -> dict[Any, float]:
    """The median GB/s of input, for each implementation and each way to read."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal(1_000_003, np.float32).astype(jnp.dtype(dtype))
    x, weight = np.resize(values, (TOKENS, HEADS, width)), rng.random((BLOCK, HEADS), np.float32)
    copies = itertools.cycle([jnp.array(x) for _ in range(int(ROTATED_BYTES // x.nbytes) + 1)])
    others = {"weight": jnp.array(weight), "seq_lens": jnp.array([TOKENS])}

    calls: dict[Any, Callable[..., Any]] = {}
    for name in ("xla", "native"):
        compress = jax.jit(functools.partial(mj.nsa_compress, stride=STRIDE, implementation=name))
        calls[name] = functools.partial(compress, **others)
        check(calls[name](next(copies))[0], x, weight)
    calls |= {pattern: functools.partial(read, pattern=pattern) for pattern in READ_PATTERNS}

    seconds: dict[Any, list[float]] = {name: [] for name in calls}
    turns = list(calls) * rounds
    random.Random(0).shuffle(turns)  # A call's time depends on which one came before it.
    for name in turns:
        copy = next(copies)
        start = time.perf_counter()
        jax.block_until_ready(calls[name](copy))
        seconds[name].append(time.perf_counter() - start)
    return {name: x.nbytes / statistics.median(times) / 1e9 for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=101, help="timed calls of each")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    with tempfile.TemporaryDirectory() as folder:
        read = build_reader(folder)

    print(f"{TOKENS} tokens, {HEADS} heads, {CORES} cores, jax {jax.__version__}\n")
    print("| dtype | width | reading, GB/s | native, GB/s | share | XLA, GB/s |")
    print("|---|---|---|---|---|---|")
    shares = []
    for dtype, width in itertools.product(options.dtypes, WIDTHS):
        speeds = measure(dtype, width, read, options.rounds)
        reading, native = max(speeds[pattern] for pattern in READ_PATTERNS), speeds["native"]
        shares.append(native / reading)
        figures = f"{reading:.1f} | {native:.1f} | {shares[-1]:.0%} | {speeds['xla']:.1f}"
        print(f"| {dtype} | {width} | {figures} |", flush=True)
    if min(shares) < GOAL:
        sys.exit(f"the least share, {min(shares):.0%}, is under the goal of {GOAL:.0%}")


if __name__ == "__main__":
    main()
