"""`nsa_compress` at the paper's sizes, against how fast this machine reads. Prints Markdown."""

import argparse
import dataclasses
import itertools
import sys

import jax
import jax.numpy as jnp

from moe_jax.cli.arguments import add_rounds
from moe_jax.measure.bench.contest import Contest
from moe_jax.measure.bench.limits import make_probes
from moe_jax.measure.nsa_cases import NSA
from moe_jax.measure.timing import Timer
from moe_jax.measure.workloads import ACCELERATOR

CASE = ACCELERATOR["nsa_compress/keys-65536"]
DTYPES = ("bfloat16", "float16", "float32")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_rounds(parser, 101)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    timer = Timer()
    read = make_probes(timer)["read"]

    print(f"{sum(CASE.lengths)} tokens, {CASE.heads} heads, jax {jax.__version__}\n")
    print("| dtype | width | reading, GB/s | native, GB/s | share | XLA, GB/s |")
    print("|---|---|---|---|---|---|")
    for dtype, width in itertools.product(args.dtypes, (NSA["head_size"], NSA["value_size"])):
        case = dataclasses.replace(CASE, dtype=dtype, width=width)
        native, xla = Contest(case, "native"), Contest(case, "xla")
        if (error := max(native.error(), xla.error())) > float(jnp.finfo(dtype).eps) + 1e-6:
            sys.exit(f"a result in {dtype} is {error:.1e} from the reference")
        seconds = timer.in_turns({"read": read.run, native: native.run, xla: xla.run}, args.rounds)
        reading = read.rate(seconds["read"]).median / 1e9
        ours, theirs = (c.unpacked[0].nbytes / seconds[c].median / 1e9 for c in (native, xla))
        figures = f"{reading:.1f} | {ours:.1f} | {ours / reading:.0%} | {theirs:.1f}"
        print(f"| {dtype} | {width} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
