import pytest

from moe_jax.checkpoints.saving import writer
from moe_jax.cli import main
from tests.models.helpers import CHECKPOINTS, add_tokenizer, copy_of, loaded
from tests.models.test_quantized_checkpoints import QUANTIZED
from tests.models.test_quantized_checkpoints import loaded as loaded_quantized
from tests.models.test_saving import INT4, files_of, saved, tensors_of


def quantize(source, folder, *flags):
    return main(["quantize", "--quantize=int4", "--group-size=8", str(source), str(folder), *flags])


def test_it_writes_what_save_does(tmp_path):
    wanted = saved(loaded("granitemoe", **INT4), tmp_path / "wanted")
    assert quantize(CHECKPOINTS / "granitemoe", tmp_path / "copy") == 0
    assert files_of(tmp_path / "copy") == files_of(wanted)
    assert quantize(source := copy_of("granitemoe", tmp_path), source, "--overwrite") == 0
    assert tensors_of(source) == tensors_of(wanted)


def test_tensors_get_the_publishers_names_whatever_the_source_called_them(tmp_path):
    assert main(["quantize", str(QUANTIZED / "granite"), str(tmp_path / "copy")]) == 0
    wanted = saved(loaded_quantized("granite"), tmp_path / "wanted")
    assert files_of(tmp_path / "copy") == files_of(wanted)


@pytest.mark.parametrize("holds", ["the source", "the same copy"])
def test_any_checkpoint_is_refused_before_the_model_is_read(holds, tmp_path, monkeypatch, capsys):
    source = folder = copy_of("granitemoe", tmp_path)
    if holds == "the same copy":
        folder = saved(loaded("granitemoe", **INT4), tmp_path / "copy")
    before = files_of(folder)
    monkeypatch.setattr(writer, "LoadPlan", lambda *_, **__: pytest.fail("the model was read"))
    assert quantize(source, folder) == 1
    assert "--overwrite" in capsys.readouterr().err and files_of(folder) == before


def test_a_revision_is_passed_on(tmp_path, monkeypatch, capsys):
    def reading(name, *, revision, **_):
        raise ValueError(f"asked for {name} at {revision}")

    monkeypatch.setattr(writer, "LoadPlan", reading)
    assert quantize("owner/model", tmp_path, "--revision=v2") == 1
    assert "asked for owner/model at v2" in capsys.readouterr().err


def test_the_multi_token_prediction_layer_is_kept_and_loaded_on_request(tmp_path, capsys):
    source = CHECKPOINTS / "version_2_mtp"
    assert quantize(source, tmp_path / "with", "--mtp") == quantize(source, tmp_path / "plain") == 0
    kept, plain = (tensors_of(tmp_path / name).keys() for name in ("with", "plain"))
    assert "model.layers.1.eh_proj.weight" in kept - plain
    line = add_tokenizer(tmp_path / "plain"), "--speculate=mtp", "--raw", "hi"
    assert main(["generate", "--model", *map(str, line)]) == 1
    assert "no multi-token-prediction layer" in capsys.readouterr().err
