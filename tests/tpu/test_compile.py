"""Compiles the kernels with the real Mosaic compiler, at real sizes, with no TPU.

libtpu queries a cloud metadata address by default. So install `jax[tpu]` in a virtual environment
of its own, and give it no network:

    JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 unshare -rn pytest -m compile_tpu tests/tpu
"""

import collections
import dataclasses
import functools
import math
import os
import re
import socket

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import ShapeDtypeStruct as Spec
from jax.experimental import topologies

import moe_jax as mj
from tests.models.helpers import deepseek_v3_in_two_layers

pytestmark = [pytest.mark.compile_tpu, pytest.mark.usefixtures("every_tpu_kernel")]
BF16, F32, I32 = jnp.bfloat16, jnp.float32, jnp.int32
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


def weight(shape, kind, group=None):
    if not isinstance(kind, str):
        return Spec(shape, kind)
    quantize = functools.partial(mj.quantize, kind=kind, axis=-2, group_size=group)
    return jax.eval_shape(lambda w: mj.pack(quantize(w), device_kind="TPU"), Spec(shape, F32))


@dataclasses.dataclass(frozen=True)
class Sizes:
    hidden: int
    width: int
    experts: int
    top_k: int
    heads: int


V3 = Sizes(7168, 2048, 32, 8, 128)  # the experts of one chip in eight
LITE = Sizes(2048, 1408, 64, 6, 16)
GLM = Sizes(2048, 1536, 64, 4, 20)


def moe_ffn(m, tokens, kind, group=None):
    activation_group = 128 if group and kind != "fp8" else None
    routing = mj.Routing(Spec((tokens, m.top_k), I32), Spec((tokens, m.top_k), F32))
    up = weight((m.experts, m.hidden, m.width), kind, group)
    down = weight((m.experts, m.width, m.hidden), kind, group)
    kernels = {"gated_matmul", "grouped_matmul", "combine"}
    return (
        functools.partial(mj.moe_ffn, activation_group=activation_group),
        (Spec((tokens, m.hidden), BF16), routing, up, up, down),
        kernels | {"dispatch"} if kind in ("int8", "int4") else kernels,
    )


def moe_ffn_with_only_up_padded():
    m = Sizes(128, 200, 2, 2, 1)
    fn, (x, routing, gate, _, down), kernels = moe_ffn(m, 4, BF16)
    return fn, (x, routing, gate, weight(gate.shape, "fp8"), down), kernels


def combine(m, tokens):
    slots = (tokens, m.top_k)
    dispatch = mj.Dispatch(None, None, Spec(slots, I32))
    y = Spec((tokens * m.top_k, m.hidden), BF16)
    return mj.combine, (y, dispatch, Spec(slots, F32)), {"combine"}


def matmul(tokens, shape, kind, group=None, activation_group=None, dtype=BF16):
    fn = functools.partial(mj.matmul, activation_group=activation_group)
    return fn, (Spec((tokens, shape[0]), dtype), weight(shape, kind, group)), {"grouped_matmul"}


def mla(m, sequences, max_q_len, page_size, tokens=None, dtype=BF16):
    def attend(*args):
        return mj.mla_attention(*args[:-1], q_lens=args[-1], scale=0.1, max_q_len=max_q_len)

    pages = 4096 // page_size
    queries = [Spec((tokens or sequences * max_q_len, m.heads, n), dtype) for n in (512, 64)]
    caches = [Spec((sequences * pages, page_size, n), dtype) for n in (512, 64)]
    lens = Spec((sequences,), I32)
    return attend, (*queries, *caches, Spec((sequences, pages), I32), lens, lens), {"mla_attention"}


def post_projection(m, tokens, kind, group=None, value=128):
    w_o = weight((m.heads * value, m.hidden), kind, group)
    return (
        functools.partial(mj.post_projection, activation_group=group),
        (Spec((tokens, m.heads, 512), BF16), Spec((m.heads, 512, value), BF16), w_o),
        {"project_heads", "split_k_matmul" if tokens <= 64 else "grouped_matmul"},
    )


def route(tokens, experts, top_k, **rule):
    def choose(logits, bias):
        return mj.route(logits, top_k, bias=bias, **rule)

    return choose, (Spec((tokens, experts), F32), Spec((experts,), F32)), {"route"}


CASES = {
    "v3 int8 decode": lambda: moe_ffn(V3, 16, "int8", 128),
    "v3 int4 decode": lambda: moe_ffn(V3, 16, "int4", 32),
    "v3 int8 per channel prefill": lambda: moe_ffn(V3, 1040, "int8"),
    "lite int8 prefill": lambda: moe_ffn(LITE, 512, "int8", 128),
    "lite bf16 decode": lambda: moe_ffn(LITE, 1, BF16),
    "v3 mla decode": lambda: mla(V3, 48, 1, 4096),
    "v3 mla prefill": lambda: mla(V3, 8, 1024, 128, tokens=1024),
    "lite mla decode": lambda: mla(LITE, 128, 1, 64),
    "glm mla two queries": lambda: mla(GLM, 16, 2, 64),
    "v3 post decode": lambda: post_projection(V3, 32, "int8"),
    "lite post decode": lambda: post_projection(LITE, 4, "int8", 128),
    "v3 route": lambda: route(4096, 256, 8, num_groups=8, top_groups=4),
    "lite route": lambda: route(32, 64, 6, scoring="softmax", normalize=False),
}


ODD = Sizes(72, 40, 5, 2, 3)
RARER = {
    "v3 int4 product prefill": lambda: matmul(1024, (2048, 7168), "int4", 32, 128),
    "v3 fp8 product": lambda: matmul(32, (18432, 7168), "fp8", 128),
    "lite odd product": lambda: matmul(13, (10944, 2048), "int8", 128, 128),
    "glm post prefill": lambda: post_projection(GLM, 512, "int8", 128, value=256),
    "one value": lambda: matmul(1, (1, 1), F32, dtype=F32),
    "odd int4 product": lambda: matmul(45, (1203, 130), "int4", 16, 64),
    "odd experts": lambda: moe_ffn(dataclasses.replace(ODD, hidden=384), 23, "int8"),
    "only up padded": moe_ffn_with_only_up_padded,
    "odd combine": lambda: combine(ODD, 23),
    "odd heads": lambda: mla(ODD, 3, 5, 48, dtype=F32),
    "odd values": lambda: post_projection(ODD, 70, "int8", value=12),
    "odd groups": lambda: route(3, 160, 6, num_groups=8, top_groups=3, group_score="max"),
}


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


@pytest.mark.parametrize("width", [192, 128])  # XLA stores the first with tokens along the lanes.
@pytest.mark.parametrize("chip", TOPOLOGIES)
def test_compression_compiles_and_does_not_copy_its_input(chip, width):
    args = Spec((65536, 4, width), BF16), Spec((32, 4), F32), Spec((8,), I32)
    compiled = compile_for(chip, functools.partial(mj.nsa_compress, stride=16), *args)
    assert set(kernels_in(compiled)) == {"nsa_compress"}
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
