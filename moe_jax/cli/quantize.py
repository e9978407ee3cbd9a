"""Save a quantized copy of a model.

It converts one weight at a time, or with --calibration one layer, so the model need not fit in
memory. The folder then serves as --model for the other commands, on any device.
"""

import argparse
import sys
import time

from moe_jax.cli.model_options import add_conversion_arguments, load_options
from moe_jax.cli.text_files import name_of, read_prefixes

_CALIBRATION_CHARACTERS = 1 << 21  # Far more than the tokens that are used.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id or a folder")
    parser.add_argument("folder", metavar="FOLDER", help="where to save it")
    parser.add_argument("--revision", help="a hub model's branch, tag or commit (default: main)")
    parser.add_argument(
        "--quantize",
        choices=["int8", "int4"],
        help="int4 is for the routed experts, with the rest in int8 "
        "(default: int8, or int4 with --calibration)",
    )
    parser.add_argument(
        "--calibration",
        action="append",
        metavar="FILE",
        help="round the experts to int4 so that they err least on this UTF-8 text (GPTQ); "
        "may be repeated, and - is standard input",
    )
    parser.add_argument(
        "--adapters",
        metavar="PATH",
        help="merge the adapters of a moe-jax file or a PEFT folder into the weights, before "
        "they are rounded",
    )
    add_conversion_arguments(parser)
    parser.add_argument(
        "--mtp",
        action="store_true",
        help="keep the multi-token-prediction layer, which --speculate mtp needs",
    )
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
    options = load_options(args) | {"mtp": args.mtp}
    options["quantize"] = args.quantize or ("int4" if args.calibration else "int8")
    if args.calibration:
        options["calibration"] = [_start_of(file) for file in args.calibration]
    size = convert(
        args.model, args.folder, adapters=args.adapters, overwrite=args.overwrite, **options
    )
    seconds = time.perf_counter() - started
    print(f"saved {in_units(size)} to {args.folder} in {seconds:.1f} s", file=sys.stderr)
    return 0


def _start_of(file: str) -> str:
    for text in read_prefixes(file):
        if len(text) >= _CALIBRATION_CHARACTERS:
            break
    if not text.strip():
        raise ValueError(f"{name_of(file)} has no text")
    return text
