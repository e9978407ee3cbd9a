"""Serve OpenAI's API over HTTP.

It has /v1/chat/completions, /v1/completions, /v1/models, /health and /metrics. SIGTERM or Ctrl-C
stops it once the requests under way have finished.
"""

import argparse
import gc
import importlib.util
import logging
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from moe_jax.cli.arguments import positive
from moe_jax.cli.conversation import (
    OBJECTS_BETWEEN_COLLECTIONS,
    add_engine_arguments,
    engine_settings,
    report_lacking_settings,
)
from moe_jax.cli.model_options import load_encoder, plan_model
from moe_jax.server.listening import Address, url_of
from moe_jax.server.settings import Settings

if TYPE_CHECKING:
    from starlette.applications import Starlette

_KEY_VARIABLE = "MOE_JAX_API_KEY"
_EXTRA = ("starlette", "pydantic", "uvicorn", "prometheus_client")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("access")
    group.add_argument("--host", default="127.0.0.1", help="where to listen (default: %(default)s)")
    group.add_argument(
        "--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)"
    )
    keys = group.add_mutually_exclusive_group()
    help = f"require this key; other users can see a flag, so prefer {_KEY_VARIABLE} or a file"
    keys.add_argument("--api-key", metavar="KEY", help=help)
    keys.add_argument("--api-key-file", metavar="FILE", help="require the key in this file")
    keys.add_argument(
        "--no-api-key", action="store_true", help="require none, even beyond loopback"
    )
    group.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="accept this Host header besides loopback's, as from a proxy; may repeat",
    )
    help = "the model's name in requests (default: that of --model)"
    group.add_argument("--served-model-name", metavar="NAME", help=help)

    group = parser.add_argument_group("sizes")
    for name, help in [
        ("max_batch", "completions that run together"),
        ("max_queue", "completions that may wait; further requests get 429"),
        ("max_body_bytes", "a larger request gets 413"),
    ]:
        group.add_argument(
            f"--{name.replace('_', '-')}",
            type=positive,
            default=getattr(Settings, name),
            metavar="N",
            help=f"{help} (default: %(default)s)",
        )
    group.add_argument(
        "--cache-tokens",
        type=positive,
        metavar="N",
        help="tokens in the cache, and so the longest request (default: 2048 times --max-batch, "
        "within half the free memory)",
    )
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if not all(map(importlib.util.find_spec, _EXTRA)):
        raise ValueError('serving needs the "serve" extra: in the checkout, pip install ".[serve]"')
    address, api_key = Address.of(args.host, args.port), _api_key(args)
    if not (address.is_loopback or api_key or args.no_api_key):
        raise ValueError(
            f"other machines can reach {args.host}, so set a key with {_KEY_VARIABLE}, "
            "--api-key-file or --api-key, or pass --no-api-key"
        )
    hosts = frozenset(name.lower() for name in (args.host, *args.allow_host))
    settings = Settings(
        max_batch=args.max_batch,
        max_queue=args.max_queue,
        max_body_bytes=args.max_body_bytes,
        api_key=api_key,
        hosts=hosts if address.is_loopback or args.allow_host else None,
    )
    with address.listen() as listener:
        from moe_jax.server.running import serve

        app = _load(args, settings)
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        logging.getLogger("moe_jax.server").setLevel(logging.INFO)
        print(f"ready at {url_of(listener.getsockname())}/v1", file=sys.stderr, flush=True)
        serve(app, listener)
    return 0


def _api_key(args: argparse.Namespace) -> str | None:
    if args.api_key_file is not None:
        source, key = args.api_key_file, Path(args.api_key_file).read_text("utf-8-sig", "replace")
    elif args.api_key is not None:
        source, key = "--api-key", args.api_key
    elif _KEY_VARIABLE in os.environ and not args.no_api_key:
        source, key = _KEY_VARIABLE, os.environ[_KEY_VARIABLE]
    else:
        return None
    if not re.fullmatch("[!-~]+", key := key.strip()):
        raise ValueError(f"{source} must hold one key, of ASCII characters without spaces")
    return key


def _load(args: argparse.Namespace, settings: Settings) -> "Starlette":
    from moe_jax.server.app import make_app
    from moe_jax.server.running import cache_pages, warm_up
    from moe_jax.server.served import ServedModel
    from moe_jax.serving.compilation_cache import keep_compiled_programs
    from moe_jax.serving.engine import DEFAULT_PAGE_SIZE, Engine

    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    encoder = load_encoder(args)
    report_lacking_settings(encoder.config.files)
    keep_compiled_programs()
    print(f"loading {args.model} and compiling", file=sys.stderr, flush=True)
    model = plan_model(args).fill()
    pages = cache_pages(model, args.cache_tokens, args.max_batch, args.quantize_cache)
    served = ServedModel(args.served_model_name or args.model, encoder, pages * DEFAULT_PAGE_SIZE)
    engine = Engine(model, max_batch=args.max_batch, num_pages=pages, **engine_settings(args))
    warm_up(engine)
    print(f"a request and its answer may have {served.context:,} tokens", file=sys.stderr)
    gc.collect()
    gc.freeze()  # Or every full collection would pause all requests to scan these objects.
    return make_app(engine, served, settings)
