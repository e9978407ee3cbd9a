"""Times one `load` in a fresh process. Run it twice, so that the files are in the page cache."""

import argparse
import resource

import jax

import moe_jax as mj
from moe_jax.measure.timing import seconds_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a hub id")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    args = parser.parse_args()
    jax.devices()
    seconds = seconds_of(lambda: mj.load(args.model, quantize=args.quantize, progress=False))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts kibibytes.
    print(f"{seconds:.2f} s, peak resident memory {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
