"""The layers follow the conventions of Flax and JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P
from jax.sharding import AxisType

import moe_jax as mj
from tests.ops.harness import assert_close, normal

LAYERS = {
    "Router": functools.partial(mj.nn.Router, 16, 4, 2),
    "MoE": functools.partial(mj.nn.MoE, 16, 6, 4, 2, num_shared=1, gated_shared=True),
    "Attention": functools.partial(mj.nn.Attention, 16, 2, qk_norm="head"),
    "MLA": functools.partial(
        mj.nn.MLA, 16, 2, q_rank=4, kv_rank=8, nope_dim=4, rope_dim=2, v_dim=6
    ),
}
each_layer = pytest.mark.parametrize("kind", LAYERS)
X = normal(0, 2, 3, 16)


def loss(layer, x):
    y = layer(x)
    return (getattr(y, "weights", y) ** 2).sum()


@each_layer
@pytest.mark.parametrize("implementation", ["reference", "xla"])
def test_implementation_reaches_every_op(kind, implementation):
    layer = LAYERS[kind](rngs=nnx.Rngs(0), implementation=implementation)
    choices = mj.explain(loss, layer, X)
    if hasattr(layer, "step"):
        choices += mj.explain(lambda x: layer.step(x, layer.init_cache(1, 4), [[0]], [1]), X[0, :1])
    assert {choice.implementation for choice in choices} == {implementation}


def test_an_unknown_implementation_is_refused_at_once():
    with pytest.raises(ValueError, match="implementation must be one of"):
        LAYERS["MoE"](rngs=nnx.Rngs(0), implementation="cuda")


@pytest.mark.parametrize(
    ("kind", "axis_type", "expected"),
    [
        ("MoE", AxisType.Auto, {"gate": P(None, None, "model"), "shared_gate": P(None, None)}),
        ("MLA", AxisType.Auto, {"w_uk": P(None, "model", None), "w_uv": P(None, None, "model")}),
        ("MoE", AxisType.Explicit, {"down": P(None, None, "model")}),
        ("MLA", AxisType.Explicit, {"w_uk": P(None, "model", None)}),
        ("Attention", AxisType.Explicit, {}),
    ],
)
def test_with_partitioning(kind, axis_type, expected):
    init = nnx.initializers.lecun_normal()
    wanted = jax.jit(loss)(LAYERS[kind](rngs=nnx.Rngs(0), kernel_init=init), X)
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (axis_type,), devices=jax.devices("cpu"))):
        annotated = nnx.with_partitioning(init, (None, "model"))
        layer = LAYERS[kind](rngs=nnx.Rngs(0), kernel_init=annotated)
        assert {
            name: getattr(layer, name).get_value().sharding.spec for name in expected
        } == expected
        assert_close(jax.jit(loss)(layer, X), wanted)


@pytest.mark.parametrize("kind", ["MoE", "MLA"])
def test_the_reference_has_forward_mode_and_second_derivatives(kind):
    plain = LAYERS[kind](rngs=nnx.Rngs(0), implementation="reference")
    gradient = jax.jit(jax.grad(functools.partial(loss, LAYERS[kind](rngs=nnx.Rngs(0)))))
    direction, step = normal(1, *X.shape), 1e-3

    @jax.jit
    def derivatives(x):
        return jax.jvp(jax.value_and_grad(functools.partial(loss, plain)), (x,), (direction,))[1]

    slope, curvature = derivatives(X)
    assert_close(slope, jnp.vdot(gradient(X), direction), 1e-4)
    difference = gradient(X + step * direction) - gradient(X - step * direction)
    assert_close(curvature, difference / (2 * step), 1e-2)


def test_export():
    def exported(**how):
        return jax.export.export(jax.jit(LAYERS["MoE"](rngs=nnx.Rngs(0), **how).__call__))(X)

    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(LAYERS["MoE"](rngs=nnx.Rngs(0)).__call__)(X)
        assert_close(exported(implementation="xla").call(X), expected)
        with pytest.raises(ValueError, match="pass implementation='xla'"):
            exported()
        with mj.tuning.override(mj.tuning.Entry("*", "*", "*", "xla")):
            np.testing.assert_allclose(exported().call(X), expected, atol=1e-5)
