"""Gets an engine ready for a server, and runs the server."""

import contextlib
import logging
import signal
import socket

import uvicorn
from starlette.types import ASGIApp

from moe_jax.models import Decoder, memory
from moe_jax.serving.engine import DEFAULT_PAGE_SIZE, Engine

_TOKENS_PER_REQUEST = 2048
_KEEP_ALIVE_SECONDS = 75  # Past clients' and proxies' own, or they would reuse a closing socket.


def cache_pages(
    model: Decoder, tokens: int | None, max_batch: int, quantize_cache: str | None
) -> int:
    """By default, room for a full batch of 2,048 tokens each, in at most half the free memory."""
    if tokens is None:
        tokens = max_batch * min(
            model.config.max_length or _TOKENS_PER_REQUEST, _TOKENS_PER_REQUEST
        )
        if (free := memory.free_bytes(memory.devices_of(model))) is not None:
            needed = memory.cache_bytes(model, tokens, quantize_cache, mtp=model.mtp is not None)
            fitting = tokens * free // (2 * needed)
            tokens = min(tokens, max(fitting, memory.smallest_cache_tokens(model)))
    return -(-tokens // DEFAULT_PAGE_SIZE)


def warm_up(engine: Engine) -> None:
    """Also prepares what the first chat and the first grammar would wait for, if it has them."""
    engine.warm_up()
    with contextlib.suppress(ValueError):
        engine.encode_chat("Hello")
    with contextlib.suppress(ValueError):
        engine.cancel(engine.add([0], regex="a"))


def server_of(app: ASGIApp) -> uvicorn.Server:
    # uvicorn's log of requests would hold their query strings.
    config = uvicorn.Config(
        app,
        lifespan="on",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    return uvicorn.Server(config)


def serve(app: ASGIApp, listener: socket.socket) -> None:
    """Until SIGTERM or Ctrl-C, and then until the requests under way have finished."""
    server = server_of(app)
    # A second Ctrl-C would print a traceback for every request that it cuts off.
    logging.getLogger("uvicorn.error").addFilter(lambda _: not server.force_exit)
    # uvicorn raises the signal again as it returns, which would end the process as if killed.
    previous = signal.signal(signal.SIGTERM, server.handle_exit)
    try:
        server.run([listener])
    finally:
        signal.signal(signal.SIGTERM, previous)
