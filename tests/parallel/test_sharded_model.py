import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import moe_jax as mj
from moe_jax.checkpoints.checkpoint import Checkpoint
from moe_jax.checkpoints.loading import abstract_model
from tests.models.helpers import CHECKPOINTS, expected, forward, loaded, relative_error


def mesh_of(shape=(8,), names=("expert",), kind=AxisType.Auto):
    devices = jax.devices("cpu")[: np.prod(shape)]
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=devices)


def generated(model):
    completions = mj.Engine(model).generate([[5, 3, 9], [7] * 9], max_tokens=5, stop_at_eos=False)
    return [completion.tokens for completion in completions]


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        ("deepseek_v3", ((8,), ("expert",))),
        ("deepseek_v2", ((3,), ("x",), AxisType.Explicit)),  # Nothing divides by 3.
        ("granitemoe", ((2, 2), ("data", "expert"), AxisType.Explicit)),
    ],
)
def test_logits_and_tokens_equal_one_device(name, mesh):
    model = loaded(name, mesh=mesh_of(*mesh))
    tokens, logits = expected(name)
    assert relative_error(model(tokens), logits) < 1e-5
    assert generated(model) == generated(loaded(name))
    tokens[0, -1] = model.config.vocab_size
    assert np.isnan(model(tokens)[0, -1]).all()


def test_quantized_weights_get_the_same_codes_on_any_mesh():
    options = {"quantize": "int4", "group_size": 16}
    model = loaded("deepseek_v3", mesh=mesh_of((2, 4), ("host", "chip")), **options)
    tokens, _ = expected("deepseek_v3")
    assert relative_error(model(tokens), forward(loaded("deepseek_v3", **options), tokens)) < 1e-5


def test_fused_experts_are_read_once_and_a_matrix_at_a_time(monkeypatch):
    sizes, read = [], Checkpoint.read

    def counted(self, name, shape, rows):
        values = read(self, name, shape, rows)
        sizes.extend([values.size] if len(shape) == 3 else [])
        return values

    monkeypatch.setattr(Checkpoint, "read", counted)
    mesh = mesh_of((2, 2), ("data", "expert"), AxisType.Explicit)
    config = mj.load(CHECKPOINTS / "granitemoe", mesh=mesh, num_layers=1).config
    assert sizes == [config.hidden * config.moes[0].width] * (3 * config.moes[0].num_experts)


def test_replicas_placed_from_measured_loads():
    tokens, logits = expected("deepseek_v3")
    even = loaded("deepseek_v3", mesh=mesh_of())
    loads = np.asarray(even.expert_loads(tokens))
    assert (loads.sum(axis=1) == tokens.size * even.config.moes[0].top_k).all()
    np.testing.assert_array_equal(
        loads, jax.jit(type(even).expert_loads)(loaded("deepseek_v3"), tokens)
    )
    placements = [mj.parallel.Placement.balanced(load, 8, num_redundant=8) for load in loads]
    model = mj.load(CHECKPOINTS / "deepseek_v3", mesh=mesh_of(), placements=placements)
    assert relative_error(model(tokens), logits) < 1e-5


def test_every_token_picks_the_first_experts():
    tokens, _ = expected("deepseek_v3")
    models = [nnx.clone(loaded("deepseek_v3", **options)) for options in ({"mesh": mesh_of()}, {})]
    for model in models:
        bias = model.blocks[-1].ffn.router.bias
        bias.set_value(bias[...] - 10 * np.arange(len(bias[...]), dtype=np.float32))
    assert relative_error(models[0](tokens), forward(models[1], tokens)) < 1e-5


def test_gradients_equal_one_device():
    tokens, logits = expected("deepseek_v2")
    gradient = nnx.jit(nnx.grad(lambda model: jnp.sum(model(tokens) * logits)))
    single = gradient(loaded("deepseek_v2"))
    split = gradient(loaded("deepseek_v2", mesh=mesh_of((3,), ("x",), AxisType.Explicit)))
    last = len(single["blocks"]) - 1
    for path in [
        ("embedding",),
        ("blocks", 0, "attention", "w_uk"),
        ("blocks", 0, "attention", "kv_norm", "scale"),
        ("blocks", last, "ffn", "router", "kernel"),
        ("blocks", last, "ffn", "gate"),
    ]:
        wanted, actual = (
            np.asarray(functools.reduce(lambda state, key: state[key], path, grads).get_value())
            for grads in (single, split)
        )
        assert relative_error(actual[: len(wanted)], wanted) < 1e-4
        assert not actual[len(wanted) :].any()


def test_the_step_moves_only_activations_and_keeps_its_kernels():
    model = abstract_model("deepseek-v2-lite", quantize="int8", num_layers=2, mesh=mesh_of())
    cache = jax.eval_shape(lambda: model.init_cache(4, 16))
    step = jax.jit(lambda model, cache, ids: model.step(ids, cache, ids[:, None], ids))
    compiled = step.lower(model, cache, np.zeros(2, np.int32)).compile()
    program = compiled.as_text()
    moved = re.findall(r"= (.*?) (?:all-\S+|collective-\S+|reduce-scatter)\(", program)
    assert {shape.partition("{")[0] for shape in moved} == {"f32[2,2048]", "f32[2,102400]"}
    assert "moe_jax_moe_ffn" in program
    whole = abstract_model("deepseek-v2-lite", quantize="int8", num_layers=2)
    total = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(whole))
    assert compiled.memory_analysis().argument_size_in_bytes < 1.05 * total / 8


def test_bad_setups_are_named():
    four = mj.parallel.Placement.even(8, 4)
    for options, cause in [
        ({"mesh": jax.devices()}, "mesh must be"),
        ({"placements": [four]}, "without mesh"),
        ({"mesh": mesh_of(), "placements": four}, "one for each of 1 layers"),
        ({"mesh": mesh_of(), "placements": [four]}, "on 4 workers"),
    ]:
        with pytest.raises(ValueError, match=cause):
            mj.load("tiny", random_weights=True, **options)
