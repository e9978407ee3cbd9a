"""Each scheme in two real processes over loopback, and what happens when one of them dies.

One launch serves every test. Each process has two devices. For disaggregation, one device of the
first does attention, and both of the second hold the experts.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import moe_jax as mj
from tests.models.helpers import CHECKPOINTS
from tests.parallel import process_worker
from tests.parallel.skew import skewed_copy

pytestmark = pytest.mark.slow

HEARTBEAT_SECONDS = 10
STATED_SECONDS = HEARTBEAT_SECONDS + 10  # As docs/devices.md has it.
RESULTS_SECONDS = 600


def start(rank, port, folders, log):
    # Without proxies, since gRPC would send even loopback traffic to one.
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(Path(mj.__file__).parents[1])}
    arguments = [process_worker.__file__, rank, port, HEARTBEAT_SECONDS, *folders]
    with log.open("w") as file:
        command = [sys.executable, *map(str, arguments)]
        return subprocess.Popen(command, env=env, stdout=file, stderr=file, cwd=log.parent)


def wait_for_results(processes, log):
    deadline = time.monotonic() + RESULTS_SECONDS
    while time.monotonic() < deadline and all(process.poll() is None for process in processes):
        for line in log.read_text().splitlines(keepends=True):
            if line.startswith("results ") and line.endswith("\n"):
                return json.loads(line.removeprefix("results "))
        time.sleep(0.1)
    pytest.fail("\n".join(path.read_text() for path in log.parent.glob("*.log")), pytrace=False)


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("processes")
    # In the copy, all tokens pick experts of one process when sharded, and of one worker otherwise.
    # The dense layer chooses tokens for the next, and the process with the experts never runs it.
    folders = [CHECKPOINTS / "glm_moe_dsa", skewed_copy(scratch, range(4), "glm_moe_dsa")]
    logs = [scratch / f"{rank}.log" for rank in range(2)]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with contextlib.ExitStack() as cleanup:
        processes = []
        for rank, log in enumerate(logs):
            processes.append(cleanup.enter_context(start(rank, port, folders, log)))
            cleanup.callback(processes[-1].kill)
        results = [wait_for_results(processes, log) for log in logs]
        processes[1].kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            processes[0].wait(STATED_SECONDS)
        status = processes[0].poll()
    return SimpleNamespace(folders=folders, results=results, status=status, log=logs[0].read_text())


def test_the_expert_parallel_layer_equals_one_device(launch):
    wanted = [mj.moe_ffn(*case) for case in process_worker.layer_cases()]
    for results in launch.results:
        np.testing.assert_allclose(results["layer"], wanted, atol=1e-5)


def test_both_schemes_give_the_tokens_of_one_device(launch):
    wanted = []
    for folder in launch.folders:
        made = mj.Engine(mj.load(folder)).generate(process_worker.PROMPTS, **process_worker.GREEDY)
        wanted.append([completion.tokens for completion in made])
    assert wanted[0] != wanted[1]  # So the tokens do depend on the experts.
    for results in launch.results:
        for scheme in ("sharded", "disaggregated"):
            assert [run["greedy"] for run in results[scheme]] == wanted


def test_devices_with_requests_of_their_own_give_the_tokens_of_one_device(launch):
    for index, folder in enumerate(launch.folders):
        wanted = [c.tokens for c in mj.Engine(mj.load(folder)).generate(**process_worker.UNEVEN)]
        assert [results["split"][index]["tokens"] for results in launch.results] == [wanted] * 2


def test_every_process_gets_the_edited_and_scored_tokens_of_one_device(launch):
    wanted = process_worker.scored(mj.Engine(mj.load(launch.folders[0])))
    for results in launch.results:
        for scheme in ("sharded", "disaggregated", "split"):
            np.testing.assert_allclose(results[scheme][0]["scored"], wanted, atol=1e-4)


def test_all_devices_get_the_pages_that_the_fullest_has_room_for(launch):
    for results in launch.results:
        assert (results["split"][0]["pages"], results["split"][0]["all_pages"]) == ([16, 16], 64)


def test_a_deep_model_does_not_deadlock(launch):
    first, second = (results["deep"] for results in launch.results)
    assert first == second and len(first) == 2


@pytest.mark.parametrize("scheme", ["sharded", "disaggregated"])
def test_unseeded_sampling_agrees_between_processes(launch, scheme):
    first, second = (results[scheme][0] for results in launch.results)
    assert first["sampled"] == second["sampled"] != first["greedy"]


def test_a_process_reads_only_what_its_devices_hold(launch):
    sharded = [results["sharded"][0] for results in launch.results]
    assert [run["experts"] for run in sharded] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    attention, ffn = (results["disaggregated"][0] for results in launch.results)
    assert (attention["experts"], attention["read_attention"]) == ([], True)
    assert (ffn["experts"], ffn["read_attention"]) == (list(range(8)), False)


def test_a_process_ends_with_an_error_when_the_other_is_killed(launch):
    assert launch.status is not None, f"still running after {STATED_SECONDS} s"
    assert launch.status != 0
    assert "Gloo" in launch.log or "heartbeat" in launch.log
