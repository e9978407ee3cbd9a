"""What `generate` and `chat` share: their flags, and turning users' prompts into requests."""

import argparse
import gc
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from moe_jax.cli.model_options import load_model
from moe_jax.cli.text_encoder import TextEncoder

if TYPE_CHECKING:
    from moe_jax.serving import Engine

SAMPLING = ("max_tokens", "temperature", "top_k", "top_p", "seed", "stop")
_MAX_TOKENS = 4096  # Few answers are longer, and a model that loops is stopped within minutes.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def add_generation_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "sampling", "The defaults are those of the checkpoint's generation_config.json."
    )
    group.add_argument(
        "--max-tokens",
        type=int,
        metavar="N",
        help=f"the longest answer (if the checkpoint does not say: {_MAX_TOKENS})",
    )
    group.add_argument("--temperature", type=float, metavar="T", help="0 is greedy")
    group.add_argument(
        "--top-k", type=int, metavar="N", help="draw from the N likeliest tokens; 0 is all"
    )
    group.add_argument(
        "--top-p",
        type=float,
        metavar="P",
        help="draw from the fewest likeliest tokens whose probabilities reach P",
    )
    group.add_argument("--seed", type=int, metavar="N", help="make sampling repeatable")
    group.add_argument(
        "--stop", action="append", metavar="TEXT", help="end before TEXT; may repeat"
    )
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    parser.add_argument(
        "--quantize-cache", choices=["int8"], help="halve the latent cache of an MLA model"
    )


def chosen_options(args: argparse.Namespace, overrides: Mapping[str, Any] = {}) -> dict[str, Any]:
    """The keywords of `Engine.add` that the user gave, checked before the model is waited for."""
    from moe_jax.serving.options import Options

    sources = (vars(args), overrides)
    options = {n: each[n] for each in sources for n in SAMPLING if each.get(n) is not None}
    if options.get("top_k") == 0:
        options["top_k"] = None
    Options(**dict[str, Any](max_tokens=1) | options)
    return options


class Requests:
    """Makes prompts and options from a model's small files, so that mistakes need no weights."""

    def __init__(self, args: argparse.Namespace):
        # Importing and tracing make many lasting objects, which Python would scan over and over.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)

        from moe_jax.checkpoints.generation import lacking_settings, sampling_defaults

        self._encoder = TextEncoder(args)
        files = self._encoder.config.files
        self._context = self._encoder.config.max_length or sys.maxsize
        self._defaults = {"max_tokens": _MAX_TOKENS} | sampling_defaults(files)
        self._system = [{"role": "system", "content": args.system}] if args.system else []
        self._is_raw = getattr(args, "raw", False)
        if lacking := lacking_settings(files):
            print(f"not followed in generation_config.json: {', '.join(lacking)}", file=sys.stderr)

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
        return self._encoder.prompt(text)

    def conversation(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        if messages[0]["role"] != "system":
            messages = [*self._system, *messages]
        return self._encoder.chat(messages)

    def options(self, chosen: Mapping[str, Any], prompt: Sequence[int]) -> dict[str, Any]:
        """The user's choices over the checkpoint's. A default length is cut to fit the context."""
        longest = min(self._defaults["max_tokens"], self.room_after(prompt))
        options = self._defaults | {"max_tokens": longest} | dict(chosen)
        if not 0 < options["max_tokens"] <= self.room_after(prompt):
            raise ValueError(
                f"the prompt ({len(prompt):,} tokens) with max_tokens={options['max_tokens'] or 1} "
                f"exceeds the model's context of {self._context:,} tokens"
            )
        if "stop" in options:
            self._encoder.require_tokenizer()
        return options

    def room_after(self, prompt: Sequence[int]) -> int:
        return max(self._context - len(prompt), 0)


def start_engine(args: argparse.Namespace, *, max_batch: int) -> "Engine":
    from moe_jax.serving import Engine
    from moe_jax.serving.compilation_cache import keep_compiled_programs

    keep_compiled_programs()
    # The commands report a failed request themselves.
    warnings.filterwarnings("ignore", r"prompt \d+ failed", RuntimeWarning)
    return Engine(load_model(args), max_batch=max_batch, quantize_cache=args.quantize_cache)


def show(token: int, text: str | None) -> str:
    """Prints a token's text, or its id if it has none, and returns what it printed."""
    shown = f"{token} " if text is None else text
    print(shown, end="", flush=True)
    return shown
