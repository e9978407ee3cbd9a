"""Every Hopper kernel compiles for an H100 at real sizes, with the shipped tiles and no spills."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.experimental.pallas import mosaic_gpu as plgpu

import moe_jax as mj
from moe_jax.measure.workloads import ACCELERATOR, PRECISIONS
from tests.gpu.cards import H100, spilled_bytes
from tests.models.helpers import deepseek_v3_in_two_layers

pytestmark = pytest.mark.compile_gpu
EVERY_KERNEL = mj.tuning.Entry(H100.kind, "*", "*", "pallas")

WORKLOADS = [
    "route/v3-4096",
    "route/lite-1",
    "dispatch/v3-4096-int8",
    "dispatch/lite-1-bf16",
    "combine/v3-4096",
    "matmul/lite-2048-int8g32",
    "grouped_matmul/v3-32x4-int8",
    "grouped_matmul/v3-8x4096-int8",
    pytest.param("grouped_matmul/v3-8x4096-bf16", marks=pytest.mark.essential),
    pytest.param("grouped_matmul/lite-ragged-int4", marks=pytest.mark.essential),
    "moe_ffn/v3-16-int4g32",
    "moe_ffn/lite-512-bf16",
    "moe_ffn/v3-2048-int8g32",
    "moe_ffn/v3-2048-int4g32",
    "moe_ffn/v3-2048-int4",
    "moe_ffn/v3-2048-fp8",
    "transposed_matmul/lite-ragged-bf16",
    pytest.param("transposed_matmul/lite-ragged-int4g32", marks=pytest.mark.essential),
    pytest.param("weight_gradient/lite-ragged-bf16", marks=pytest.mark.essential),
    "mla_attention/v3-48x4096-page4096",
    "mla_attention/glm-ragged-2q",
    pytest.param("mla_attention/v3-prefill", marks=pytest.mark.essential),
    pytest.param("mla_selected_attention/v32-8x65536", marks=pytest.mark.essential),
    pytest.param("choose_tokens/v32-prefill", marks=pytest.mark.essential),
    "paged_attention/granite-ragged",
    "paged_attention/nsa-window",
    pytest.param("nsa_compressed_attention/nsa-prefill", marks=pytest.mark.essential),
    "nsa_compressed_attention/nsa-8x65536",
    "nsa_selected_attention/nsa-prefill",
    "nsa_compress/keys-65536",
    "nsa_compress/values-ragged",
    "nsa_compress/edge-odd",
    "post_projection/v3-32-int8",
    "post_projection/v3-32-fp8",
    "post_projection/lite-2048-bf16",
]


@pytest.fixture
def spills(capfd, monkeypatch):
    """Gives the kernels compiled so far that spill. ptxas only warns, so its log is read."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")

    def read():
        log = "".join(capfd.readouterr())
        # With either warning, nothing overlaps the tensor cores' work.
        assert "are serialized" not in log and "warpgroup.wait is injected" not in log
        kernels = spilled_bytes(log)
        assert kernels, "ptxas reported on no kernel"
        return [(kernel, size) for kernel, size in kernels if size]

    return read


def test_spills_are_noticed(spills):
    def normalize(x_ref, out_ref):
        x = x_ref[...]  # 320 values a thread, all needed twice
        out_ref[...] = x - x.max()

    x = jax.ShapeDtypeStruct((320 * 128,), jnp.float32)
    H100.compile(plgpu.kernel(normalize, out_type=x), x)
    assert spills()


def compile_workload(case):
    with mj.tuning.override(EVERY_KERNEL):
        operands = jax.eval_shape(lambda: case.operands(jax.random.key(0), H100.kind))
    H100.compile(functools.partial(case.call, implementation="pallas"), *operands)


@pytest.mark.parametrize("name", WORKLOADS)
def test_kernel(name, spills):
    compile_workload(ACCELERATOR[name])
    assert not spills()


@pytest.mark.parametrize(("precision", "scaling"), [("int8g32", "mul.bf16x2"), ("int8g128", "fma")])
def test_groups_are_scaled_while_a_product_runs(precision, scaling, spills, capfd, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    case = ACCELERATOR["grouped_matmul/v3-8x4096-int8"]
    compile_workload(dataclasses.replace(case, precision=PRECISIONS[precision]))
    log = "".join(capfd.readouterr())
    in_flight = re.findall(r"wgmma.commit_group(.*?)wgmma.wait_group.sync.aligned 0", log, re.S)
    assert any(scaling in instructions for instructions in in_flight)
    print(log)  # for `spills` to read
    assert not spills()


def test_compression_with_a_long_stride(spills):
    shapes = [((4096, 8, 128), "bfloat16"), ((64, 8), "float32"), ((1,), "int32")]
    compress = functools.partial(mj.nsa_compress, stride=32, implementation="pallas")
    H100.compile(compress, *(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    assert not spills()


def test_routing_compares_keys_as_signed(capfd, monkeypatch):
    """The interpreter cannot see this. Unsigned, an expert already taken would be the best."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    options = {"num_groups": 4, "top_groups": 2, "implementation": "pallas"}
    H100.compile(lambda x: mj.route(x, 3, **options), jax.ShapeDtypeStruct((4, 128), "float32"))
    ptx = "".join(capfd.readouterr())
    assert "redux.sync.max.s32" in ptx and "max.u32" not in ptx


def test_a_step_over_an_int8_cache(spills):
    layer = nnx.eval_shape(lambda: mj.nn.MLA(256, 128, param_dtype="bfloat16", rngs=nnx.Rngs(0)))
    cache = jax.eval_shape(lambda: layer.init_cache(2**18, 64, quantize="int8"))
    x, table, lens = (jax.ShapeDtypeStruct(s, jnp.int32) for s in [(8, 256), (8, 64), (8,)])
    args = (layer, x.update(dtype=jnp.bfloat16), cache, table, lens)
    with mj.tuning.override(mj.tuning.Entry(H100.kind, "mla_attention", "int8 *", "pallas")):
        compiled = H100.compile(lambda layer, *rest: layer.step(*rest), *args, donate_argnums=2)
    assert all(size <= 12 for _, size in spills())  # Three addresses, as pallas-kernels.md says.
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == cache.latent.nbytes + 2 * cache.rope.size
    assert memory.temp_size_in_bytes < 4 * cache.latent.stored_scales.size


@pytest.mark.lengthy
def test_deepseek_v3_decode_step(spills, tmp_path):
    with mj.tuning.override(EVERY_KERNEL):
        model = deepseek_v3_in_two_layers(tmp_path, quantize="int8", device_kind=H100.kind)
    batch, pages_each = 32, 64
    cache = jax.eval_shape(lambda: model.init_cache(batch * pages_each, 64))
    per_sequence = jax.ShapeDtypeStruct((batch,), jnp.int32)
    block_table = jax.ShapeDtypeStruct((batch, pages_each), jnp.int32)
    args = (model, per_sequence, cache, block_table, per_sequence)

    def step(model, *args):
        return model.step(*args)

    with mj.tuning.override(EVERY_KERNEL):
        choices = mj.explain(step, *args, device_kind=H100.kind)
        compiled = H100.compile(step, *args, donate_argnums=2)

    in_kernels = {choice.op for choice in choices if choice.implementation == "pallas"}
    assert in_kernels >= {"matmul", "mla_attention", "post_projection", "route", "moe_ffn"}
    launches = compiled.as_text().count('custom_call_target="mosaic_gpu')
    assert launches >= sum(choice.implementation == "pallas" for choice in choices)
    assert not spills()
    # A copy of one layer's cache, or of any large weight, would be over 100 MB.
    assert compiled.memory_analysis().temp_size_in_bytes < 100e6
