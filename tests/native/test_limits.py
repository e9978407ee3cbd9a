"""A container's or a job's limits on memory and processors."""

import sys
import types
from unittest import mock

import jax
import psutil
import pytest

from moe_jax.native import library, limits

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")

V2_STAT, V1_STAT = "anon 90\nfile 700\nshmem 10\n", "rss 5\ntotal_cache 700\ntotal_rss 100\n"


@pytest.fixture(autouse=True)
def large_host(monkeypatch, tmp_path):
    host = types.SimpleNamespace(available=10**13, free=5)
    monkeypatch.setattr("psutil.virtual_memory", lambda: host)
    monkeypatch.setattr("psutil.swap_memory", lambda: host)
    monkeypatch.setattr(limits, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(limits, "_GROUPS", tmp_path)


@pytest.mark.parametrize(
    ("own", "files", "free"),
    [
        ("0::/", {"memory.max": "max"}, 10**13 + 5),
        ("0::/", {"memory.max": 1000}, 900),
        ("0::/", {"memory.max": 50}, 0),
        ("0::/job/step", {"job/memory.max": 1000, "job/step/memory.max": "max"}, 900),
        ("0::/job/step", {"job/memory.max": 1000, "job/step/memory.max": 500}, 400),
        ("5:cpu:/\n4:memory:/job/step\n0::/", {"memory/job/memory.limit_in_bytes": 1000}, 900),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 1000}, 900),
    ],
)
def test_the_tightest_control_group_counts(own, files, free, tmp_path):
    (tmp_path / "own").write_text(f"{own}\n")
    for name, limit in files.items():
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{limit}\n")
        path.with_name("memory.stat").write_text(V2_STAT if name.endswith("max") else V1_STAT)
    assert limits.free_bytes() == free


@pytest.mark.parametrize(("name", "figure"), [("RLIMIT_DATA", "data"), ("RLIMIT_AS", "vms")])
def test_a_ulimit_counts(name, figure):
    process, resource = psutil.Process(), getattr(psutil, name)
    earlier = process.rlimit(resource)
    process.rlimit(resource, (getattr(process.memory_info(), figure) + 10**10, earlier[1]))
    try:
        assert limits.free_bytes() == pytest.approx(10**10, rel=0.01)
    finally:
        process.rlimit(resource, earlier)


def test_the_kernels_use_no_more_threads_than_the_quota(monkeypatch):
    if reason := library.unavailable():
        pytest.skip(reason)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    monkeypatch.setattr(limits, "cpu_count", limits.cpu_count.__wrapped__)
    monkeypatch.setattr(jax.ffi, "register_ffi_target", mock.Mock())
    with mock.patch.object(library, "limit_threads") as limit_threads:
        library.unavailable.__wrapped__()
    limit_threads.assert_called_once_with(1)
