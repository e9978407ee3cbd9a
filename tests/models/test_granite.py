"""The trained Granite model, through the command that the README opens with."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.granite


def test_granite_explains_the_sky_within_its_memory_bound():
    command = [sys.executable, "-m", "moe_jax.cli", "generate", "Why is the sky blue?"]
    with subprocess.Popen([*command, "--max-tokens", "48"], stdout=subprocess.PIPE) as process:
        answer = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    assert "Rayleigh scattering" in answer
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    assert peak_bytes < 2.5e9
