"""The routes, and what every request passes through."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from moe_jax.server import guard
from moe_jax.server.chat import ChatAnswer
from moe_jax.server.completions import CompletionAnswer
from moe_jax.server.endpoint import Endpoint
from moe_jax.server.errors import LOG, ApiError, drop_frames, json_response, logged
from moe_jax.server.metrics import Metrics
from moe_jax.server.served import ServedModel
from moe_jax.server.settings import Settings
from moe_jax.server.stepper import Stepper
from moe_jax.server.workers import Workers
from moe_jax.serving.engine import Engine

_WORKERS = 4  # More would only compete with the event loop and the stepper for Python's lock.
_COMPILERS = 2  # Each takes a core from the model.
_CLIENT_LEFT = 499  # nginx's status for it.


def make_app(engine: Engine, model: ServedModel, settings: Settings) -> Starlette:
    """While it runs, nothing else may call the engine's `add` or `step`."""
    stepper, metrics = Stepper(engine, settings), Metrics(engine)
    workers, compilers = Workers(_WORKERS, "worker"), Workers(_COMPILERS, "compiler")
    parts = (model, stepper, workers, compilers, metrics, settings)

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        stepper.start()
        try:
            yield
        finally:
            await asyncio.gather(workers.stop(), compilers.stop())
            await asyncio.to_thread(stepper.stop)

    async def health(_: Request) -> Response:
        if not stepper.is_alive:
            raise ApiError(503, "the engine has stopped")
        return json_response({"status": "ok"})

    async def scrape(_: Request) -> Response:
        return metrics.response()

    async def models(_: Request) -> Response:
        return json_response({"object": "list", "data": [model.card]})

    async def one_model(request: Request) -> Response:
        model.require_name(request.path_params["name"])
        return json_response(model.card)

    routes = [
        Route("/v1/chat/completions", Endpoint(ChatAnswer, *parts), methods=["POST"]),
        Route("/v1/completions", Endpoint(CompletionAnswer, *parts), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", one_model),
        Route("/health", health),
        Route("/metrics", scrape),
    ]

    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        paths = ", ".join(route.path_format for route in routes)
        message = (
            f"there is no {request.method} {request.scope['path']:.100}; the paths are {paths}"
        )
        if error.headers:
            message = f"this path takes only {error.headers['Allow']}, not {request.method}"
        return ApiError(error.status_code, message).response(error.headers)

    app = Starlette(
        routes=routes,
        middleware=[Middleware(_Gate, routes, metrics, settings)],
        exception_handlers={HTTPException: no_route},
        lifespan=lifespan,
    )
    app.router.redirect_slashes = False
    return app


class _Gate:
    """Checks who is asking, gives every error OpenAI's shape, and counts and logs the outcome."""

    def __init__(self, app: ASGIApp, routes: list[Route], metrics: Metrics, settings: Settings):
        self._app, self._routes, self._metrics, self._settings = app, routes, metrics, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        # The path as the client wrote it could hold anything.
        matching = (r.path_format for r in self._routes if r.matches(scope)[0] != Match.NONE)
        route, started = next(matching, "other"), time.perf_counter()
        status, is_complete = 0, False

        async def watched(message: Message) -> None:
            nonlocal status, is_complete
            status = message.get("status", status)
            is_complete = "status" not in message and not message.get("more_body")
            await send(message)

        try:
            guard.check_host(Request(scope), self._settings)
            if route != "/health":
                guard.check_key(Request(scope), self._settings)
            await self._app(scope, receive, watched)
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = error if isinstance(error, ApiError) else logged(error, "the request")
            drop_frames(error)
            if not status:
                await failure.response()(scope, receive, watched)
        status = status if is_complete else _CLIENT_LEFT
        self._metrics.requests.labels(route, status).inc()
        if status != 200 or route not in ("/health", "/metrics"):
            LOG.info("%s %d in %.2f s", route, status, time.perf_counter() - started)
