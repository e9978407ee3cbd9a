"""The request options as flags, as fields of a file, and from generation_config.json."""

import json
from unittest import mock

import pytest

from moe_jax.cli import main
from moe_jax.serving import starting
from tests.models.helpers import add_tokenizer, copy_of
from tests.serving.helpers import ToyRunner, toy_completion


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "moe_jax.serving.engine.runner_for", lambda model, *_: ToyRunner(model, 64, 8, 1)
    )
    monkeypatch.setattr(starting.Loop, "compile_first_step", lambda *_: None)
    return add_tokenizer(copy_of("granitemoe", tmp_path))


@pytest.fixture
def run(folder, capsys):
    def run(*arguments, status=0):
        model = ["--model", str(folder), "--quantize=none", "--layers=1"]
        assert main(["generate", "--raw", *arguments, *model]) == status
        return capsys.readouterr()[status]

    return run


def test_flags_bias_stop_and_constrain_the_answer(run):
    flags = ['--logit-bias={"2": 50, "3": 100}', "--min-tokens=2", "--stop-token-ids=3"]
    assert run("hi", *flags, "--stop-token-ids=9") == "aab\n"
    assert run("hi", '--json-schema={"type": "null"}') == "null\n"
    assert run("hi", "--regex=(", status=1).count("\n") == 1


def test_several_completions_or_scores_are_json_lines(run):
    out = run("hi", "--n=2", "--logprobs=1", "--prompt-logprobs=0", "--max-tokens=2")
    first, second = map(json.loads, out.splitlines())
    assert [(line["index"], line["choice"]) for line in (first, second)] == [(0, 0), (0, 1)]
    for token, score in zip(first["tokens"], first["token_logprobs"], strict=True):
        assert score == {"token": token, "logprob": mock.ANY, "top": [[token, score["logprob"]]]}
    assert [score and score["token"] for score in first["prompt_token_logprobs"]] == [None, 9, 10]


def test_each_line_has_its_own_options_and_only_their_fields(run, pipe):
    pipe(b'{"prompt": [5], "n": 2, "regex": "ab"}\n{"prompt": [6], "choice": "mine", "n": null}')
    lines = [*map(json.loads, run("--input=-", "--max-tokens=2").splitlines())]
    made = [(line["index"], line["choice"], line["tokens"]) for line in lines]
    assert made == [(0, 0, [2, 3]), (0, 1, [2, 3]), (1, "mine", toy_completion([6], 2))]
    pipe(b'{"prompt": [6], "choice": "mine", "n": 2}')
    assert 'line 1: the answer has a field "choice" too' in run("--input=-", status=1)


def test_the_checkpoints_settings_and_speculation_reach_the_engine(run, folder):
    settings = {"repetition_penalty": 1.2, "min_p": 0.1, "min_new_tokens": 9, "do_sample": True}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    generate = starting.Engine.generate
    with mock.patch.object(starting.Engine, "generate", autospec=True, side_effect=generate) as spy:
        run("hi", "--max-tokens=2")
        run("hi", "--max-tokens=1", "--repetition-penalty=1", "--speculate=none")
    names = ("repetition_penalty", "min_p", "min_tokens")
    seen = [(c.args[0]._loop._speculate, *map(c.kwargs.get, names)) for c in spy.call_args_list]
    assert seen == [("ngram", 1.2, 0.1, 2), (None, 1, 0.1, 1)]
