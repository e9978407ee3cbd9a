"""What `generate` and `chat` share: their flags, and turning users' prompts into token ids."""

import argparse
import gc
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from moe_jax.cli.model_options import load_model

SAMPLING = ("max_tokens", "temperature", "top_k", "top_p", "seed", "stop")
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def add_generation_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    group.add_argument(
        "--max-tokens", type=int, default=256, metavar="N", help="(default: %(default)s)"
    )
    group.add_argument(
        "--temperature", type=float, default=0.0, metavar="T", help="(default: 0, greedy)"
    )
    group.add_argument("--top-k", type=int, metavar="N", help="draw from the N likeliest tokens")
    group.add_argument(
        "--top-p",
        type=float,
        default=1.0,
        metavar="P",
        help="draw from the fewest likeliest tokens whose probabilities reach P",
    )
    group.add_argument("--seed", type=int, metavar="N", help="make sampling repeatable")
    group.add_argument(
        "--stop", action="append", default=[], metavar="TEXT", help="end before TEXT; may repeat"
    )
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    parser.add_argument(
        "--quantize-cache", choices=["int8"], help="halve the latent cache of an MLA model"
    )


def sampling_options(args: argparse.Namespace, overrides: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Keywords of `Engine.add`, checked now so that a mistake need not wait for the model."""
    from moe_jax.serving.options import Options

    options = {name: getattr(args, name) for name in SAMPLING}
    options |= {name: overrides[name] for name in SAMPLING if overrides.get(name) is not None}
    Options(**options)
    return options


class Speaker:
    """The engine that the flags ask for."""

    def __init__(self, args: argparse.Namespace, *, max_batch: int):
        # Importing and tracing make many lasting objects, which Python would scan over and over.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)

        from moe_jax.serving import Engine
        from moe_jax.serving.compilation_cache import keep_compiled_programs

        keep_compiled_programs()
        model = load_model(args)
        self.engine = Engine(model, max_batch=max_batch, quantize_cache=args.quantize_cache)
        self.max_length = model.config.max_length
        self._system = [{"role": "system", "content": args.system}] if args.system else []
        self._byte_tokens = model.config.vocab_size if args.random_weights else None
        self._is_raw = getattr(args, "raw", False)

    def prompt(self, text: str) -> list[int]:
        """As a user's message, or as text to continue if the model has no chat template."""
        from moe_jax.text.tokenizer import NoChatTemplate

        if not self._is_raw:
            try:
                return self.conversation([{"role": "user", "content": text}])
            except NoChatTemplate as missing:
                print(f"{missing}, so the prompt is continued as it is", file=sys.stderr)
                self._is_raw = True
        return self._as_bytes(text) if self._byte_tokens else self.engine.encode(text)

    def conversation(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        if messages[0]["role"] != "system":
            messages = [*self._system, *messages]
        if self._byte_tokens:
            return self._as_bytes("\n".join(message["content"] for message in messages))
        return self.engine.encode_chat(messages)

    def _as_bytes(self, text: str) -> list[int]:
        assert self._byte_tokens
        return [byte % self._byte_tokens for byte in text.encode()]


def show(token: int, text: str | None) -> str:
    """Prints a token's text, or its id if it has none, and returns what it printed."""
    shown = f"{token} " if text is None else text
    print(shown, end="", flush=True)
    return shown
