"""Times one `load` in a fresh process. Run it twice, so that the files are in the page cache."""

import argparse
import resource
import time

import jax

import moe_jax as mj


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a hub id")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    arguments = parser.parse_args()
    jax.devices()
    start = time.perf_counter()
    mj.load(arguments.model, quantize=arguments.quantize, progress=False)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts kibibytes.
    print(f"{seconds:.2f} s, peak resident memory {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
