"""Check this device's kernels against the reference.

Each workload runs in a child process with a timeout. The exit status is 1 if any fails.
"""

import argparse

from moe_jax.cli import survey

add_arguments = survey.add_arguments


def run(args: argparse.Namespace) -> int:
    return survey.conclude(survey.run(args, tune=False))
