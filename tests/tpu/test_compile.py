"""Compiles the kernels with the real Mosaic compiler, at real sizes, with no TPU.

libtpu queries a cloud metadata address by default. So install `jax[tpu]` in a virtual environment
of its own, and give it no network:

    JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 unshare -rn pytest -m compile_tpu tests/tpu
"""

import collections
import functools
import math
import os
import re
import socket

import jax
import pytest
from flax import nnx
from jax import ShapeDtypeStruct as Spec
from jax.experimental import topologies

import moe_jax as mj
from tests.models.helpers import deepseek_v3_in_two_layers
from tests.tpu.cases import BF16, CASES, DSA, I32, LITE, RARER, compression, matmul, mla

pytestmark = [pytest.mark.compile_tpu, pytest.mark.usefixtures("every_tpu_kernel")]
TOPOLOGIES = {"v5e": "v5e:2x2", "v5p": "v5p:2x2x1", "v6e": "v6e:2x2", "7x": "tpu7x:2x2x1"}


@functools.cache
def devices(topology):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.fail("libtpu is only loaded without a network; run this under `unshare -rn`")
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_WORKER_ID="0",
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        TPU_LOG_DIR="disabled",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",  # no chip is opened, so processes need not take turns
    )
    return topologies.get_topology_desc(topology, "tpu").devices


def device(chip):
    return devices(TOPOLOGIES[chip])[0]


def mesh_of(chip):
    return jax.sharding.Mesh([device(chip)], ("x",))


def compile_for(chip, fn, *args, **jit_options):
    mesh = mesh_of(chip)
    sharding = jax.NamedSharding(mesh, jax.P())
    args = jax.tree.map(lambda a: Spec(a.shape, a.dtype, sharding=sharding), args)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(fn, **jit_options).lower(*args).compile()


def kernels_in(compiled):
    calls = re.findall(r'%([a-z_]+)\S* = .*"tpu_custom_call"', compiled.as_text())
    return collections.Counter(calls)


def copied_sizes(compiled):
    """How many values each copy or transposition moves. Prefetches into VMEM are other ops."""
    shapes = re.findall(r"= \w+\[([\d,]+)\]\S* (?:copy|transpose)\(", compiled.as_text())
    return [math.prod(map(int, shape.split(","))) for shape in shapes]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("chip", TOPOLOGIES)
def test_the_kernels_compile(chip, case):
    fn, args, kernels = CASES[case]()
    assert set(kernels_in(compile_for(chip, fn, *args))) == kernels


@pytest.mark.parametrize("case", RARER)
def test_rarer_calls_compile_for_the_oldest_chip(case):
    fn, args, kernels = RARER[case]()
    assert set(kernels_in(compile_for("v5e", fn, *args))) == kernels


@pytest.mark.parametrize(("kind", "group"), [(BF16, None), ("int8", 128)])
def test_a_weight_of_awkward_width_is_not_copied(kind, group):
    fn, args, _ = matmul(4, (2048, 10944), kind, group)
    assert max(copied_sizes(compile_for("v6e", fn, *args)), default=0) <= 4 * 10944


def test_a_rope_cache_with_long_pages_is_not_copied():
    fn, args, _ = mla(LITE, 4, 1, 128)
    assert max(copied_sizes(compile_for("v6e", fn, *args)), default=0) <= args[0].size


@pytest.mark.parametrize("case", DSA)
@pytest.mark.parametrize("chip", ["v6e", "7x"])
def test_sparse_attention_copies_no_cache(chip, case):
    fn, args, _ = DSA[case]()
    cache = jax.tree.leaves(args[2])[0]
    assert compile_for(chip, fn, *args).memory_analysis().temp_size_in_bytes < cache.size


@pytest.mark.parametrize("width", [192, 128])  # XLA stores the first with tokens along the lanes.
@pytest.mark.parametrize("chip", TOPOLOGIES)
def test_compression_compiles_and_does_not_copy_its_input(chip, width):
    fn, args, kernels = compression(width)
    compiled = compile_for(chip, fn, *args)
    assert set(kernels_in(compiled)) == kernels
    assert compiled.memory_analysis().temp_size_in_bytes < 1e6
    assert max(copied_sizes(compiled), default=0) <= 32 * 4 * width


@pytest.mark.parametrize(("chip", "page_size"), [("v6e", 64), ("v5e", 16), ("7x", 256)])
def test_a_step_copies_neither_codes_nor_scales_of_an_int8_cache(chip, page_size):
    layer = nnx.eval_shape(lambda: mj.nn.MLA(256, 16, param_dtype=BF16, rngs=nnx.Rngs(0)))
    with jax.sharding.use_abstract_mesh(mesh_of(chip).abstract_mesh):
        cache = jax.eval_shape(lambda: layer.init_cache(16384, page_size, quantize="int8"))
    args = (layer, Spec((8, 256), BF16), cache, Spec((8, 64), I32), Spec((8,), I32))
    compiled = compile_for(chip, lambda layer, *rest: layer.step(*rest), *args, donate_argnums=2)
    assert kernels_in(compiled)["mla_attention"] == 1
    assert max(copied_sizes(compiled), default=0) < 16384 * page_size
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == cache.latent.nbytes + 2 * cache.rope.size
    assert memory.temp_size_in_bytes < 4 * cache.latent.stored_scales.size


def test_a_deepseek_v3_decode_step_on_v6e(tmp_path):
    kind = device("v6e").device_kind
    model = deepseek_v3_in_two_layers(tmp_path, quantize="int8", device_kind=kind)
    with jax.sharding.use_abstract_mesh(mesh_of("v6e").abstract_mesh):
        cache = jax.eval_shape(lambda: model.init_cache(2048, 64))
    batch = Spec((32,), I32)
    args = (model, batch, cache, Spec((32, 64), I32), batch)
    compiled = compile_for("v6e", lambda model, *rest: model.step(*rest), *args, donate_argnums=2)

    kernels = kernels_in(compiled)
    for name in ("mla_attention", "project_heads", "split_k_matmul"):
        assert kernels[name] == 2
    for name in ("route", "dispatch", "gated_matmul", "combine"):
        assert kernels[name] == 1
    # The largest activations are the logits. No weight or cache is copied.
    assert max(copied_sizes(compiled)) <= 32 * 129280
    cache_bytes = sum(2 * leaf.size for leaf in jax.tree.leaves(cache))
    assert compiled.memory_analysis().alias_size_in_bytes == cache_bytes
