"""If every workload passes, `moe-jax tune` unlocks every kernel that a model would use."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import moe_jax as mj
from moe_jax.checkpoints.loading import abstract_model
from moe_jax.measure.trial import OpTrial
from moe_jax.measure.winners import winners
from moe_jax.measure.workloads import ACCELERATOR
from moe_jax.ops.backends import pallas_unavailable

pytestmark = [
    pytest.mark.pallas,
    pytest.mark.essential,
    pytest.mark.skipif(bool(pallas_unavailable()), reason="jax is too old"),
]
CHIPS = [pytest.param("NVIDIA H20", id="hopper"), pytest.param("TPU v6 lite", id="tpu")]
MODELS = [
    ("deepseek-v3", "int4"),
    ("deepseek-v3.2", None),
    ("deepseek-v2", "int8"),
    ("deepseek-v2-lite", None),
    ("kimi-k2", "int8"),
    ("glm-4.7-flash", None),
    ("glm-4.7-flash", "int8"),
    ("granite-3.1-1b-a400m", "int4"),
]
# Sequences, tokens, page size, and whether a latent cache is int8.
STEPS = [(1, 1, 64, False), (32, 32, 16, True), (128, 128, 64, True), (4, 2048, 16, False)]


@functools.cache
def tuned(chip):
    planned = [
        result
        for name, case in ACCELERATOR.items()
        for result in OpTrial(name, case, tune=False, device_kind=chip).planned
    ]
    seconds = {"xla": 2, "pallas": 1}
    passed = [
        dataclasses.replace(r, status="ok", seconds=seconds[r.implementation]) for r in planned
    ]
    return winners(passed, chip)


def on(chip):
    device = jax.sharding.AbstractDevice(chip, 1, "tpu" if chip.startswith("TPU") else "gpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def locked(chip, fn, *args):
    choices = [c for c in mj.explain(fn, *args, device_kind=chip) if c.regime is not None]
    assert {"matmul", "route"} <= {choice.op for choice in choices}
    return {(c.op, c.regime, c.form) for c in choices if c.implementation != "pallas"}


def integers(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


@pytest.mark.parametrize(("name", "quantize"), MODELS)
@pytest.mark.parametrize("chip", CHIPS)
def test_inference(chip, name, quantize):
    entries = tuned(chip)
    with mj.tuning.override(*entries):
        model = abstract_model(name, quantize=quantize, num_layers=4, device_kind=chip)
        for sequences, tokens, page_size, is_int8 in STEPS:
            kind = "int8" if is_int8 and "granite" not in name else None
            with on(chip):
                cache = jax.eval_shape(
                    functools.partial(model.init_cache, 4096, page_size, quantize=kind)
                )
            lens = integers(sequences)
            args = integers(tokens), cache, integers(sequences, 128), lens
            q_lens = None if tokens == sequences else lens
            assert not locked(chip, lambda m, q, *xs: m.step(*xs, q_lens=q), model, q_lens, *args)


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize("chip", CHIPS)
def test_training_with_adapters(chip, quantize):
    def forward(model, tokens):
        mj.nn.add_adapters(model, rank=16, rngs=nnx.Rngs(0))
        return model(tokens)

    entries = tuned(chip)
    with mj.tuning.override(*entries):
        model = abstract_model(
            "deepseek-v2-lite", quantize=quantize, num_layers=2, device_kind=chip
        )
        for tokens in (4, 512, 4096):
            assert not locked(chip, forward, model, integers(1, tokens))


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("chip", CHIPS)
def test_gradients(chip, quantize):
    """Of all weights, or of adapters on quantized ones."""

    def gradients(model, tokens):
        if quantize:
            mj.nn.add_adapters(model, rank=16, rngs=nnx.Rngs(0))
        return nnx.grad(lambda model: model(tokens).sum())(model)

    with mj.tuning.override(*tuned(chip)):
        model = abstract_model(
            "deepseek-v2-lite", quantize=quantize, num_layers=2, device_kind=chip
        )
        assert not locked(chip, gradients, model, integers(1, 4096))
        choices = mj.explain(gradients, model, integers(1, 4096), device_kind=chip)
    in_kernels = {choice.op for choice in choices if choice.implementation == "pallas"}
    assert in_kernels >= {"transposed_matmul", "moe_ffn_keeping", "moe_ffn_backward"}
    assert quantize or "weight_gradient" in in_kernels
