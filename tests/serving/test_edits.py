"""Options that change which token comes next, against their definitions in NumPy."""

import json
import re

import numpy as np
import pytest

import moe_jax as mj
from moe_jax.serving.grammar import Matcher
from tests.models.helpers import add_tokenizer, copy_of
from tests.serving.helpers import (
    VOCAB_SIZE,
    ToyRunner,
    assert_every_page_is_back,
    finish,
    toy_completion,
    toy_engine,
    toy_logits,
)

FREE = {"stop_at_eos": False}
PROMPT = [5, 6, 7, 5, *range(20, 40)]
EOS = 1


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = copy_of("deepseek_v3", tmp_path_factory.mktemp("model"), eos_token_id=EOS)
    (folder / "generation_config.json").unlink()
    return mj.load(add_tokenizer(folder))


def edited(logits, prompt, answer, options):
    logits, counts = np.float64(logits), np.bincount(np.int32(answer), minlength=VOCAB_SIZE)
    for token, bias in options.get("logit_bias", {}).items():
        logits[int(token)] += bias
    for token in {*prompt, *answer}:
        logits[token] *= options.get("repetition_penalty", 1) ** -np.sign(logits[token])
    logits -= options.get("frequency_penalty", 0) * counts
    return logits - options.get("presence_penalty", 0) * (counts > 0)


EDITS = [
    {"repetition_penalty": 1.7},
    {"repetition_penalty": 0.7},
    {"presence_penalty": 1.3},
    {"frequency_penalty": -0.4},
    {"logit_bias": {3: 2.5, "9": 4, toy_completion(PROMPT, 1)[0]: -100}},
    {"logit_bias": {5: 7.0}, "repetition_penalty": 1.4, "frequency_penalty": 0.2},
]


@pytest.mark.parametrize("is_cpu", [True, False])
def test_biases_and_penalties_follow_their_definitions(is_cpu, monkeypatch):
    monkeypatch.setattr(ToyRunner, "is_cpu", is_cpu)
    for options in EDITS:
        wanted = []
        for _ in range(40):
            wanted.append(edited(toy_logits(PROMPT + wanted), PROMPT, wanted, options).argmax())
        each = {name: [value, None] for name, value in options.items()}
        engine = toy_engine(max_batch=2)
        made, plain = engine.generate([PROMPT] * 2, max_tokens=40, **each, **FREE)
        assert made.tokens == wanted != plain.tokens == toy_completion(PROMPT, 40)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"min_p": 0.3, "temperature": 1}, 2),
        ({"min_p": 0.3, "temperature": 2}, 3),  # It applies after the temperature,
        ({"min_p": 0.3, "temperature": 2, "top_p": 0.75}, 2),  # and before top-p.
        ({"min_p": 1, "temperature": 1e300}, 1),
    ],
)
def test_min_p(options, kept):
    engine = toy_engine(max_batch=1, logits_of=lambda _: -np.arange(VOCAB_SIZE, dtype=np.float32))
    (made,) = engine.generate([[1]], max_tokens=80, seed=0, **options, **FREE)
    assert set(made.tokens) == set(range(kept))


@pytest.mark.parametrize("penalty", [1e-300, 1e300])
def test_an_extreme_repetition_penalty_still_gives_tokens(penalty):
    (made,) = toy_engine().generate([PROMPT], max_tokens=9, repetition_penalty=penalty, **FREE)
    assert made.finish_reason == "length"
    assert {token in PROMPT for token in made.tokens} == {penalty < 1}


def test_a_stop_token_ends_the_answer_and_keeps_its_text(model):
    engine = toy_engine(model)
    (made,) = engine.generate(["ab"], logit_bias={4: 100}, stop_token_ids=[9, 4])
    assert (made.tokens, made.text, made.finish_reason) == ([4], "c", "stop")


def test_nothing_stops_an_answer_before_min_tokens(model):
    def made(**options):
        (completion,) = toy_engine(model).generate(["ab"], min_tokens=3, **options)
        assert completion.finish_reason == "stop"
        return completion.tokens, completion.text

    assert made(logit_bias={EOS: 100, 2: 50}) == ([2, 2, 2, EOS], "aaa")
    assert made(logit_bias={4: 100, 2: 50}, stop_token_ids=[4]) == ([2, 2, 2, 4], "aaac")
    assert made(logit_bias={2: 100}, stop="aa") == ([2] * 4, "aa")
    assert made(logit_bias={2: 100}, regex="a|b") == ([2], "a")  # Except a constraint.


@pytest.mark.parametrize("stop_at_eos", [True, False])
def test_an_answer_matches_its_constraint(model, stop_at_eos):
    options = {"n": 4, "temperature": 3.0, "seed": 0, "stop_at_eos": stop_at_eos}
    engine, pattern = toy_engine(model, max_batch=2), "[a-f]{2,5} (yes|no)x*"
    made = engine.generate(["ab"], regex=pattern, **options)
    assert all(re.fullmatch(pattern, c.text) and c.finish_reason == "stop" for c in made)
    assert len({completion.text for completion in made}) > 1
    made = engine.generate(["ab"], json_schema={"type": "boolean"}, **options)
    assert all(isinstance(json.loads(completion.text), bool) for completion in made)
    assert engine.generate(["ab"], grammar='start: "hi"', max_tokens=1)[0].finish_reason == "length"


@pytest.mark.parametrize("method", ["fill_mask", "consume"])
def test_a_constraint_that_fails_ends_only_its_request(model, method, monkeypatch):
    engine = toy_engine(model, max_batch=2)
    failing, other = engine.add([5], regex="a{9}"), engine.add([6], max_tokens=5, **FREE)
    updates = engine.step()

    def fail(*_):
        raise ValueError("regex cannot be enforced: too complex")

    monkeypatch.setattr(Matcher, method, fail)
    ends = {update.request: update.completion for update in updates + finish(engine)}
    assert (ends[failing].text, ends[failing].tokens) == ("a", [2])
    assert "too complex" in ends[failing].error
    assert ends[other].tokens == toy_completion([6], 5)
    assert_every_page_is_back(engine)


def test_options_that_leave_no_token_are_an_error():
    with pytest.warns(RuntimeWarning, match="min_tokens allows no token"):
        toy_engine().generate([[5]], min_tokens=1, stop_token_ids=[*range(VOCAB_SIZE)])


def test_a_plain_request_has_no_second_pass(monkeypatch):
    monkeypatch.setattr(ToyRunner, "second_pass", None)
    options = {"min_p": 0.1, "repetition_penalty": 1, "logit_bias": {}, "stop_token_ids": [66]}
    made = toy_engine().generate([[5]], max_tokens=3, n=2, **options, **FREE)
    assert [completion.tokens for completion in made] == [toy_completion([5], 3)] * 2


@pytest.mark.parametrize(
    "options",
    [
        {"n": 0},
        {"n": 10**9},
        {"logprobs": 21},
        {"logprobs": True},
        {"prompt_logprobs": -1},
        {"min_p": 1.1},
        {"min_tokens": 3, "max_tokens": 2},
        {"stop_token_ids": [VOCAB_SIZE]},
        {"stop_token_ids": 3},
        {"logit_bias": {VOCAB_SIZE: 1}},
        {"logit_bias": {"a": 1}},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {1: float("nan")}},
        {"repetition_penalty": 0},
        {"presence_penalty": 2.1},
        {"frequency_penalty": "1"},
        {"regex": "("},
        {"regex": "a", "json_schema": {}},
        {"json_schema": {"type": "nonsense"}},
        {"grammar": "start: missing"},
    ],
    ids=str,
)
def test_a_refusal_starts_with_the_options_name(model, options):
    engine = toy_engine(model)
    with pytest.raises(ValueError, match=f"^{next(iter(options))} "):
        engine.add([5], **options)
    assert engine.unfinished == 0


def test_a_constraint_needs_a_tokenizer():
    with pytest.raises(ValueError, match=r"^regex needs a tokenizer"):
        toy_engine().add([5], regex="a")
