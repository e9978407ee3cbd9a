"""Standard input, the checkpoint's own settings, failures, and what is refused before loading."""

import json
from unittest import mock

import numpy as np
import pytest

import moe_jax as mj
from moe_jax.cli import main, text_files
from moe_jax.serving.intake import Intake
from tests.models.helpers import add_tokenizer, copy_of, edit_tensors
from tests.serving.helpers import ToyRunner


@pytest.fixture
def folder(tmp_path):
    return add_tokenizer(copy_of("granitemoe", tmp_path))


@pytest.fixture
def asked(monkeypatch):
    """The prompts and options that reach the engine, which runs a toy in the model's place."""
    calls, requests = [], Intake.requests

    def record(*arguments):
        made = requests(*arguments)
        calls.append((made[0].group.prompt, made[0].group.options))
        return made

    monkeypatch.setattr(Intake, "requests", record)
    monkeypatch.setattr(
        "moe_jax.serving.engine.runner_for", lambda model, *_: ToyRunner(model, 64, 512, 1)
    )
    return calls


def run(folder, *arguments):
    return main([*arguments, "--model", str(folder), "--quantize=none", "--layers=1"])


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"moe-jax {mj.__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "piped", "prompt"),
    [
        (["sum up:"], b"\xef\xbb\xbfa b\r\n", "sum up:\n\na b"),
        (["sum up:"], b"", "sum up:"),
        (["-"], b"a b\n", "a b"),
        ([], b"a b", "a b"),
        (["--input", "-"], b'"a b"\r\n', "a b"),
    ],
)
def test_standard_input_is_read(arguments, piped, prompt, folder, pipe, asked):
    pipe(piped)
    with mock.patch("moe_jax.text.Tokenizer.encode", return_value=[5]) as encode:
        assert run(folder, "generate", *arguments, "--raw", "--max-tokens=1") == 0
    assert (encode.call_args.args, len(asked)) == ((prompt,), 1)


def test_a_terminal_is_not_waited_for(monkeypatch):
    monkeypatch.setattr("sys.stdin", mock.Mock(spec=["isatty"]))
    assert text_files.read_prompt("hi") == "hi"
    with pytest.raises(ValueError, match="the prompt is empty"):
        text_files.read_prompt(None)


SAMPLED = {"do_sample": True, "temperature": 0.6, "top_p": 0.95}


@pytest.mark.parametrize(
    ("settings", "flags", "wanted"),
    [
        ({}, [], (0, None, 1, 637)),  # What the context has room for.
        ({"temperature": 0.6, "max_new_tokens": 7}, [], (0, None, 1, 7)),
        (SAMPLED, [], (0.6, 50, 0.95, 637)),
        (SAMPLED | {"top_k": 0}, ["--temperature=2"], (2, None, 0.95, 637)),
        (SAMPLED, ["--temperature=0", "--top-k=0", "--max-tokens=3"], (0, None, 0.95, 3)),
    ],
)
def test_flags_go_over_the_checkpoints_own_settings(settings, flags, wanted, folder, asked, capsys):
    settings = settings | {"typical_p": 0.9, "num_beams": 1}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    assert run(folder, "generate", "hi", "--raw", *flags) == 0
    ((_, options),) = asked
    assert tuple(map(options.get, ["temperature", "top_k", "top_p", "max_tokens"])) == wanted
    assert "generation_config.json: typical_p\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "piped", "missing", "message"),
    [
        (["generate", "hi"], b"", "tokenizer.json", "has no tokenizer.json"),
        (["chat"], b"", "tokenizer.json", "has no tokenizer.json"),
        (["perplexity", "-"], b"a b", "tokenizer.json", "has no tokenizer.json"),
        (["generate", "--input=-"], b'"a"', "tokenizer.json", "has no tokenizer.json"),
        (["generate", "hi", "--system=s"], b"", "tokenizer_config.json", "needs a chat template"),
        (["generate", "hi", "--max-tokens=640"], b"", None, "exceeds the model's context of 640"),
        (["generate"], b"a b " * 1000, None, "640"),
        (["generate"], b"a" * 2**20 + b"a", None, "longer than 1 MiB"),
        (["generate"], b"a\n\xe9", None, "standard input, line 2: not UTF-8"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_mistake_is_found_before_the_weights_are_asked_for(
    command, piped, missing, message, folder, pipe, monkeypatch, capsys
):
    monkeypatch.setattr(text_files, "_MAX_PROMPT_BYTES", 2**20)
    (folder / "model.safetensors").unlink()
    if missing:
        (folder / missing).unlink()
    pipe(piped)
    assert run(folder, *command) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_nan_is_an_error_and_no_answer(tmp_path, pipe, capsys):
    folder = add_tokenizer(copy_of("deepseek_v2", tmp_path))

    def spoil_z(tensors):
        tensors["model.embed_tokens.weight"][27, 0] = np.nan

    edit_tensors(folder, spoil_z)

    def outcome(piped, *arguments):
        pipe(piped)
        assert run(folder, *arguments) == 1
        out, err = capsys.readouterr()
        assert "NaN" in err
        return out

    assert outcome(b"", "generate", "z", "--max-tokens=1") == ""
    assert outcome(b"z\n", "chat", "--max-tokens=1").strip() == ""
    assert outcome(b"a z b", "perplexity", "-", "--json", "--no-kl", "--window=8") == ""
    out = outcome(b'"z"\n"a"', "generate", "--input=-", "--max-tokens=1", "--batch=1")
    failed, answered = map(json.loads, out.splitlines())
    assert (failed["finish_reason"], failed["tokens"]) == ("error", [])
    assert "NaN" in failed["error"]
    assert (len(answered["tokens"]), "error" in answered) == (1, False)
