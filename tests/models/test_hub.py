"""What is downloaded from a hub, from which commit, and what then loads offline."""

import json
import os
import shutil
import subprocess
import sys
import threading

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download
from safetensors.numpy import load_file, save_file

import moe_jax as mj
from moe_jax.checkpoints.loading import LoadPlan, abstract_model, model_config
from moe_jax.checkpoints.locate import shipped_configs
from moe_jax.models import memory
from tests.models.fake_hub import REPOSITORY, FakeHub
from tests.models.helpers import add_tokenizer, copy_of, expected, forward, relative_error

INDEX = "model.safetensors.index.json"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with FakeHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        files = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        # Older releases keep a copy of it.
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", files, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def sharded(folder, edit=lambda _: None):
    """With a shard for each layer."""
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    edit(tensors)
    shard_of = {n: f"{n.split('.')[2] if '.layers.' in n else 'ends'}.safetensors" for n in tensors}
    for shard in set(shard_of.values()):
        save_file({n: t for n, t in tensors.items() if shard_of[n] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": shard_of}))
    return folder


def version(parent, number, **changes):
    """One shard has a part of a predictor. The logits grow with `number`."""

    def edit(tensors):
        tensors["model.norm.weight"] *= number
        tensors["model.layers.2.enorm.weight"] = tensors["model.norm.weight"].copy()

    folder = copy_of("deepseek_v2", parent / str(number), note=number, **changes)
    sharded(add_tokenizer(folder), edit)
    for name in ("modeling.py", "pytorch_model.bin", "results.json"):
        (folder / name).write_text(name)
    return folder


def number_of(config):
    return json.loads(config.files["config.json"])["note"]


def number_opened(**options):
    return number_of(LoadPlan(REPOSITORY, **options).model.config)


def shards(hub):
    return sorted(
        name[: -len(".safetensors")] for name in hub.downloads if name.endswith("tensors")
    )


def test_only_what_is_read_is_downloaded(hub, tmp_path):
    hub.push(version(tmp_path, 1))
    abstract_model(REPOSITORY)
    assert hub.downloads == ["config.json"]
    config = model_config(REPOSITORY)
    small = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
    assert set(hub.downloads) == set(config.files) == small
    LoadPlan(REPOSITORY, num_layers=1)
    assert shards(hub) == ["0", "ends"]
    model = mj.load(REPOSITORY)
    assert shards(hub) == ["0", "1", "ends"] and len(hub.downloads) == len(small) + 4
    assert model.config == config and model.config.files == config.files


def test_the_prediction_layer_is_downloaded_only_if_wanted_and_whole(hub, tmp_path):
    hub.push(version(tmp_path, 1))
    with pytest.raises(ValueError, match="has no multi-token-prediction layer"):
        LoadPlan(REPOSITORY, mtp=True)
    assert not shards(hub)
    hub.push(sharded(copy_of("version_2_mtp", tmp_path)))
    LoadPlan(REPOSITORY)
    assert shards(hub) == ["0", "ends"]
    LoadPlan(REPOSITORY, mtp=True)
    assert shards(hub) == ["0", "1", "ends"]


def test_all_files_come_from_one_commit(hub, tmp_path):
    hub.push(version(tmp_path, 1))
    newer = version(tmp_path, 2)
    hub.after_download = lambda _: hub.push(newer)
    model, (tokens, logits) = mj.load(REPOSITORY), expected("deepseek_v2")
    assert number_of(model.config) == 1
    assert relative_error(forward(model, tokens), logits) < 1e-5


def test_a_revision_is_a_name_or_a_commit_online_and_offline(hub, tmp_path):
    first = hub.push(version(tmp_path, 1))
    hub.push(version(tmp_path, 2), "tag")
    hub.push(version(tmp_path, 3))
    with pytest.raises(ValueError, match="owner/model has no revision 'other'"):
        mj.load(REPOSITORY, revision="other")
    assert number_of(model_config(REPOSITORY, revision="tag")) == 2
    for hub.is_down in (False, True):
        assert [number_opened(revision=revision) for revision in (None, first, "tag")] == [3, 1, 2]
    with pytest.raises(ValueError, match="cached at revision 'other'"):
        abstract_model(REPOSITORY, revision="other")


@pytest.mark.parametrize("is_switched_off", [False, True])
def test_a_cache_with_only_the_needed_files_loads_offline(is_switched_off, hub, tmp_path):
    """As transformers leaves it: the commit's listing is cached too, and names further files."""
    hub.push(version(tmp_path, 1))
    needed = ["config.json", INDEX, "[01]*", "ends*"]
    huggingface_hub.snapshot_download(REPOSITORY, allow_patterns=needed)
    hub.is_down, constants.HF_HUB_OFFLINE = True, is_switched_off
    assert number_opened() == 1


def test_only_a_whole_model_displaces_the_one_that_loads_offline(hub, tmp_path):
    hub.push(version(tmp_path, 1))
    LoadPlan(REPOSITORY)
    hub.push(version(tmp_path, 2, hidden_size=12))
    with pytest.raises(ValueError, match="has shape"):
        LoadPlan(REPOSITORY)
    hub.push(version(tmp_path, 3))
    abstract_model(REPOSITORY)
    assert number_of(model_config(REPOSITORY)) == 3
    assert number_opened(random_weights=True) == number_opened(num_layers=1) == 3
    hub.is_down = True
    assert number_opened() == 1
    hub.is_down = False
    LoadPlan(REPOSITORY)
    hub.is_down = True
    assert number_opened() == 3


def test_a_newer_config_that_another_program_fetched_does_not_hide_the_model(hub, tmp_path):
    hub.push(version(tmp_path, 1))
    LoadPlan(REPOSITORY)
    hub.push(version(tmp_path, 2))
    huggingface_hub.hf_hub_download(REPOSITORY, "config.json")
    hub.is_down = True
    assert number_opened() == 1


def test_a_process_that_has_imported_nothing_else_downloads_a_config(hub, tmp_path):
    hub.push(version(tmp_path, 1))
    code = f"from moe_jax.checkpoints.loading import model_config; model_config({REPOSITORY!r})"
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert "config.json" in hub.downloads


def test_the_first_layers_load_offline_and_a_missing_shard_is_named(hub, tmp_path):
    hub.push(version(tmp_path, 1))
    LoadPlan(REPOSITORY, num_layers=1)
    hub.is_down = True
    assert number_opened(num_layers=1) == 1
    with pytest.raises(ValueError, match=r"1\.safetensors, which holds tensor model\.layers\.1"):
        LoadPlan(REPOSITORY)


def test_a_snapshot_copied_without_its_blobs_is_explained(hub, tmp_path):
    hub.push(version(tmp_path, 1))
    copy = shutil.copytree(LoadPlan(REPOSITORY).model.folder, tmp_path / "copy", symlinks=True)
    with pytest.raises(ValueError, match=r"config\.json is a link to .*blobs.*cp -rL"):
        mj.load(copy)


def test_a_model_that_cannot_fit_is_not_downloaded(hub, tmp_path, monkeypatch):
    config = json.loads(shipped_configs()["deepseek-v3"].read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    folder = version(tmp_path, 1)
    (folder / "config.json").write_text(json.dumps(config))
    hub.push(folder)
    monkeypatch.setattr(memory, "free_bytes", lambda _: 10**11)
    with pytest.raises(ValueError, match=r"model does not fit in memory: it needs 69\d\.\d GB"):
        mj.load(REPOSITORY)
    assert not shards(hub)
