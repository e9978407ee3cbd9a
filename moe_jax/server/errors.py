"""Errors in OpenAI's shape, and a log of failures that holds no user's text."""

import contextlib
import json
import logging
import re
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from starlette.responses import Response

from moe_jax.serving.options import OPTIONS

LOG = logging.getLogger("moe_jax.server")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_MAX_MESSAGE_LENGTH = 1000  # A message may quote the request.


class ApiError(Exception):
    """`param` names the request's field that is at fault."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ):
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        message, param = message[:_MAX_MESSAGE_LENGTH], param and param[:_MAX_MESSAGE_LENGTH]
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        return json_response(self.body, self.status, headers or _HEADERS.get(self.status))


def bad_field(param: str, problem: str, code: str | None = None) -> ApiError:
    return ApiError(400, f"{param} {problem}", param, code)


@contextlib.contextmanager
def blaming(param: str, fields: Mapping[str, str] = {}) -> Iterator[None]:
    """Makes a ValueError a 400 for the option that it starts with, or else for `param`.

    `fields` has the request's own name for each option that it calls something else.
    """
    try:
        yield
    except ValueError as error:
        message = str(error)
        if refusal := option_refusal(message, fields):
            raise refusal from None
        code = "context_length_exceeded" if message.startswith("the prompt is longer") else None
        message = message if _first_word(message) == param else f"{param}: {message}"
        raise ApiError(400, message, param, code) from None


def option_refusal(message: str, fields: Mapping[str, str]) -> ApiError | None:
    """A 400, if the engine's message starts with the name of an option."""
    if (name := _first_word(message)) not in OPTIONS and name not in fields:
        return None
    param = fields.get(name, name)
    return ApiError(400, param + message.removeprefix(name), param)


def _first_word(message: str) -> str:
    return re.split(r"\W", message, maxsplit=1)[0]


def logged(error: BaseException, what: str) -> ApiError:
    """Logs where it was raised. Its message may quote a prompt, unless it is from the device."""
    cause = type(error).__name__
    if isinstance(error, jax.errors.JaxRuntimeError | MemoryError):
        cause += f": {error}"
    LOG.error(
        "%s failed with %s\n%s", what, cause, "".join(traceback.format_tb(error.__traceback__))
    )
    return ApiError(500, f"{what} failed with {type(error).__name__}; see the server's log")


def drop_frames(error: BaseException | None) -> None:
    """They hold a request's body and the error itself, in cycles that are seldom collected."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__, error = None, error.__context__


def as_json(value: Any) -> bytes:
    """In ASCII, since some clients split a stream's lines at Unicode's separators too."""
    return json.dumps(value, allow_nan=False, separators=(",", ":")).encode()


def json_response(
    value: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(as_json(value), status, headers, "application/json")
