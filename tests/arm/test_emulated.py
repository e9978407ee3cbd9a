"""Runs the cases of tests/native on emulated Arm processors.

The kernels are cross-compiled into a program of their own (guest.cc), and a stand-in for the native
library (relay.cc) passes each of XLA's calls to it. Needs Debian's `qemu-user` and
`g++-aarch64-linux-gnu`, or the same commands from elsewhere.
"""

import concurrent.futures
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

pytestmark = pytest.mark.arm

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
SOURCE = ROOT / "moe_jax/native/src"
CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
FLAGS = ["-std=c++17", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", f"-I{SOURCE}"]
WITH_DOT_PRODUCT, WITHOUT_DOT_PRODUCT = "neoverse-n1", "cortex-a53"
# These call the library without XLA, or are about finding and loading it.
NOT_RELAYED = ["test_library.py", "test_packing.py"]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    for tool in (CROSS_COMPILER, EMULATOR):
        assert shutil.which(tool), f"{tool} is not installed"
    folder = tmp_path_factory.mktemp("arm")

    def compile_one(source):
        # The NEON kernels are built as they ship, and the rest quickly.
        level = "-O3" if source.name == "neon.cc" else "-O1"
        output = folder / f"{source.parent.name}-{source.stem}.o"
        run(CROSS_COMPILER, *FLAGS, level, "-c", source, "-o", output)
        return output

    sources = [HERE / "guest.cc", *sorted(set(SOURCE.rglob("*.cc")) - {SOURCE / "bindings.cc"})]
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as threads:
        objects = list(threads.map(compile_one, sources))
    run(CROSS_COMPILER, "-static", "-pthread", *objects, "-o", folder / "guest")
    return folder / "guest"


@pytest.fixture(scope="module")
def relay(guest):
    library = guest.with_name("relay.so")
    run(
        *("g++", *FLAGS, "-shared", "-fPIC", "-isystem", jax.ffi.include_dir(), "-o", library),
        f'-DGUEST_PATH="{guest}"',
        f'-DWITH_DOT_PRODUCT="{WITH_DOT_PRODUCT}"',
        f'-DWITHOUT_DOT_PRODUCT="{WITHOUT_DOT_PRODUCT}"',
        *(HERE / "relay.cc", SOURCE / "bindings.cc"),
    )
    return library


@pytest.mark.parametrize(
    ("processor", "expected"),
    [(WITH_DOT_PRODUCT, ["neon", "portable"]), (WITHOUT_DOT_PRODUCT, ["portable"])],
)
def test_the_dot_product_extension_is_detected(guest, processor, expected):
    assert run(EMULATOR, "-cpu", processor, guest, "--list").split() == expected


def test_the_native_cases_pass_on_both_processors(relay):
    environment = {"MOE_JAX_NATIVE_LIBRARY": str(relay), "MOE_JAX_INSTRUCTION_SET": ""}
    ignored = [f"--ignore=tests/native/{name}" for name in NOT_RELAYED]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/native", *ignored]
    print(run(*command, cwd=ROOT, env=os.environ | environment))
