"""The Flax layers, as parts of a user's own model."""

import dataclasses
import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from moe_jax.nn.rotary import Rotary
from tests.nn.helpers import normal, numpy_init

HIDDEN = 12
call = jax.jit(lambda layer, x, **options: layer(x, **options))


@functools.cache
def attention_layer(kind):
    common = {"rngs": nnx.Rngs(0), "kernel_init": numpy_init}
    if kind == "Attention":
        return mj.nn.Attention(HIDDEN, 4, num_kv_heads=2, head_dim=6, **common)
    return mj.nn.MLA(HIDDEN, 3, q_rank=5, kv_rank=7, nope_dim=3, rope_dim=4, v_dim=5, **common)


@functools.cache
def moe_layer():
    return mj.nn.MoE(HIDDEN, 5, 6, 2, num_shared=1, scale=2.5, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(("interleaved", "sine_at"), [(True, 1), (False, 2)])
def test_rotary_pairing(interleaved, sine_at):
    wanted = np.zeros(4, np.float32)
    wanted[[0, sine_at]] = np.cos(1), np.sin(1)
    turned = jax.jit(Rotary(4, 1e4, interleaved))(np.eye(1, 4)[None], np.ones(1, int))
    chex.assert_trees_all_close(turned[0, 0], wanted, atol=1e-6)


@pytest.mark.parametrize("kind", ["MLA", "Attention"])
def test_packed_segments_equal_separate_sequences_and_the_cached_step(kind):
    layer, x = attention_layer(kind), normal(2, 5, HIDDEN)
    separate = call(layer, x).reshape(10, HIDDEN)
    segments, positions = np.divmod(np.arange(10)[None], 5)
    packed = call(layer, x.reshape(1, 10, HIDDEN), positions=positions, segment_ids=segments)
    chex.assert_trees_all_close(packed[0], separate, atol=1e-5)

    table, lens = np.array([[3, 0], [1, 2]]), np.array([5, 5])
    step = jax.jit(lambda layer, x, cache: layer.step(x, cache, table, lens, q_lens=lens))
    stepped, _ = step(layer, x.reshape(10, HIDDEN), layer.init_cache(4, 3))
    chex.assert_trees_all_close(stepped, separate, atol=1e-5)


def test_the_mla_cache_holds_only_latent_and_rope():
    cache = attention_layer("MLA").init_cache(2, 8)
    assert [leaf.shape for leaf in jax.tree.leaves(cache)] == [(2, 8, 7), (2, 8, 4)]


def test_mla_steps_the_same_over_the_padded_rope_cache_of_a_tpu():
    layer, x = attention_layer("MLA"), normal(2, 5, HIDDEN)
    cache = dataclasses.replace(layer.init_cache(2, 5), rope=jnp.zeros((2, 5, 128)))
    table, lens = np.array([[1], [0]]), np.array([5, 5])
    y, _ = jax.jit(layer.step)(x.reshape(10, HIDDEN), cache, table, lens, q_lens=lens)
    chex.assert_trees_all_close(y.reshape(x.shape), call(layer, x), atol=1e-5)


@pytest.mark.parametrize("kind", ["MLA", "Attention", "MoE"])
def test_every_parameters_gradient_matches_finite_differences(kind):
    layer = moe_layer() if kind == "MoE" else attention_layer(kind)
    x, target = normal(2, 2, 5, HIDDEN)

    @nnx.jit
    @nnx.value_and_grad
    def loss_and_grads(layer):
        return jnp.sum(layer(x) * target)

    graph, params, rest = nnx.split(layer, nnx.Param, ...)
    leaves, tree = jax.tree.flatten(params)
    for index, grad in enumerate(jax.tree.leaves(loss_and_grads(layer)[1])):
        norm, losses = np.linalg.norm(grad), []
        for distance in (1e-3, -1e-3):
            moved = list(leaves)
            moved[index] = jnp.asarray(
                np.asarray(moved[index]) + distance / norm * np.asarray(grad)
            )
            losses.append(loss_and_grads(nnx.merge(graph, tree.unflatten(moved), rest))[0])
        assert (losses[0] - losses[1]) / 2e-3 == pytest.approx(norm, rel=0.02)


def test_the_routing_bias_is_not_a_parameter():
    assert list(nnx.state(moe_layer(), nnx.Param)["router"]) == ["kernel"]
    assert "bias" in nnx.state(moe_layer())["router"]


@pytest.mark.parametrize(("normalize", "wanted"), [(True, 12.5), (False, 12.0)])
def test_the_scale_is_applied_once_and_not_to_the_shared_expert(normalize, wanted):
    """Chosen scores .2 and .6, scale 2.5, experts that give 1, a shared one that gives 10."""
    options = {
        "num_shared": 1,
        "scale": 2.5,
        "normalize": normalize,
        "kernel_init": nnx.initializers.ones,
    }
    layer = mj.nn.MoE(1, 1, 3, 2, rngs=nnx.Rngs(0), **options)
    scores, silu_of_one = np.array([[0.2, 0.1, 0.6]]), 1 / (1 + np.exp(-1))
    layer.router.kernel[...] = np.log(scores / (1 - scores))
    layer.down[...] /= silu_of_one
    layer.shared.down.kernel[...] *= 10 / silu_of_one
    assert call(layer, np.ones((1, 1), np.float32)).item() == pytest.approx(wanted, rel=1e-5)


def test_masked_tokens_reach_no_expert_no_output_and_no_gradient():
    layer, x = moe_layer(), normal(2, 5, HIDDEN)
    mask = np.arange(5) < np.array([[5], [2]])

    def loss(layer):
        y, routing = layer(np.where(mask[..., None], x, np.nan), mask=mask, return_routing=True)
        return y.sum(), (y, routing)

    grads, (y, routing) = nnx.jit(nnx.grad(loss, has_aux=True))(layer)
    chex.assert_tree_all_finite(grads)
    chex.assert_trees_all_close(y, np.where(mask[..., None], call(layer, x), 0), atol=1e-5)
    chex.assert_shape([routing.experts, routing.scores], [(2, 5, 2), (2, 5, 6)])
    assert np.array_equal(routing.experts >= 0, np.stack([mask, mask], axis=-1))


def test_dtype_sets_the_computation_and_param_dtype_the_weights():
    def build_and_call():
        options = {"dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
        layers = [mj.nn.MoE(8, 4, 4, 2, **options), mj.nn.MLA(8, 2, **options)]
        layers.append(mj.nn.Attention(8, 2, **options))
        return layers, [layer(jnp.ones((1, 3, 8))) for layer in layers]

    layers, outputs = jax.eval_shape(build_and_call)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(layers)} == {"float32"}
    assert {output.dtype.name for output in outputs} == {"bfloat16"}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda rngs: mj.nn.Router(8, 4, 5, rngs=rngs), "top_k"),
        (lambda rngs: mj.nn.MoE(8, 4, 6, 2, num_groups=4, rngs=rngs), "num_groups"),
        (lambda rngs: mj.nn.MoE(8, 0, 4, 2, rngs=rngs), "width must be a positive integer, got 0"),
        (lambda rngs: mj.nn.Attention(8, 4, num_kv_heads=3, rngs=rngs), "num_kv_heads=3"),
        (lambda rngs: mj.nn.MLA(8, 2, rope_dim=5, rngs=rngs), "must be even, got 5"),
        (lambda _: moe_layer()(normal(2, 5)), "x must have shape [..., 12], got (2, 5)"),
        (lambda _: moe_layer()(np.ones((2, 12), np.int32)), "floating-point dtype, got int32"),
        (lambda _: moe_layer()(normal(2, 12), mask=np.ones(3)), "mask must have shape (2,)"),
        (lambda _: attention_layer("MLA")(normal(2, 12)), "x must have shape [B, T, 12]"),
        (lambda _: attention_layer("MLA")(normal(1, 2, 12), positions=[0]), "positions must"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        make(nnx.Rngs(0))


@pytest.mark.parametrize("kind", ["Attention", "MLA"])
def test_a_call_or_a_step_may_have_no_tokens(kind):
    layer, lens = attention_layer(kind), np.zeros(1, np.int32)
    cache = layer.init_cache(2, 4)
    y, after = layer.step(normal(0, HIDDEN), cache, lens[:, None], lens, q_lens=lens)
    assert y.shape == (0, HIDDEN)
    chex.assert_trees_all_equal(after, cache)
    for shape in [(0, 3, HIDDEN), (2, 0, HIDDEN)]:
        assert layer(normal(*shape)).shape == shape
