"""Compiles training steps for H100s, with no GPU."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import Mesh

import moe_jax as mj
from tests.gpu.cards import H100

pytestmark = pytest.mark.compile_gpu

gradients = jax.grad(lambda layer, x: (layer(x).astype(jnp.float32) ** 2).sum())


def temporary_bytes(layer, batch, mesh):
    def placed(x, *axes):
        return jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P(*axes))
        )

    x = placed(jax.ShapeDtypeStruct((batch, 2048, 1024), jnp.bfloat16), "data")
    program = jax.jit(gradients).lower(jax.tree.map(placed, layer), x).compile()
    assert "all-gather" not in program.as_text()
    return program.memory_analysis().temp_size_in_bytes


@pytest.mark.lengthy
def test_each_of_eight_devices_needs_the_memory_of_its_own_tokens():
    options = {"use_bias": False, "param_dtype": jnp.bfloat16}
    layer = jax.eval_shape(lambda: mj.nn.MoE(1024, 512, 32, 8, rngs=nnx.Rngs(0), **options))
    one, eight = (Mesh(H100.mesh(chips=n).devices, ("data",)) for n in (1, 8))
    assert temporary_bytes(layer, 8, eight) < 1.25 * temporary_bytes(layer, 1, one)


@pytest.mark.lengthy
def test_packed_attention_holds_no_square_of_the_length():
    def total(qkv, ids):
        return mj.attention(*qkv, scale=0.125, segment_ids=ids).astype(jnp.float32).sum()

    qkv, ids = jnp.zeros((3, 1, 2**14, 2, 64), jnp.bfloat16), jnp.zeros((1, 2**14), jnp.int32)
    program = H100.compile(jax.grad(total), qkv, ids)
    assert program.memory_analysis().temp_size_in_bytes < 2**28


def test_a_device_s_share_along_an_automatic_axis_takes_the_pallas_kernel():
    mesh = Mesh(H100.mesh(chips=4).devices, ("data",))
    x, w = (
        jax.ShapeDtypeStruct((512, 512), jnp.bfloat16, sharding=jax.NamedSharding(mesh, spec))
        for spec in (jax.P("data"), jax.P())
    )
    with mj.tuning.override(mj.tuning.Entry(H100.kind, "*", "*", "pallas")):
        text = jax.jit(lambda x, w: mj.matmul(x, w)).lower(x, w).compile().as_text()
    assert "mosaic_gpu" in text and "all-gather" not in text
