"""Which checkpoints, and which of their files, a save replaces."""

import json
import os

import jax
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.checkpoints.saving import writer
from tests.models.helpers import add_tokenizer, copy_of, edit_tensors, loaded
from tests.models.test_saving import INT4, assert_same_weights, files_of, saved

V2 = "deepseek_v2"


def assert_needs_overwrite(model, folder, reason):
    before = files_of(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "tensors", lambda *_: pytest.fail("weights were fetched"))
        with pytest.raises(ValueError, match=f"{reason}.* overwrite=True"):
            mj.save(model, folder)
    assert files_of(folder) == before
    assert_same_weights(mj.load(saved(model, folder, overwrite=True)), model)


def test_a_training_loop_replaces_its_own_save(tmp_path):
    model = loaded(V2)
    for _ in range(2):
        model = jax.tree.map(lambda a: np.asarray(a) + 1, model)
        assert_same_weights(mj.load(saved(model, tmp_path)), model)


@pytest.mark.parametrize("name", ["version_1", "version_2"])
def test_a_quantized_save_of_any_version_is_replaced(name, tmp_path):
    folder = copy_of(name, tmp_path)
    assert_same_weights(mj.load(saved(mj.load(folder), folder)), loaded(name))


def test_a_publishers_checkpoint_is_kept_even_from_its_own_model(tmp_path):
    assert_needs_overwrite(loaded(V2), copy_of(V2, tmp_path), "moe-jax did not write it")


@pytest.mark.parametrize(
    ("earlier", "later", "reason"),
    [
        ({}, {"num_layers": 1, "quantize": "int4"}, "num_hidden_layers is 2, not 1"),
        ({}, {"quantize": "int8"}, "is float32, not int8 in groups of 32"),
        ({}, {"dtype": "bfloat16"}, "is float32, not bfloat16"),
        ({"quantize": "int8"}, {}, "is int8 in groups of 32 with bfloat16 scales, not float32"),
        ({"quantize": "int8"}, {"quantize": "int4"}, "not int4 in groups of 32"),
        (
            INT4,
            {"quantize": "int4"},
            "in groups of 8 with bfloat16 scales, not int8 in groups of 32",
        ),
    ],
)
def test_other_layers_or_precision(earlier, later, reason, tmp_path):
    assert_needs_overwrite(loaded(V2, **later), saved(loaded(V2, **earlier), tmp_path), reason)


def test_another_model_of_the_same_shapes(tmp_path):
    other = mj.load(copy_of(V2, tmp_path, routed_scaling_factor=7.0))
    assert_needs_overwrite(other, saved(loaded(V2), tmp_path / "saved"), "routed_scaling_factor")


def test_tensors_that_were_added_to_a_save(tmp_path):
    mtp = {"model.layers.2.enorm.weight": np.ones(1, np.float32)}
    edit_tensors(saved(loaded(V2), tmp_path), lambda tensors: tensors.update(mtp))
    assert_needs_overwrite(loaded(V2), tmp_path, r"enorm\.weight in model\.safetensors would be")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_damaged_save(name, tmp_path):
    os.truncate(saved(loaded(V2), tmp_path) / name, 100)
    assert_needs_overwrite(loaded(V2), tmp_path, name)


def test_an_earlier_saves_tokenizer_goes_with_it(tmp_path):
    folder = saved(mj.load(add_tokenizer(copy_of(V2, tmp_path))), tmp_path / "saved")
    assert files_of(saved(loaded(V2), folder)) == files_of(saved(loaded(V2), tmp_path / "new"))


def test_a_tokenizer_added_by_hand_stays_until_overwritten(tmp_path):
    plain = files_of(saved(loaded(V2), tmp_path))
    with_tokenizer = files_of(add_tokenizer(tmp_path))
    assert files_of(saved(loaded(V2), tmp_path)) == with_tokenizer
    assert files_of(saved(loaded(V2), tmp_path, overwrite=True)) == plain


def test_a_template_added_by_hand_is_neither_lost_nor_given_to_another_tokenizer(tmp_path):
    folder = saved(mj.load(add_tokenizer(copy_of(V2, tmp_path))), tmp_path / "saved")
    (folder / "chat_template.jinja").write_text("mine")
    before = files_of(folder)
    with pytest.raises(ValueError, match=r"chat_template\.jinja is in the way"):
        mj.save(loaded(V2), folder)
    assert files_of(folder) == before


def test_version_1_does_not_say_whose_its_tokenizer_is(tmp_path):
    folder = add_tokenizer(copy_of("version_1", tmp_path))
    assert_needs_overwrite(loaded("version_1"), folder, r"tokenizer\.json, which this model lacks")
    assert "tokenizer.json" not in os.listdir(folder)


def test_the_list_of_saved_files_cannot_remove_others(tmp_path):
    path = saved(loaded(V2), tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"moe_jax_files": ["README.md"]}))
    (tmp_path / "README.md").write_text("mine")
    assert files_of(saved(loaded(V2), tmp_path))["README.md"] == b"mine"
