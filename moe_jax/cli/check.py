"""Check this device's kernels against the reference.

Each workload runs in a child process with a timeout. The exit status is 1 if any fails.
"""

import argparse

from moe_jax.cli.survey import command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    command.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    _, results = command.survey(args, tune=False)
    return command.conclude(results)
