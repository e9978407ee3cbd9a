"""The flags that say which model a command works on."""

import argparse
from typing import TYPE_CHECKING, Any

from moe_jax.cli import hints

if TYPE_CHECKING:
    from moe_jax.checkpoints.loading import LoadPlan
    from moe_jax.text.encoder import TextEncoder

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def add_model_arguments(parser: argparse.ArgumentParser, *, adapters: bool = True) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        help="a hub id or a folder; with --random-weights also a shipped config's name or a "
        "config.json (default: %(default)s)",
    )
    group.add_argument("--revision", metavar="NAME", help="a hub model's branch, tag or commit")
    if adapters:
        help = "run with the adapters of a moe-jax file or a PEFT folder"
        group.add_argument("--adapters", metavar="PATH", help=help)
    group.add_argument(
        "--quantize",
        choices=["int8", "int4", "none"],
        default="int8",
        help="int4 is for the routed experts, with the rest in int8; none keeps the weights as "
        "they are stored (default: %(default)s, which also keeps stored int4)",
    )
    add_conversion_arguments(group)
    group.add_argument(
        "--random-weights",
        action="store_true",
        help="read only the config; a prompt's bytes are its tokens, and ids are printed",
    )


def add_conversion_arguments(group: argparse._ActionsContainer) -> None:
    group.add_argument("--group-size", type=int, metavar="N", help="weights that share a scale")
    group.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="of activations and unquantized weights (default: the checkpoint's)",
    )
    group.add_argument("--layers", type=int, metavar="N", help="keep only the first N layers")


def load_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `load`."""
    return {
        "revision": args.revision,
        "quantize": None if args.quantize == "none" else args.quantize,
        "group_size": args.group_size,
        "dtype": args.dtype,
        "num_layers": args.layers,
        "random_weights": args.random_weights,
    }


def load_encoder(args: argparse.Namespace) -> "TextEncoder":
    """It reads only the model's small files, so that a mistake is found before any weights are."""
    from moe_jax.checkpoints.loading import model_config
    from moe_jax.text.encoder import TextEncoder

    config = model_config(args.model, revision=args.revision, random_weights=args.random_weights)
    return TextEncoder(config, args.model, as_bytes=args.random_weights)


def plan_model(args: argparse.Namespace) -> "LoadPlan":
    """The model and its adapters, checked but not yet read."""
    # Imported here so that the other commands, and --help, do not wait for Flax.
    from moe_jax.checkpoints.adapters.planning import AdaptedPlan
    from moe_jax.checkpoints.loading import LoadPlan

    hints.suggest_tuning()
    options: dict[str, Any] = load_options(args) | {"check_memory": True}
    options["mtp"] = getattr(args, "speculate", None) == "mtp"
    if args.adapters is None:
        return LoadPlan(args.model, **options)
    return AdaptedPlan(args.model, args.adapters, **options)
