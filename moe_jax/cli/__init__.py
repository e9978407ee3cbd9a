"""The `moe-jax` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import moe_jax
from moe_jax.cli import bench, chat, check, generate, hints, info, perplexity, quantize, serve, tune
from moe_jax.native import limits

# Each module has `add_arguments(parser)` and `run(args) -> int`; its docstring is its help.
COMMANDS = [generate, chat, serve, info, quantize, perplexity, check, tune, bench]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a subcommand and returns the exit status. Bad input gives one line of error."""
    parser = _Parser(prog="moe-jax", description="DeepSeek-style MoE models in JAX.")
    parser.add_argument("--version", action="version", version=f"moe-jax {moe_jax.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in COMMANDS:
        summary = (module.__doc__ or "").partition("\n")[0]
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    # XLA starts this many threads, and would otherwise ignore a container's quota.
    os.environ.setdefault("NPROC", str(limits.cpu_count()))
    hints.name_the_missing_plugin()
    try:
        return args.run(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has left. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except MemoryError as error:
        print("moe-jax: error: out of memory.", *str(error).split(), file=sys.stderr)
        return 1
    except (ValueError, OSError) as error:
        print("moe-jax: error:", *str(error).split(), file=sys.stderr)
        return 1
