"""Measure a model's perplexity on a text, and its KL divergence from the float model.

The text is cut into windows, each read from its start. Both models are in memory at once, and
both get any --adapters.
"""

import argparse
import dataclasses
import itertools
import json
import sys
from typing import TYPE_CHECKING

from moe_jax.cli.model_options import add_model_arguments, load_encoder, plan_model
from moe_jax.cli.text_files import name_of, read_prefixes, read_text

if TYPE_CHECKING:
    from moe_jax.models import Decoder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="UTF-8 text; - is standard input")
    parser.add_argument("--tokens", type=int, metavar="N", help="use only the first N tokens")
    parser.add_argument(
        "--window", type=int, default=512, metavar="N", help="in tokens (default: %(default)s)"
    )
    against = parser.add_mutually_exclusive_group()
    against.add_argument(
        "--reference",
        metavar="MODEL",
        help="the checkpoint to compare with, in float32 (default: --model, if it is float)",
    )
    against.add_argument("--no-kl", action="store_true", help="load no float model")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from tqdm.auto import tqdm

    from moe_jax.measure.perplexity import first_tokens
    from moe_jax.models.evaluation import evaluate, windows_of

    for flag, value in (("--tokens", args.tokens), ("--window", args.window)):
        if value is not None and value < 2:
            raise ValueError(f"{flag} must be at least 2, got {value}")
    texts = filter(str.strip, read_prefixes(args.file) if args.tokens else [read_text(args.file)])
    if (text := next(texts, None)) is None:
        raise ValueError(f"{name_of(args.file)} has no text")

    encoder = load_encoder(args)
    config = encoder.config
    tokens = first_tokens(itertools.chain([text], texts), encoder.start, args.tokens)
    if args.window > (config.max_length or args.window):
        raise ValueError(f"--window {args.window} exceeds the context of {config.max_length}")
    if len(tokens) < 2:
        raise ValueError(f"{name_of(args.file)} has {len(tokens)} token, and at least 2 are needed")
    if max(tokens) >= config.vocab_size:
        raise ValueError(f"the tokenizer gave id {max(tokens)}, outside the model's vocabulary")

    model = plan_model(args).fill()
    reference = None if args.no_kl else _reference(args, model)
    windows = tqdm(windows_of(tokens, args.window), "reading", unit="window", disable=None)
    scores = evaluate(model, windows, reference)

    if args.json:
        print(json.dumps(dataclasses.asdict(scores)))
        return 0
    print(f"tokens               {scores.tokens}")
    print(f"perplexity           {scores.perplexity:.3f}")
    if reference:
        print(f"float32 perplexity   {scores.reference_perplexity:.3f}")
        print(f"mean KL from it      {scores.mean_kl:.4f}")
        print(f"same likeliest token {scores.same_top_token:.1%}")
    return 0


def _reference(args: argparse.Namespace, model: "Decoder") -> "Decoder | None":
    from moe_jax.checkpoints.adapters.files import load_adapters
    from moe_jax.measure.perplexity import load_reference, was_stored_quantized

    if not (args.reference or args.random_weights) and was_stored_quantized(model):
        print("the checkpoint is quantized; for KL, name its --reference", file=sys.stderr)
        return None
    name, revision = (args.reference, None) if args.reference else (args.model, args.revision)
    options = {"num_layers": args.layers, "random_weights": args.random_weights}
    try:
        reference = load_reference(name, model, revision=revision, **options)
        if args.adapters is not None:
            load_adapters(reference, args.adapters)
        return reference
    except ValueError as error:
        raise ValueError(f"the float model (--no-kl goes without it): {error}") from None
