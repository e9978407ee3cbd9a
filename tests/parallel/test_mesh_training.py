"""Models on a mesh that has an axis "data", and batches split under a model that has no mesh."""

import functools
import re

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import moe_jax as mj
from moe_jax.checkpoints.loading import abstract_model
from tests.models.helpers import CHECKPOINTS, expected, loaded, relative_error
from tests.models.test_saving import files_of, saved
from tests.parallel.test_sharded_model import generated, mesh_of

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
BOTH = ("data", "expert")
TOKENS = np.random.default_rng(0).integers(67, size=(4, 9), dtype=np.int32)
MASK = np.arange(9) < np.array([[9], [4], [0], [7]])
small = functools.partial(loaded, "deepseek_v3", num_layers=2)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@functools.partial(jax.jit, static_argnames="wrt")  # nnx.jit would move shared models to a mesh.
def gradients(model, tokens, mask, wrt=nnx.Param):
    def objective(model):
        loss, routings = model.loss(tokens, mask=mask, return_routing=True)
        return loss + mj.nn.balance_loss(routings)

    return nnx.value_and_grad(objective, argnums=nnx.DiffState(0, wrt))(model)


@functools.cache
def one_devices_gradients():
    return gradients(small(), TOKENS, MASK)


def assert_close(actual, wanted):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(wanted), strict=True):
        if np.shape(ours) != np.shape(theirs):  # The last device has room for more experts.
            ours, spare = np.split(np.asarray(ours), [len(theirs)])
            assert not spare.any()
        assert relative_error(ours, theirs) < 1e-5


def split_batch(mesh, spec=jax.P("data")):  # noqa: B008
    return jax.device_put((TOKENS, MASK), jax.NamedSharding(mesh, spec))


@pytest.mark.parametrize(
    ("shape", "names", "kind"),
    [
        ((2, 2), BOTH, EXPLICIT),
        slow((2, 2), BOTH, AUTO),
        slow((1, 3), BOTH, EXPLICIT),  # Neither the batch nor the experts divide by 3.
    ],
)
def test_gradients_equal_one_devices(shape, names, kind):
    mesh = mesh_of(shape, names, kind)
    model = small(mesh=mesh, remat=kind == AUTO)
    actual = gradients(model, *split_batch(mesh))
    assert_close(actual, one_devices_gradients())
    for ffn in (model.blocks[-1].ffn, actual[1].blocks[len(model.blocks) - 1].ffn):
        gate = ffn.gate.get_value()
        assert gate.sharding.shard_shape(gate.shape)[0] == len(gate) // shape[1]


@pytest.mark.slow
@pytest.mark.parametrize("spec", [jax.P("data"), jax.P(None, "data")])
def test_a_batch_on_explicit_axes_under_a_model_without_a_mesh(spec):
    mesh, model = mesh_of((2 if spec[0] else 3,), ("data",), EXPLICIT), small()
    batch = split_batch(mesh, spec)
    if spec[0]:  # A TPU could not split the kernels otherwise.
        assert "shard_map" in str(jax.make_jaxpr(lambda tokens: model(tokens))(batch[0]))
    assert_close(gradients(model, *batch), one_devices_gradients())


@pytest.mark.slow
def test_the_loss_of_a_model_whose_vocabulary_is_split():
    model = small(mesh=mesh_of((2,), kind=EXPLICIT))
    loss, grads = gradients(model, TOKENS, MASK)
    wanted_loss, wanted = one_devices_gradients()
    assert_close((loss, grads.embedding), (wanted_loss, wanted.embedding))


@pytest.mark.slow
def test_adapters_on_quantized_weights(tmp_path):
    single, split = (
        mj.load(CHECKPOINTS / "granitemoe", quantize="int8", num_layers=1, mesh=mesh)
        for mesh in (None, mesh_of((2, 2), BOTH, EXPLICIT))
    )
    for model in (single, split):
        mj.nn.add_adapters(model, 2, dense=True, rngs=nnx.Rngs(0))
    for _, factor in nnx.to_flat_state(nnx.state(single, nnx.LoRAParam)):
        factor.set_value(np.asarray(factor[...]) + 0.05)
    mj.nn.save_adapters(single, tmp_path / "single")
    mj.nn.load_adapters(split, tmp_path / "single")
    assert split.blocks[0].ffn.up_adapter.a[...].sharding.spec[0] == "expert"
    assert_close(*(gradients(model, TOKENS, MASK, nnx.LoRAParam) for model in (split, single)))
    mj.nn.save_adapters(split, tmp_path / "split")
    mj.nn.load_adapters(again := nnx.clone(single), tmp_path / "split")
    assert_close(nnx.state(again, nnx.LoRAParam), nnx.state(single, nnx.LoRAParam))
    assert generated(split) == generated(single)


def test_adapters_need_the_experts_in_order():
    model = mj.load(CHECKPOINTS / "deepseek_v3", mesh=mesh_of((1, 3), BOTH))
    with pytest.raises(ValueError, match="divide evenly"):
        mj.nn.add_adapters(model, 2, rngs=nnx.Rngs(0))


@pytest.mark.slow
def test_each_device_multiplies_only_its_own_tokens_with_its_kernels():
    def compiled(mesh):
        model = abstract_model("tiny", dtype="float32", mesh=mesh)
        return jax.jit(jax.grad(type(model).loss, allow_int=True)).lower(model, tokens).compile()

    tokens = np.zeros((16, 256), np.int32)
    single, split = compiled(None), compiled(mesh_of((2, 2), BOTH))
    program = split.as_text()
    assert "all-to-all" in program and "moe_jax_moe_ffn" in program
    gathered = re.findall(r"= \w+\[([\d,]+)\]\S* all-gather", program)
    assert set(gathered) == {"2048,2"}  # The routing of two devices' tokens.
    temporaries = [each.memory_analysis().temp_size_in_bytes for each in (split, single)]
    assert temporaries[0] < 0.4 * temporaries[1]


@pytest.mark.parametrize("mesh", [((2, 2), BOTH), ((2,), ("data",)), ((2,), ("expert",))])
def test_a_new_model_is_the_same_on_any_mesh(mesh, tmp_path):
    config = CHECKPOINTS / "granitemoe"
    single, split = mj.init(config), mj.init(config, mesh=mesh_of(*mesh))
    assert files_of(saved(single, tmp_path / "a")) == files_of(saved(split, tmp_path / "b"))


@pytest.mark.slow
def test_replicas_serve_and_count_loads():
    (tokens, logits), single = expected("deepseek_v3"), loaded("deepseek_v3")
    loads = single.expert_loads(tokens)
    placements = [mj.parallel.Placement.balanced(load, 2, num_redundant=2) for load in loads]
    mesh = mesh_of((2, 2), BOTH)
    model = mj.load(CHECKPOINTS / "deepseek_v3", mesh=mesh, placements=placements)
    assert relative_error(model(tokens), logits) < 1e-5
    np.testing.assert_array_equal(model.expert_loads(tokens), loads)
    assert generated(model) == generated(single)
