"""A real server on loopback, in a thread of the tests' process."""

import contextlib
import dataclasses
import json
import socket
import threading
import time
from unittest import mock

import httpx
import openai

import moe_jax as mj
from moe_jax.server.app import make_app
from moe_jax.server.listening import Address, url_of
from moe_jax.server.running import server_of
from moe_jax.server.served import ServedModel
from moe_jax.server.settings import Settings
from moe_jax.serving.runner import Runner
from moe_jax.text.encoder import TextEncoder

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "hello"}]
MAX_BATCH, PAGE_SIZE, NUM_PAGES = 4, 8, 64


@dataclasses.dataclass
class Server:
    http: httpx.Client
    client: openai.OpenAI
    stepper: object
    uvicorn: object

    def open(self, body, path=COMPLETIONS, **headers):
        """A bare connection that has sent a request, or only its headers."""
        body = b"" if body is None else json.dumps(body).encode()
        headers = headers or {"content_length": len(body)}
        headers = {"host": "localhost", "content_type": "application/json"} | headers
        lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items()]
        connection = socket.socket()
        connection.settimeout(60)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", self.http.base_url.port))
        connection.sendall(f"POST {path} HTTP/1.1\r\n{''.join(lines)}\r\n".encode() + body)
        return connection


def small_engine(model):
    """Its steps are short, so that there are few programs, and all engines share them."""
    with mock.patch.object(Runner, "step_tokens", 8):
        return mj.Engine(model, max_batch=MAX_BATCH, page_size=PAGE_SIZE, num_pages=NUM_PAGES)


@contextlib.contextmanager
def serving(engine, config, name="org/tiny", **settings):
    model = ServedModel(name, TextEncoder(config, name), PAGE_SIZE * NUM_PAGES)
    app = make_app(engine, model, Settings(max_batch=MAX_BATCH, **settings))
    server = server_of(app)
    with Address.of("127.0.0.1", 0).listen() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # A slow reader soon shows.
        url = url_of(listener.getsockname())
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with httpx.Client(base_url=url, timeout=120, verify=False) as http:
                client = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0)
                with client:
                    yield Server(http, client, app.routes[0].endpoint.stepper, server)
        finally:
            server.should_exit = True
            thread.join()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def refusal(response, status=400):
    """The error, which has OpenAI's shape."""
    assert response.status_code == status, response.text
    [error] = response.json().values()
    assert response.json() == {"error": error}
    assert error.keys() == {"message", "type", "param", "code"}
    return error
