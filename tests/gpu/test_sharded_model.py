"""Compiles for hosts of eight H100s, with no GPU."""

import pytest

import moe_jax as mj
from tests.gpu.h100 import DEVICE_KIND, MEMORY_BYTES, mesh_of
from tests.parallel import slices

pytestmark = pytest.mark.compile_gpu


@pytest.fixture(autouse=True)
def kernels():
    with mj.tuning.override(mj.tuning.Entry(DEVICE_KIND, "*", "*", "pallas")):
        yield


@pytest.mark.lengthy
def test_deepseek_v3_fits_16_h100s():
    compiled, per_device = slices.compile_decode_step(mesh_of(hosts=2, chips=8))
    assert per_device < 0.75 * MEMORY_BYTES  # The share that JAX takes by default.
    assert "mosaic_gpu" in compiled.as_text()


def test_tokens_travel_by_the_ragged_collective():
    """On one host. Between hosts, XLA turns part of it into padded collectives."""
    assert slices.ragged_exchanges(mesh_of(hosts=1, chips=8)) == ["bf16", "s8"]
