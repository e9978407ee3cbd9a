"""Show a model's memory needs, and the implementation that each op will use.

No weights are read or downloaded.
"""

import argparse
import collections
from typing import Any

from moe_jax.cli.model_options import add_model_arguments, load_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="MODEL", help="as --model, or a shipped config")
    parser.add_argument(
        "--tokens", type=int, metavar="N", help="that the cache holds in all (default: 2048)"
    )
    parser.add_argument("--quantize-cache", choices=["int8"], help="of an MLA model")
    parser.add_argument(
        "--mtp", action="store_true", help="count the multi-token-prediction layer and its cache"
    )
    add_model_arguments(parser, adapters=False)


def run(args: argparse.Namespace) -> int:
    from moe_jax.checkpoints.loading import abstract_model
    from moe_jax.measure.inspection import step_choices, weights_by_format
    from moe_jax.models import memory

    if args.tokens is not None and args.tokens < 1:
        raise ValueError(f"--tokens must be at least 1, got {args.tokens}")
    name, options = args.name or args.model, load_options(args)
    del options["random_weights"]  # A bare config will do here in any case.
    model = abstract_model(name, mtp=args.mtp, **options)
    config, devices = model.config, memory.devices_of(model)
    tokens = args.tokens or memory.smallest_cache_tokens(model)
    weights = memory.weight_bytes(model)
    cache = memory.cache_bytes(model, tokens, args.quantize_cache, mtp=args.mtp)

    experts = "".join(f"{moe.top_k} of {moe.num_experts} experts, " for moe in config.moes[:1])
    print(f"{name}: {config.model_type}, {len(config.layers)} layers, ", end="")
    context = f", a context of {config.max_length:,} tokens" if config.max_length else ""
    print(f"{experts}{model.dtype} activations{context}")
    print(f"\nmemory on the {devices[0].device_kind}")
    rows = [
        (f"weights, {kind}", size, f"{count:,} values")
        for kind, (count, size) in weights_by_format(model).items()
    ]
    rows.append((f"cache, {tokens:,} tokens", cache, f"{cache // tokens:,} bytes a token"))
    if working := memory.working_bytes(model):
        rows.append(("to compile and run", working, "an estimate"))
    rows.append(("total", total := weights + cache + working, ""))
    if (free := memory.free_bytes(devices)) is not None:
        rows.append(("free", free, "it fits" if total <= free else "it does NOT fit"))
    _print_table([(what, f"{memory.in_units(size):>9}", note) for what, size, note in rows])

    print("\nimplementations")
    phases = collections.defaultdict(list)
    for phase in ("decode", "prefill"):
        choices = step_choices(model, phase, args.quantize_cache)
        for key in dict.fromkeys((c.op, c.implementation, c.reason) for c in choices):
            phases[key].append(phase)
    _print_table([(op, how, ", ".join(when), why) for (op, how, why), when in phases.items()])
    return 0


def _print_table(rows: list[Any]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
