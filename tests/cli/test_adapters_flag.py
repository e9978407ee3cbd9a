"""`--adapters`."""

import json

import chex
import pytest

import moe_jax as mj
from moe_jax.checkpoints import conversion, host_packing
from moe_jax.checkpoints.adapters.planning import AdaptedPlan
from moe_jax.cli import main
from moe_jax.models.evaluation import evaluate, windows_of
from moe_jax.text.encoder import TextEncoder
from tests.models.helpers import CHECKPOINTS, add_tokenizer, copy_of
from tests.models.test_hub import REPOSITORY, hub  # noqa: F401
from tests.models.test_merging import acting_weights, assert_act_alike, trained
from tests.models.test_peft import PEFT

TEXT = "the quick brown fox jumps over the lazy dog"


def test_a_plan_keeps_the_adapters_and_their_biases(tmp_path):
    mj.save_adapters(model := trained("deepseek_v3"), tmp_path / "file")
    plan = AdaptedPlan(CHECKPOINTS / "deepseek_v3", tmp_path / "file")
    chex.assert_trees_all_equal(plan.fill(), model)


@pytest.mark.slow
def test_generate_chat_and_perplexity_use_them(tmp_path, capsys, pipe):
    folder, model = add_tokenizer(copy_of("granitemoe", tmp_path)), trained("granitemoe")
    mj.save_adapters(model, tmp_path / "peft", format="peft")
    base = ["--model", str(folder), "--quantize=none"]
    flags = [*base, "--adapters", str(tmp_path / "peft")]

    def output(*arguments, stdin=b""):
        pipe(stdin)
        assert main(arguments) == 0
        return capsys.readouterr().out

    mj.load_adapters(model := mj.load(folder), tmp_path / "peft")
    engine = mj.Engine(model, max_batch=1)
    (wanted,) = engine.generate([engine.encode_chat("hi")], max_tokens=12, temperature=0.5, seed=1)
    sampling = ["--max-tokens=12", "--temperature=0.5", "--seed=1"]
    assert output("generate", "hi", *flags, *sampling) == f"{wanted.text}\n"
    assert output("chat", *flags, *sampling, stdin=b"hi\n") == f"{wanted.text}\n"
    assert output("generate", "hi", *base, *sampling) != f"{wanted.text}\n"

    scores = json.loads(output("perplexity", "-", "--json", *flags, stdin=TEXT.encode()))
    windows = windows_of(TextEncoder(model.config, "model").start(TEXT, None), 512)
    assert scores["perplexity"] == pytest.approx(evaluate(model, windows, None).perplexity)
    assert abs(scores["mean_kl"]) < 1e-6  # The float model has them too.


@pytest.mark.parametrize("name", ["deepseek_v3", "granitemoe"])
def test_quantize_merges_before_it_rounds(name, tmp_path, monkeypatch):
    monkeypatch.setattr(host_packing, "_PIECE_VALUES", 1)  # As a large matrix is read: in pieces.
    mj.save_adapters(model := trained(name), tmp_path / "file")
    arguments = [CHECKPOINTS / name, tmp_path / "out", "--adapters", tmp_path / "file"]
    assert main(["quantize", *map(str, arguments)]) == 0
    merged = mj.load(tmp_path / "out")
    assert_act_alike(acting_weights(merged), acting_weights(model), 0.007)
    chex.assert_trees_all_equal(merged.blocks[1].ffn.router, model.blocks[1].ffn.router)


@pytest.mark.slow
def test_quantize_merges_into_a_quantized_source_and_before_calibration(tmp_path):
    def quantize(source, *flags):
        adapters = ["--adapters", str(PEFT / "granitemoe"), "--overwrite"]
        assert main(["quantize", str(source), str(tmp_path / "out"), *adapters, *flags]) == 0
        return mj.load(tmp_path / "out")

    folder = add_tokenizer(copy_of("granitemoe", tmp_path))
    mj.save(model := mj.load(folder, quantize="int4", group_size=8), tmp_path / "int4")
    mj.load_adapters(model, PEFT / "granitemoe")
    assert_act_alike(acting_weights(quantize(tmp_path / "int4")), acting_weights(model), 0.007)

    (tmp_path / "text").write_text(text := TEXT * 13)
    mj.load_adapters(model := mj.load(folder), PEFT / "granitemoe")
    mj.nn.merge_adapters(model)
    mj.save(model, tmp_path / "merged")
    wanted = mj.load(tmp_path / "merged", quantize="int4", calibration=[text])
    actual = quantize(folder, "--calibration", str(tmp_path / "text"))
    assert_act_alike(acting_weights(actual), acting_weights(wanted))


@pytest.mark.parametrize("command", ["generate", "chat", "perplexity", "quantize"])
def test_a_mistake_is_found_before_any_weight_is_read(command, tmp_path, monkeypatch, capsys, pipe):
    monkeypatch.setattr(conversion, "on_one_device", lambda *_: pytest.fail("a weight was read"))
    folder = str(add_tokenizer(copy_of("granitemoe", tmp_path)))
    arguments = {"quantize": [folder, str(tmp_path / "out")], "chat": ["--model", folder]}
    for path, message in [("absent", "no adapter file"), ("deepseek_v3", "does not fit")]:
        pipe(TEXT.encode())
        given = arguments.get(command, ["-", "--model", folder])
        assert main([command, *given, "--adapters", str(PEFT / path)]) == 1
        assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_misfit_is_found_before_the_download(hub):  # noqa: F811
    hub.push(CHECKPOINTS / "granitemoe")
    with pytest.raises(ValueError, match="does not fit"):
        AdaptedPlan(REPOSITORY, PEFT / "deepseek_v3")
    assert hub.downloads == ["config.json"]
    assert AdaptedPlan(REPOSITORY, PEFT / "granitemoe").fill().blocks[0].ffn.up_adapter
