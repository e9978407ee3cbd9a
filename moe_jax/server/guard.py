"""Refuses a request by its headers or its size, before any work."""

import asyncio
import hashlib
import hmac
import re

from starlette.requests import Request

from moe_jax.server.errors import ApiError
from moe_jax.server.listening import is_loopback
from moe_jax.server.settings import CLIENT_TIMEOUT_SECONDS, Settings

_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:]+))(?::\d*)?")


def check_host(request: Request, settings: Settings) -> None:
    """A web page can reach loopback under its own site's name, by DNS rebinding."""
    if settings.hosts is None:
        return
    match = _HOST.fullmatch(request.headers.get("host", "").lower())
    name = (match[1] or match[2]) if match else ""
    if not (is_loopback(name) or name in settings.hosts):
        raise ApiError(403, f"the Host header {name!r:.80} is not allowed; see --allow-host")


def check_key(request: Request, settings: Settings) -> None:
    if settings.api_key is None:
        return
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    # Digests have one length, so the time does not show the key's either.
    given, wanted = (hashlib.sha256(k.encode()).digest() for k in (key.strip(), settings.api_key))
    if not hmac.compare_digest(given, wanted) or scheme.lower() != "bearer":
        message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
        raise ApiError(401, message, code="invalid_api_key")


async def read_json_body(request: Request, settings: Settings) -> bytearray:
    """A browser sends this content type to another origin only if CORS headers allow it."""
    content_type = request.headers.get("content-type", "").partition(";")[0]
    if content_type.strip().lower() != "application/json":
        raise ApiError(415, "the Content-Type header must be application/json")
    body = bytearray()
    _check_size(int(request.headers.get("content-length", 0)), settings)
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                _check_size(len(body) + len(chunk), settings)
                body += chunk
    except TimeoutError:
        raise ApiError(408, f"the body took more than {CLIENT_TIMEOUT_SECONDS} s to come") from None
    return body


def _check_size(size: int, settings: Settings) -> None:
    if size > settings.max_body_bytes:
        raise ApiError(413, f"the body is larger than {settings.max_body_bytes:,} bytes")
