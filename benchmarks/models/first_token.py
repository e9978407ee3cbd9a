"""Times `moe-jax generate` from the start of its process to the first byte of its answer.

A first run, which is not counted, fills the page cache and the caches of bytecode and programs.
"""

import argparse
import os
import statistics
import subprocess
import sys

from moe_jax.measure.timing import seconds_of


def run(model: str, prompt: str, max_tokens: int) -> float:
    command = [sys.executable, "-m", "moe_jax.cli", "generate", prompt, "--model", model]
    command += ["--max-tokens", str(max_tokens)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        seconds = seconds_of(lambda: process.stdout.read(1))
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("moe-jax generate failed")
    # Linux counts kibibytes of memory, and blocks of 512 bytes.
    print(
        f"first token after {seconds:.2f} s; in all {usage.ru_utime:.1f} s user, "
        f"{usage.ru_stime:.1f} s system, {usage.ru_inblock * 512 / 1e6:.0f} MB from disk, "
        f"peak resident memory {usage.ru_maxrss * 1024 / 1e9:.2f} GB",
        flush=True,
    )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id, or a folder that `moe-jax quantize` wrote")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--max-tokens", type=int, default=1)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    times = [run(args.model, args.prompt, args.max_tokens) for _ in range(args.runs + 1)][1:]
    print(f"median {statistics.median(times):.2f} s, from {min(times):.2f} to {max(times):.2f}")
    # Without `_exit`, the time would include Python's shutdown.
    importing = [sys.executable, "-c", "import os, jax, flax.nnx; os._exit(0)"]
    times = [seconds_of(lambda: subprocess.run(importing, check=True)) for _ in range(args.runs)]
    print(f"importing JAX and Flax alone: {statistics.median(times):.2f} s")


if __name__ == "__main__":
    main()
