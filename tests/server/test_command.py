import os
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from benchmarks.server import rig
from moe_jax.cli import main, serve
from moe_jax.server.running import cache_pages
from tests.server.helpers import CHAT, COMPLETIONS, HELLO, wait_until


@pytest.fixture
def start(monkeypatch, capsys):
    """The settings with which the model would be loaded, or the error before that."""

    class Loading(Exception):
        pass

    def load(_, settings):
        raise Loading(settings)

    def start(*arguments):
        try:
            assert main(["serve", "--port=0", *map(str, arguments)]) == 1
        except Loading as loading:
            return loading.args[0]
        [line] = capsys.readouterr().err.splitlines()
        return line

    monkeypatch.setattr(serve, "_load", load)
    monkeypatch.setenv("NPROC", os.environ.get("NPROC", "2"))  # `main` would set it for good.
    monkeypatch.delenv("MOE_JAX_API_KEY", raising=False)
    return start


def test_a_port_in_use_is_reported_before_loading(start):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        assert f"127.0.0.1:{port}: Address already in use" in start("--port", port)
    assert "65535" in start("--port", 2**16)


def test_beyond_loopback_it_needs_a_key_or_a_flag(start, monkeypatch):
    monkeypatch.setattr(serve.Address, "listen", lambda _: socket.socket())  # Nothing is bound.
    assert "--no-api-key" in start("--host", "0.0.0.0")
    assert start("--host", "0.0.0.0", "--no-api-key").api_key is None
    assert start("--host", "0.0.0.0", "--api-key", "k").hosts is None
    assert "proxy" in start("--host", "0.0.0.0", "--api-key", "k", "--allow-host", "Proxy").hosts
    assert start("--api-key", "k").hosts == {"127.0.0.1"}


def test_a_key_comes_from_a_flag_a_file_or_the_environment(start, monkeypatch, tmp_path):
    (file := tmp_path / "key").write_text("filed\n")
    monkeypatch.setenv("MOE_JAX_API_KEY", "exported")
    ways = [[], ["--api-key-file", file], ["--api-key", "flagged"], ["--no-api-key"]]
    assert [start(*way).api_key for way in ways] == ["exported", "filed", "flagged", None]
    monkeypatch.setenv("MOE_JAX_API_KEY", "")
    assert "MOE_JAX_API_KEY must hold one key" in start()


def test_the_default_cache_fits_the_context_and_the_memory(model, monkeypatch):
    assert cache_pages(model, 65, 16, None) == 2
    assert cache_pages(model, None, 16, None) == 16 * 640 // 64
    token_bytes = 2 * 2 * 2 * 6 * 4  # Layers, keys and values, heads, features and float32.
    monkeypatch.setattr("moe_jax.models.memory.free_bytes", lambda _: 2 * 1280 * token_bytes)
    assert cache_pages(model, None, 16, None) == 1280 // 64


@pytest.mark.slow
def test_without_the_extra_only_serve_complains():
    code = (
        "import sys; from moe_jax.cli import main, serve;"
        "assert not sys.modules.keys() & serve._EXTRA; sys.modules['uvicorn'] = None;"
        "sys.exit(main(['serve']))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert "[serve]" in line


@pytest.mark.slow
def test_it_starts_warm_and_sigterm_lets_requests_finish(folder, monkeypatch):
    monkeypatch.setenv("JAX_LOG_COMPILES", "1")
    monkeypatch.setenv("MOE_JAX_API_KEY", "key")
    headers = {"authorization": "Bearer key"}
    flags = ["--model", folder, "--max-batch=1", "--speculate=none", "--served-model-name=tiny"]
    with rig.moe_jax_serve(*flags) as server, httpx.Client(base_url=server.url, timeout=60) as http:
        assert http.get("/v1/models").status_code == 401
        http.headers.update(headers)
        for path, body in [
            (CHAT, {"messages": HELLO, "response_format": {"type": "json_object"}, "n": 2}),
            (COMPLETIONS, {"prompt": "secret " * 80, "echo": True, "logprobs": 3, "min_p": 0.1}),
        ]:
            http.post(path, json=body | {"model": "tiny", "max_tokens": 3}).raise_for_status()
        body = {"prompt": "a", "max_tokens": 300, "n": 4, "ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True}
        with http.stream("POST", COMPLETIONS, json=body) as response:
            server.process.send_signal(signal.SIGTERM)
            assert [*rig.events(response)][-1]["usage"]["completion_tokens"] == 1200
        wait_until(lambda: server.process.poll() is not None)
        before, after = server.log.read_text().split("ready at")
    assert server.process.returncode == 0
    assert "Compiling" in before
    assert "ompil" not in after and "secret" not in after
