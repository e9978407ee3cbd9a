"""Compiles for hosts of eight H100s, with no GPU."""

import jax
import pytest

import moe_jax as mj
from tests.gpu.cards import H100
from tests.parallel import slices

pytestmark = pytest.mark.compile_gpu


@pytest.fixture
def kernels():
    with mj.tuning.override(mj.tuning.Entry(H100.kind, "*", "*", "pallas")):
        yield


@pytest.mark.lengthy
def test_deepseek_v3_fits_16_h100s_split_by_head(kernels):
    compiled, parts = slices.compile_decode_step(H100.mesh(hosts=2, chips=8))
    assert sum(parts.values()) < 0.75 * H100.memory  # The share that JAX takes by default.
    slices.assert_only_sums_and_logits_move(compiled)
    assert "mosaic_gpu" in compiled.as_text()


@pytest.mark.lengthy
def test_deepseek_v3_fits_16_h100s_split_by_sequence():
    mesh = jax.sharding.Mesh(H100.mesh(hosts=2, chips=8).devices, ("data",))
    compiled, parts = slices.compile_decode_step(mesh)
    assert parts["cache"] == 2 * 4096 * 61 * (512 + 64) * 2  # Two of the 32 sequences.
    assert parts["weights"] < 64e9
    assert sum(parts.values()) < 0.8 * H100.memory
    assert "mosaic_gpu" not in compiled.as_text()
    assert slices.collectives(compiled) == {
        ("all-gather", "s32[32,8]"): 1,  # The routing.
        ("all-to-all", "bf16[16,2,7168]"): 2,  # To the experts, and back.
        ("all-gather", "s32[32]"): 1,  # The tokens that were drawn.
    }


@pytest.mark.lengthy
def test_tokens_travel_by_the_ragged_collective(kernels):
    """On one host."""
    assert slices.ragged_exchanges(H100.mesh(hosts=1, chips=8)) == ["bf16", "s8"]
