import io

import pytest


@pytest.fixture(autouse=True)
def pipe(monkeypatch):
    """Sets what standard input holds, which is nothing at first."""

    def hold(content):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))

    hold(b"")
    return hold
