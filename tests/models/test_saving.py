import json
import os
import resource
import shutil

import jax
import numpy as np
import pytest
import safetensors
from flax import nnx
from jax.sharding import Mesh

import moe_jax as mj
from moe_jax.checkpoints.loading import abstract_model
from moe_jax.checkpoints.saving import writer
from moe_jax.checkpoints.saving.compressed import choose_schemes
from moe_jax.checkpoints.saving.tensors import Outline
from moe_jax.parallel import Placement
from moe_jax.quant import QArray, to_layout
from moe_jax.quant.layouts import Format
from tests.models.helpers import (
    CHECKPOINTS,
    SAVED_TYPES,
    add_tokenizer,
    copy_of,
    edit_tensors,
    expected,
    forward,
    loaded,
    relative_error,
)

INT4 = {"quantize": "int4", "group_size": 8}


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def tensors_of(folder):
    shards = (safetensors.deserialize(path.read_bytes()) for path in folder.glob("*.safetensors"))
    return {name: tensor for shard in shards for name, tensor in shard}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def saved(model, folder, **options):
    mj.save(model, folder, **options)
    return folder


def map_quantized(function, model):
    def is_quantized(value):
        return isinstance(value, QArray)

    return jax.tree.map(
        lambda v: function(v) if is_quantized(v) else v, model, is_leaf=is_quantized
    )


def assert_same_weights(actual, wanted):
    def described(model):
        leaves = jax.tree.leaves(model, is_leaf=lambda value: isinstance(value, QArray))
        formats = [(v.format, v.layout) for v in leaves if isinstance(v, QArray)]
        return formats, [(a.dtype, a.shape, a.tobytes()) for a in jax.tree.leaves(model)]

    assert described(actual) == described(wanted)


@pytest.mark.parametrize("name", ["granitemoe", "deepseek_v3"])
def test_a_quantized_model_reloads_bit_for_bit(name, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 8_000)
    model = loaded(name, **INT4)
    again = mj.load(saved(model, tmp_path))
    assert_same_weights(again, model)
    assert again.config == model.config and again.dtype == model.dtype
    shards = (safetensors.deserialize(path.read_bytes()) for path in tmp_path.glob("*.safetensors"))
    sizes = [sum(len(tensor["data"]) for _, tensor in shard) for shard in shards]
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert len(sizes) > 1 and max(sizes) <= 8_000 and sum(sizes) == index["metadata"]["total_size"]


@pytest.mark.parametrize("name", sorted(set(SAVED_TYPES) - {"kimi_k25"}))  # It has a vision tower.
def test_a_float_model_gives_back_the_tensors_that_transformers_wrote(name, tmp_path):
    assert tensors_of(saved(loaded(name), tmp_path)) == tensors_of(CHECKPOINTS / name)
    assert mj.load(tmp_path).config == loaded(name).config
    assert config_of(tmp_path)["moe_jax_format_version"] == 2
    assert "quantization_config" not in config_of(tmp_path)


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_opens_whole_and_is_written_as_the_newest(version, tmp_path):
    """`make_version_2.py` says what the folders hold. They must never be written again."""
    folder, newest = CHECKPOINTS / f"version_{version}", CHECKPOINTS / "version_2"
    model = mj.load(folder)
    tokens, logits = expected("version_1")
    # Another CPU may round an activation to the next code.
    assert relative_error(forward(model, tokens), logits) < 1e-2
    assert tensors_of(saved(model, tmp_path)) == tensors_of(newest)
    assert config_of(tmp_path)["quantization_config"] == config_of(newest)["quantization_config"]


def test_a_later_version_is_refused(tmp_path):
    with pytest.raises(ValueError, match="is 3, but this moe-jax reads only up to 2; upgrade"):
        mj.load(copy_of("version_2", tmp_path, moe_jax_format_version=3))


def test_scales_are_as_narrow_as_the_model_and_are_never_rounded(tmp_path):
    name = "model.layers.1.mlp.experts.5.up_proj.weight_scale"
    narrow = saved(loaded("deepseek_v3", **INT4, dtype="bfloat16"), tmp_path / "narrow")
    wide = saved(loaded("deepseek_v3", **INT4), tmp_path / "wide")
    assert [tensors_of(folder)[name]["dtype"] for folder in (narrow, wide)] == ["BF16", "F32"]
    edit_tensors(wide, lambda tensors: tensors.update({name: tensors[name] * np.float32(1.001)}))
    with pytest.raises(ValueError, match="has scales that are not bfloat16"):
        mj.load(wide)


def test_a_short_last_group_is_stored_in_smaller_ones_that_must_agree(tmp_path):
    saved(loaded("deepseek_v3", **INT4), tmp_path)
    name = "model.layers.1.mlp.experts.5.down_proj.weight_scale"  # For 12 inputs, in groups of 8.
    scales = np.frombuffer(tensors_of(tmp_path)[name]["data"], "<f4").reshape(24, 3)
    assert (scales[:, 0] == scales[:, 1]).all() and (scales[:, 1] != scales[:, 2]).all()
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: scales * np.float32([1, 2, 1])}))
    with pytest.raises(ValueError, match=f"{name} has different scales within one of the groups"):
        mj.load(tmp_path)


def test_v2_lites_width_is_stored_in_groups_of_64():
    rows = Format("int8", -1, 128)
    dense, expert = "model.layers.0.mlp.down_proj", "model.layers.1.mlp.experts.0.down_proj"
    shapes = {dense: (2048, 10944), expert: (2048, 1408)}
    schemes = choose_schemes({name: Outline(shape, format=rows) for name, shape in shapes.items()})
    assert (schemes[dense].columns, schemes[expert].columns) == (64, 128)
    assert schemes[dense].format == rows


def test_int4_is_stored_as_the_format_says(tmp_path):
    model = loaded("deepseek_v3", **INT4)
    tensors, name = tensors_of(saved(model, tmp_path)), "model.layers.1.mlp.experts.5.down_proj"
    packed, scales = tensors[f"{name}.weight_packed"], tensors[f"{name}.weight_scale"]
    assert (packed["dtype"], packed["shape"]) == ("I32", [24, 2])
    words = np.frombuffer(packed["data"], "<u4").reshape(24, 2, 1)
    nibbles = ((words >> 4 * np.arange(8)) & 15).reshape(24, 16)
    down = model.blocks[1].ffn.down.get_value()
    codes, wanted_scales = jax.device_get(jax.jit(lambda q: (q.codes, q.scales))(down))
    np.testing.assert_array_equal(nibbles[:, :12] - 8, codes[5].T)
    assert not nibbles[:, 12:].any()
    assert scales["data"] == wanted_scales[5].T[:, [0, 0, 1]].tobytes()
    assert np.frombuffer(tensors[f"{name}.weight_shape"]["data"], "<i8").tolist() == [24, 12]


@pytest.mark.parametrize("layout", ["hopper", "tpu", "xla_gpu", "plain"])
def test_the_bytes_do_not_depend_on_the_layout(layout, tmp_path):
    model = loaded("granitemoe", quantize="int4")
    repacked = jax.jit(lambda m: map_quantized(lambda q: to_layout(q, layout), m))(model)
    assert files_of(saved(repacked, tmp_path / "a")) == files_of(saved(model, tmp_path / "b"))


@pytest.mark.lengthy
@pytest.mark.parametrize(("name", "options"), [("granitemoe", INT4), ("deepseek_v2", {})])
def test_the_bytes_do_not_depend_on_the_mesh(name, options, tmp_path):
    model = loaded(name, **options)
    experts = list(range(model.config.moes[0].num_experts))
    table = np.array([[*experts[:1:-1], -1], [1, -1, 0, *experts[4:]]])
    placements = [Placement.from_table(table, len(experts))] * len(model.config.moes)
    mesh = Mesh(np.array(jax.devices()[1::-1]), ("expert",))
    split = mj.load(CHECKPOINTS / name, mesh=mesh, placements=placements, **options)
    with jax.set_mesh(mesh):
        mj.save(split, tmp_path / "a")
    assert files_of(tmp_path / "a") == files_of(saved(model, tmp_path / "b"))


def test_the_tokenizer_comes_along_even_if_its_folder_has_gone_but_code_does_not(tmp_path):
    source = add_tokenizer(copy_of("deepseek_v2", tmp_path, auto_map={"AutoModel": "code.Model"}))
    (source / "tokenizer_config.json").write_text('{"auto_map": {}, "bos_token": "<|start|>"}')
    (source / "chat_template.jinja").write_text("{{ messages }}")
    (source / "code.py").write_text("")
    model, before = mj.load(source), files_of(source)
    shutil.rmtree(source)
    after = files_of(saved(model, tmp_path / "first"))
    assert after == files_of(saved(model, tmp_path / "second"))
    assert after.keys() == before.keys() - {"code.py", "expected.npz"}
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert after[name] == before[name]
    assert json.loads(after["tokenizer_config.json"]) == {"bos_token": "<|start|>"}
    assert "auto_map" not in json.loads(after["config.json"])


@pytest.mark.parametrize("path", [".", "../link"])
def test_a_trained_model_replaces_the_one_it_came_from(path, tmp_path, monkeypatch):
    folder = copy_of("deepseek_v3", tmp_path)
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.chdir(folder)
    trained = jax.tree.map(lambda a: np.asarray(a) + 1, mj.load(path))
    mj.save(trained, path, overwrite=True)
    assert_same_weights(mj.load(path), trained)
    written = {"config.json", "generation_config.json", "model.safetensors"}
    assert set(os.listdir()) == written | {"expected.npz"} and (tmp_path / "link").is_symlink()


def test_a_first_save_follows_the_umask(tmp_path):
    previous = os.umask(0o027)
    try:
        mj.save(loaded("deepseek_v2"), tmp_path)
    finally:
        os.umask(previous)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o640}


def test_running_out_of_room_changes_nothing(tmp_path):
    model, folder = loaded("deepseek_v2"), tmp_path
    before, limits = files_of(saved(model, folder)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            mj.save(model, folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_of(folder) == before


def test_what_cannot_be_saved_whole_is_refused(tmp_path):
    def changed(change):
        model = nnx.clone(loaded("deepseek_v2"))
        change(model)
        return model

    wider = nnx.Param(np.zeros((24, 99), np.float32))
    for model, message in [
        (changed(lambda m: setattr(m.norm, "gain", nnx.Param(np.ones(1)))), r"norm\.gain"),
        (changed(lambda m: setattr(m.head, "kernel", wider)), r"lm_head\.weight has shape"),
        (jax.eval_shape(lambda: loaded("deepseek_v2")), "no values"),
        (abstract_model("tiny"), "no values"),
        ("tiny", "from moe_jax.load"),
    ]:
        with pytest.raises(ValueError, match=message):
            mj.save(model, tmp_path / "saved")
    assert not os.listdir(tmp_path)


def test_a_tied_head_is_stored_once_where_transformers_cannot_read_it(tmp_path):
    model = loaded("granitemoe", quantize="int8")
    for _ in range(2):  # The second replaces the first.
        assert "model.embed_tokens.weight" not in tensors_of(saved(model, tmp_path))
    again = mj.load(tmp_path)
    assert again.embedding is None
    assert_same_weights(again, model)
