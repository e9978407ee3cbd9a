"""Save a quantized copy of a model.

It converts one weight at a time, so the model need not fit in memory. The folder then serves as
--model for the other commands, on any device.
"""

import argparse
import sys
import time
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id or a folder")
    parser.add_argument("folder", metavar="FOLDER", help="where to save it")
    parser.add_argument(
        "--quantize",
        choices=["int8", "int4"],
        default="int8",
        help="int4 is for the routed experts, with the rest in int8 (default: %(default)s)",
    )
    parser.add_argument("--group-size", type=int, metavar="N", help="weights that share a scale")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="of activations and unquantized weights (default: the checkpoint's)",
    )
    parser.add_argument("--layers", type=int, metavar="N", help="keep only the first N layers")
    parser.add_argument(
        "--random-weights",
        action="store_true",
        help="read only the config; MODEL may then be a shipped config's name or a config.json",
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace FOLDER's checkpoint even if it is MODEL itself, or not a quantized copy",
    )


def run(args: argparse.Namespace) -> int:
    # Imported here so that the other commands, and --help, do not wait for Flax.
    from moe_jax.checkpoints.saving.writer import convert

    folder = Path(args.folder).expanduser()
    if not args.overwrite and _holds_an_original(folder, Path(args.model).expanduser()):
        raise ValueError(
            f"{folder} holds weights that quantizing would replace for good; "
            "give another folder, or --overwrite"
        )
    started = time.perf_counter()
    size = convert(
        args.model,
        args.folder,
        quantize=args.quantize,
        group_size=args.group_size,
        dtype=args.dtype,
        num_layers=args.layers,
        random_weights=args.random_weights,
    )
    seconds = time.perf_counter() - started
    print(f"saved {size / 1e6:,.1f} MB to {folder} in {seconds:.1f} s", file=sys.stderr)
    return 0


def _holds_an_original(folder: Path, source: Path) -> bool:
    from moe_jax.checkpoints.saving.config import QUANT_METHOD
    from moe_jax.checkpoints.saving.folder import CONFIG, holds_checkpoint
    from moe_jax.models.config import Fields, read_json

    if not holds_checkpoint(folder):
        return False
    config = Fields(read_json(folder / CONFIG), str(folder / CONFIG))
    is_copy = config.section("quantization_config").values.get("quant_method") == QUANT_METHOD
    return not is_copy or folder.resolve() == source.resolve()
