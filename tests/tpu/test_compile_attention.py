"""Compiles grouped-query attention after `write_cache`. See test_compile.py for how to run it."""

import re

import jax
import pytest
from flax import nnx
from jax import ShapeDtypeStruct as Spec

import moe_jax as mj
from tests.tpu.cases import BF16, COMPRESSED, I32, OPS, OTHER_ATTENTION, PAGED, step_of
from tests.tpu.test_compile import TOPOLOGIES, compile_for, kernels_in, mesh_of

pytestmark = [pytest.mark.compile_tpu, pytest.mark.usefixtures("every_tpu_kernel")]


def assert_in_place(chip, op, step, cache, *args):
    """A copy of the keys or of the values would need more memory than this allows."""
    compiled = compile_for(chip, step, cache, *args, donate_argnums=0)
    sizes = [leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(cache)]
    assert op in kernels_in(compiled)
    assert compiled.memory_analysis().alias_size_in_bytes == sum(sizes)
    assert compiled.memory_analysis().temp_size_in_bytes < min(sizes) / 4
    return compiled


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("chip", TOPOLOGIES)
def test_decode_copies_no_cache(chip, op):
    assert_in_place(chip, op, *step_of(op))


@pytest.mark.parametrize(("chip", "op", "options"), OTHER_ATTENTION)
def test_prefill_and_other_layouts_copy_no_cache(chip, op, options):
    assert_in_place(chip, op, *step_of(op, **options))


def test_granites_narrow_heads_are_neither_copied_nor_padded():
    with jax.sharding.use_abstract_mesh(mesh_of("v6e").abstract_mesh):
        layer = jax.eval_shape(
            lambda: mj.nn.Attention(1024, 16, num_kv_heads=8, param_dtype=BF16, rngs=nnx.Rngs(0))
        )
        cache = jax.eval_shape(lambda: layer.init_cache(4096, 64))
    assert cache.keys.shape == (4096, 64, 4, 128)

    def step(cache, layer, x, *sequences):
        return layer.step(x, cache, *sequences)

    args = Spec((8, 1024), BF16), Spec((8, 64), I32), Spec((8,), I32)
    assert_in_place("v6e", PAGED, step, cache, layer, *args)


@pytest.mark.lengthy
def test_nsa_decodes_with_its_kernels_and_moves_no_cache():
    """A page of 64 tokens has only 4 entries, and all the entries would fit VMEM."""
    sizes = {"num_kv_heads": 4, "head_dim": 192, "v_dim": 128, "param_dtype": BF16}
    with jax.sharding.use_abstract_mesh(mesh_of("v6e").abstract_mesh):
        layer = jax.eval_shape(lambda: mj.nn.NSA(2560, 64, **sizes, rngs=nnx.Rngs(0)))
        cache = jax.eval_shape(lambda: layer.init_cache(8192, 64))

    def step(cache, layer, x, *sequences):
        return layer.step(x, cache, *sequences)

    args = Spec((8, 2560), BF16), Spec((8, 1024), I32), Spec((8,), I32)
    compiled = assert_in_place("v6e", COMPRESSED, step, cache, layer, *args)
    assert {"nsa_compress", *OPS} <= set(kernels_in(compiled))
    assert not re.search(r"bf16\[16384,4,\S*S\(1\)", compiled.as_text())  # S(1) is VMEM
