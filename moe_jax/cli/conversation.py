"""What `generate` and `chat` share: their flags, and turning users' prompts into requests."""

import argparse
import gc
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from moe_jax.cli.model_options import add_model_arguments, load_encoder, plan_model
from moe_jax.serving.options import COMMAND_OPTIONS, DEFAULT_MAX_TOKENS, checked_options

if TYPE_CHECKING:
    from moe_jax.serving.engine import Engine

OBJECTS_BETWEEN_COLLECTIONS = 100_000  # Importing, tracing and parsing a body make very many.
RECORD_OPTIONS = ("n", "logprobs", "prompt_logprobs")  # Plain text cannot show their results.


def add_generation_arguments(parser: argparse.ArgumentParser, without: Sequence[str] = ()) -> None:
    group = parser.add_argument_group(
        "sampling",
        "The defaults are those of the checkpoint's generation_config.json. If it does not say, "
        f"an answer has at most {DEFAULT_MAX_TOKENS} tokens.",
    )
    for name, option in COMMAND_OPTIONS.items():
        if name in without:
            continue
        note = "" if option.none_as is None else f"; {option.none_as} turns it off"
        group.add_argument(
            f"--{name.replace('_', '-')}",
            type=option.rule.parse,
            action="append" if option.rule.is_list else "store",
            metavar=option.metavar,
            help=option.help + ("; may repeat" if option.rule.is_list else note),
        )
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    add_engine_arguments(parser)


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    """Those that `start_engine` reads."""
    parser.add_argument(
        "--speculate",
        choices=["ngram", "mtp", "none"],
        default="ngram",
        help="ngram verifies guesses from the earlier text, so that an answer which copies it "
        "comes sooner; mtp loads the model's multi-token-prediction layer and verifies its "
        "guesses (default: %(default)s)",
    )
    parser.add_argument(
        "--quantize-cache", choices=["int8"], help="halve the latent cache of an MLA model"
    )
    add_model_arguments(parser)


def chosen_options(args: argparse.Namespace, overrides: Mapping[str, Any] = {}) -> dict[str, Any]:
    """The keywords of `Engine.add` that the user gave, checked before the model is waited for."""
    options = {
        name: None if source[name] == option.none_as else source[name]
        for source in (vars(args), overrides)
        for name, option in COMMAND_OPTIONS.items()
        if source.get(name) is not None
    }
    checked_options(options)
    return options


def engine_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `Engine` that `add_engine_arguments` offers."""
    speculate = None if args.speculate == "none" else args.speculate
    return {"quantize_cache": args.quantize_cache, "speculate": speculate}


def report_lacking_settings(files: Mapping[str, bytes]) -> None:
    from moe_jax.checkpoints.generation import lacking_settings

    if lacking := lacking_settings(files):
        print(f"not followed in generation_config.json: {', '.join(lacking)}", file=sys.stderr)


class Prompter:
    """Makes prompts as --system and --raw ask."""

    def __init__(self, args: argparse.Namespace):
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)

        from moe_jax.serving.defaults import CheckpointDefaults

        self.encoder = load_encoder(args)
        self.defaults = CheckpointDefaults(self.encoder)
        self._system = [{"role": "system", "content": args.system}] if args.system else []
        self._is_raw = getattr(args, "raw", False)
        report_lacking_settings(self.encoder.config.files)

    def prompt(self, text: str) -> list[int]:
        """As a user's message, or as text to continue if the model has no chat template."""
        from moe_jax.text import NoChatTemplate

        if not self._is_raw:
            try:
                return self.conversation([{"role": "user", "content": text}])
            except NoChatTemplate as missing:
                if self._system:
                    raise ValueError(f"--system needs a chat template, but {missing}") from None
                print(f"{missing}, so the prompt is continued as it is", file=sys.stderr)
                self._is_raw = True
        return self.encoder.prompt(text)

    def conversation(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        if messages[0]["role"] != "system":
            messages = [*self._system, *messages]
        return self.encoder.chat(messages)


def start_engine(args: argparse.Namespace, *, max_batch: int, prompt_length: int = 0) -> "Engine":
    from moe_jax.serving.compilation_cache import keep_compiled_programs
    from moe_jax.serving.starting import start

    keep_compiled_programs()
    # The commands report a failed request themselves.
    warnings.filterwarnings("ignore", r"prompt \d+ failed", RuntimeWarning)
    return start(plan_model(args), prompt_length, max_batch=max_batch, **engine_settings(args))


def show(token: int, text: str | None) -> str:
    """Prints a token's text, or its id if it has none, and returns what it printed."""
    shown = f"{token} " if text is None else text
    print(shown, end="", flush=True)
    return shown
