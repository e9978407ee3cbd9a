"""Save a quantized copy of a model.

It converts one weight at a time, so the model need not fit in memory. The folder then serves as
--model for the other commands, on any device.
"""

import argparse
import sys
import time

from moe_jax.cli.model_options import add_conversion_arguments, load_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id or a folder")
    parser.add_argument("folder", metavar="FOLDER", help="where to save it")
    parser.add_argument("--revision", help="a hub model's branch, tag or commit (default: main)")
    parser.add_argument(
        "--quantize",
        choices=["int8", "int4"],
        default="int8",
        help="int4 is for the routed experts, with the rest in int8 (default: %(default)s)",
    )
    add_conversion_arguments(parser)
    parser.add_argument(
        "--random-weights",
        action="store_true",
        help="read only the config; MODEL may then be a shipped config's name or a config.json",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the checkpoint that FOLDER holds"
    )


def run(args: argparse.Namespace) -> int:
    # Imported here so that the other commands, and --help, do not wait for Flax.
    from moe_jax.checkpoints.saving.writer import convert
    from moe_jax.models.memory import in_units

    started = time.perf_counter()
    size = convert(args.model, args.folder, overwrite=args.overwrite, **load_options(args))
    seconds = time.perf_counter() - started
    print(f"saved {in_units(size)} to {args.folder} in {seconds:.1f} s", file=sys.stderr)
    return 0
