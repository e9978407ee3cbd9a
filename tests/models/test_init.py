"""New models, float32 parameters under bfloat16, rematerialization, and the model's loss."""

import itertools
import re

import chex
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

import moe_jax as mj
from tests.models.helpers import (
    CHECKPOINTS,
    add_tokenizer,
    copy_of,
    expected,
    forward,
    loaded,
    relative_error,
)

TOKENS = expected("deepseek_v3")[0]


@pytest.mark.parametrize("name", ["deepseek_v3", "granitemoe", "qwen2_moe"])
def test_weights_are_independent_and_as_large_as_the_config_says(name, tmp_path):
    mj.save(mj.init(copy_of(name, tmp_path, initializer_range=0.5)), tmp_path / "saved")
    matrices = []
    for key, tensor in load_file(tmp_path / "saved/model.safetensors").items():
        assert tensor.dtype == np.float32
        if tensor.ndim == 1:
            assert (tensor == ("norm" in key)).all(), key
        else:
            matrices.append(tensor.ravel())
    values = np.concatenate(matrices)
    assert abs(values.std() - 0.5) < 0.01 and abs(values.mean()) < 0.01
    assert len(np.unique(values)) > 0.99 * len(values)


def test_the_seed_decides_the_weights():
    first, again, other = (mj.init(CHECKPOINTS / "deepseek_v3", seed=seed) for seed in (3, 3, 4))
    chex.assert_trees_all_equal(first, again)
    assert relative_error(first.embedding[...], other.embedding[...]) > 1


def test_a_tokenizer_beside_the_config_is_kept(tmp_path):
    folder = add_tokenizer(copy_of("deepseek_v3", tmp_path))
    (folder / "config.json").rename(folder / "mine.json")
    model = mj.init(folder / "mine.json")
    mj.save(model, tmp_path / "saved")
    for each in (model, mj.load(tmp_path / "saved")):
        assert mj.Engine(each).encode("ab") == [0, 2, 3]


def test_the_arithmetic_is_the_configs_or_bfloat16_and_the_parameters_are_float32(tmp_path):
    assert mj.init(CHECKPOINTS / "deepseek_v3").dtype == "float32"
    model = mj.init(copy_of("deepseek_v3", tmp_path, dtype=...))
    assert model.dtype == "bfloat16"
    assert {leaf.dtype.name for leaf in jax.tree.leaves(model)} == {"float32"}
    cache = jax.eval_shape(lambda: model.init_cache(1, 4))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(cache)} == {"bfloat16"}
    mj.save(model, tmp_path / "saved")
    assert mj.load(tmp_path / "saved").head.kernel.dtype == "bfloat16"
    reopened = mj.load(tmp_path / "saved", param_dtype="float32")
    assert reopened.dtype == "bfloat16"
    chex.assert_trees_all_equal(nnx.state(reopened), nnx.state(model))


@pytest.mark.slow
def test_a_small_step_moves_every_parameter_under_bfloat16(tmp_path):
    model = mj.init(copy_of("granitemoe", tmp_path, num_hidden_layers=1), dtype="bfloat16")
    before = jax.tree.map(np.array, nnx.state(model, nnx.Param))

    @nnx.jit
    def step(model):
        optimizer = nnx.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param)
        optimizer.update(model, nnx.grad(lambda model: model.loss(TOKENS))(model))

    step(model)
    moved = jax.tree.map(lambda a, b: (a != b).any(), before, nnx.state(model, nnx.Param))
    assert all(jax.tree.leaves(moved))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v3", "granitemoe"])
def test_transformers_opens_a_new_model(name, tmp_path):
    transformers, torch = map(pytest.importorskip, ("transformers", "torch"))
    model = mj.init(copy_of(name, tmp_path, initializer_range=0.2))
    mj.save(model, tmp_path / "saved")
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "saved", output_loading_info=True
    )
    assert not any(report.values()), report
    with torch.no_grad():
        wanted = theirs(torch.tensor(TOKENS), labels=torch.tensor(TOKENS).long())
    assert relative_error(forward(model, TOKENS), wanted.logits) < 1e-5
    assert relative_error(jax.jit(type(model).loss)(model, TOKENS), wanted.loss) < 1e-5


def test_the_loss_counts_only_predictions_within_a_text():
    model, (tokens, logits) = loaded("granitemoe"), expected("granitemoe")
    # Padding, the starts of both texts, and padding.
    row = np.concatenate([[-9], tokens[0, :5], tokens[1, :4], [-9]])[None]
    options = {
        "mask": row >= 0,
        "segment_ids": np.array([0] * 6 + [1] * 5),
        "positions": np.array([0, *range(5), *range(5)]),
        "loss_mask": (np.arange(11) != 2)[None],
    }
    surprise = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
    wanted = np.mean([*surprise[0, 1:4], *surprise[1, :3]])
    loss = jax.jit(type(model).loss)
    assert relative_error(loss(model, row, **options), wanted) < 1e-5
    assert loss(model, row, **options | {"loss_mask": row < -9}) == 0


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_recomputed_loss_has_the_gradients_of_the_logits_with_a_tied_head(quantize):
    def from_logits(model):
        logits = model(TOKENS)[:, :-1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[:, 1:]).mean()

    options = {"num_layers": 1, "quantize": quantize}
    wanted = nnx.jit(nnx.grad(from_logits))(loaded("granitemoe", **options))
    model = loaded("granitemoe", remat=True, **options)
    actual = nnx.jit(nnx.grad(lambda model: model.loss(TOKENS)))(model)
    assert model.config.tied_head
    assert max(jax.tree.leaves(jax.tree.map(relative_error, actual, wanted))) < 1e-5


def test_remat_keeps_little_more_than_each_layers_input():
    model, tokens = nnx.clone(loaded("deepseek_v3")), np.zeros((8, 64), np.int32)

    def kept(remat):
        model.remat = remat
        residuals = jax.eval_shape(lambda model: jax.vjp(lambda m: m(tokens), model)[1], model)
        return sum(leaf.size for leaf in jax.tree.leaves(residuals))

    assert kept(True) < kept(False) / 4


def test_bad_arguments_are_named(tmp_path):
    calls = [
        ({"config": {"model_type": "olmoe"}}, "config must be a name or a path, got dict"),
        ({"config": "none"}, "not a folder, a shipped config"),
        ({"config": copy_of("olmoe", tmp_path, initializer_range=-1)}, "initializer_range must"),
        ({"param_dtype": "int8"}, "param_dtype must be one of"),
        ({"remat": "no"}, "remat must be one of"),
    ]
    seeds = (({"seed": seed}, "seed must be an integer") for seed in (-1, 0.5, None))
    for options, message in itertools.chain(calls, seeds):
        with pytest.raises(ValueError, match=re.escape(message)):
            mj.init(**{"config": "tiny"} | options)
    with pytest.raises(ValueError, match="loss_mask must have shape"):
        loaded("granitemoe").loss(TOKENS, loss_mask=[True])
