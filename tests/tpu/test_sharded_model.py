"""Compiles for a slice of 64 v6e chips, with no TPU. test_compile.py says how to run it."""

import jax
import pytest

from tests.parallel import slices
from tests.tpu.test_compile import devices

pytestmark = [pytest.mark.compile_tpu, pytest.mark.usefixtures("every_tpu_kernel")]
MEMORY_BYTES = 32e9


def mesh_of(topology):
    return jax.sharding.Mesh(devices(topology), ("expert",))


@pytest.mark.lengthy
def test_deepseek_v3_fits_64_v6e_chips():
    compiled, parts = slices.compile_decode_step(mesh_of("v6e:8x8"))
    assert sum(parts.values()) < MEMORY_BYTES
    slices.assert_only_sums_and_logits_move(compiled)
    assert "tpu_custom_call" in compiled.as_text()


def test_tokens_travel_by_the_ragged_collective():
    assert slices.ragged_exchanges(mesh_of("v6e:2x2")) == ["bf16", "s8"]
