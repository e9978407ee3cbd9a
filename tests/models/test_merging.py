"""`merge_adapters`."""

import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from moe_jax.nn import adapter_merging
from moe_jax.nn.adapter_sites import Site, routing_biases, sites_of
from moe_jax.nn.basic import Adapter
from tests.models.helpers import expected, forward, loaded, relative_error
from tests.models.test_saving import assert_same_weights


def trained(name, dense=True, **options):
    """A small checkpoint with random adapters, and with other routing biases."""
    model, rng = nnx.clone(loaded(name, **options)), np.random.default_rng(0)
    for site in list(sites_of(model)):
        if dense or isinstance(site.owner, mj.nn.MoE):
            a, b = (rng.normal(0, 0.15, shape).astype("f") for shape in site.factor_shapes(2))
            site.attach(Adapter(jnp.asarray(a), jnp.asarray(b), 1.5))
    for _, bias in routing_biases(model):
        bias.set_value(jnp.asarray(rng.normal(0, 0.3, bias.shape).astype("f")))
    return model


def as_float(weight):
    return np.float64(mj.dequantize(weight) if isinstance(weight, mj.QArray) else weight)


def acting_weights(model):
    """What each matrix amounts to, with its adapter if it has one."""
    return {
        s.name: as_float(s.weight.get_value())
        + (s.adapter.scale * np.float64(s.adapter.a[...]) @ s.adapter.b[...] if s.adapter else 0)
        for s in sites_of(model)
    }


def assert_act_alike(actual, wanted, tolerance=1e-6):
    assert max(jax.tree.leaves(jax.tree.map(relative_error, actual, wanted))) < tolerance


def count_adapters(model):
    return sum(site.adapter is not None for site in sites_of(model))


@pytest.mark.slow
def test_an_engine_gives_the_same_tokens_after_merging():
    model, (tokens, _) = trained("deepseek_v3"), expected("deepseek_v3")
    engine, logits = mj.Engine(model), forward(model, tokens)
    (before,) = engine.generate([[2, 3, 4]], max_tokens=6)
    mj.nn.merge_adapters(model)
    assert relative_error(forward(model, tokens), logits) < 1e-5
    assert engine.generate([[2, 3, 4]], max_tokens=6)[0].tokens == before.tokens


def test_a_quantized_matrix_becomes_float_in_the_models_dtype_and_saves(tmp_path):
    model = trained("granitemoe", dense=False, quantize="int4", dtype="float16")
    wanted, attention = acting_weights(model), model.blocks[0].attention.qkv.kernel
    mj.nn.merge_adapters(model)
    assert_act_alike(acting_weights(model), wanted, 2**-11)
    gate = model.blocks[0].ffn.gate
    assert (type(gate), gate.dtype, count_adapters(model)) == (nnx.Param, jnp.float16, 0)
    assert model.blocks[0].attention.qkv.kernel is attention
    mj.save(model, tmp_path)
    assert_same_weights(mj.load(tmp_path), model)


@pytest.mark.parametrize("quantize", ["int4", pytest.param("int8", marks=pytest.mark.slow)])
def test_it_quantizes_and_packs_as_load_does(quantize, tmp_path):
    floats, model = trained("granitemoe"), trained("granitemoe")
    mj.nn.merge_adapters(floats)
    mj.save(floats, tmp_path)
    mj.nn.merge_adapters(model, quantize=quantize)
    chex.assert_trees_all_equal(model.blocks, mj.load(tmp_path, quantize=quantize).blocks)


@pytest.mark.slow
def test_a_layers_experts_change_precision_together_and_keep_their_groups():
    layer = trained("granitemoe", quantize="int4", group_size=8).blocks[0].ffn
    del layer.gate_adapter, layer.up_adapter
    same, wider, wanted = nnx.clone(layer), nnx.clone(layer), acting_weights(layer)
    gate = same.gate
    mj.nn.merge_adapters(same, quantize="int4")
    assert same.gate is gate and same.down.get_value().format == gate.get_value().format
    mj.nn.merge_adapters(wider, quantize="int8")
    assert {site.weight.get_value().format.kind for site in sites_of(wider)} == {"int8"}
    assert_act_alike(acting_weights(wider), wanted, 0.01)
    mj.nn.merge_adapters(layer)
    assert {site.weight.dtype for site in sites_of(layer)} == {np.dtype("float32")}


@pytest.mark.parametrize("step", ["computing", "replacing"])
def test_an_interrupted_merge_keeps_the_function_and_can_be_finished(step, monkeypatch):
    target, name = (adapter_merging, "_sum") if step == "computing" else (Site, "attach")
    model, original, calls = trained("granitemoe"), getattr(target, name), iter(range(10**6))
    wanted, count = acting_weights(model), count_adapters(model)

    def interrupted(*arguments):
        if next(calls) == (25 if step == "computing" else 6):
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(target, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        mj.nn.merge_adapters(model)
    assert 0 < count_adapters(model) < count
    assert_act_alike(acting_weights(model), wanted)
    mj.nn.merge_adapters(model)
    assert count_adapters(model) == 0
    assert_act_alike(acting_weights(model), wanted)


def test_old_weights_are_let_go_on_the_way(monkeypatch):
    model = jax.tree.map(lambda leaf: jnp.asarray(np.array(leaf)), trained("granitemoe"))
    old, alive = [weakref.ref(site.weight.get_value()) for site in sites_of(model)], []
    replace = adapter_merging._replace

    def counting(*arguments):
        alive.append(sum(ref() is not None for ref in old))
        replace(*arguments)

    monkeypatch.setattr(adapter_merging, "_replace", counting)
    mj.nn.merge_adapters(model)
    assert alive == [10, 7, 6, 5, 2, 1]


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_weights_stay_on_their_devices(quantize):
    mesh = jax.make_mesh((2,), ("expert",), devices=jax.devices()[:2])
    layer = jax.device_put(trained("granitemoe").blocks[0].ffn, jax.NamedSharding(mesh, jax.P()))
    split, wanted = jax.NamedSharding(mesh, jax.P("expert")), trained("granitemoe").blocks[0].ffn
    layer.gate.set_value(jax.device_put(layer.gate[...], split))
    mj.nn.merge_adapters(wanted, quantize=quantize)
    with jax.set_mesh(mesh):
        mj.nn.merge_adapters(layer, quantize=quantize)
    chex.assert_trees_all_equal(jax.device_get(layer), jax.device_get(wanted))
    assert all(x.sharding.is_equivalent_to(split, x.ndim) for x in jax.tree.leaves(layer.gate))
    assert all(x.devices() == set(mesh.devices) for x in jax.tree.leaves(layer))


def test_what_cannot_be_merged():
    diverged, huge = trained("granitemoe"), trained("granitemoe", quantize="int4", dtype="float16")
    factor = diverged.blocks[0].attention.out.adapter.b
    factor.set_value(np.full(factor.shape, np.nan, np.float32))
    huge.blocks[1].ffn.up_adapter.scale = 1e9
    for call, message in [
        (lambda: mj.nn.merge_adapters(diverged), "blocks.0.attention.out.adapter holds NaN"),
        (lambda: mj.nn.merge_adapters(huge), "blocks.1.ffn.up_adapter gives NaN or Inf in float16"),
        (lambda: mj.nn.merge_adapters(huge, quantize="fp8"), "quantize must be None or one of"),
        (lambda: mj.nn.merge_adapters(loaded("granitemoe")), "no adapters to merge"),
        (lambda: nnx.jit(mj.nn.merge_adapters)(huge), "outside jit"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert count_adapters(diverged) == count_adapters(huge) == 10


def test_a_quantized_matrix_becomes_the_parameters_dtype():
    model = trained("granitemoe", quantize="int8", dtype="bfloat16", param_dtype="float32")
    mj.nn.merge_adapters(model)
    assert {site.weight.dtype.name for site in sites_of(model)} == {"float32"}
