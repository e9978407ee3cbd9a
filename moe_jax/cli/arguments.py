"""Arguments that the measuring commands and the benchmarks share."""

import argparse


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def add_patterns(parser: argparse.ArgumentParser) -> None:
    help = "only workloads whose name contains one of these, such as route or 'moe*int8'"
    parser.add_argument("patterns", nargs="*", metavar="WORKLOAD", help=help)


def add_rounds(parser: argparse.ArgumentParser, default: int) -> None:
    help = "timed turns for each (default: %(default)s)"
    parser.add_argument("--rounds", type=positive, default=default, help=help)
