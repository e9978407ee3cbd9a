"""Generation, checked against the model's cache-free call."""

import functools
import re

import jax
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.serving.sampling import sample
from tests.models.helpers import add_tokenizer, copy_of, forward, loaded


@functools.cache
def shared_engine():
    return mj.Engine(loaded("deepseek_v3"), max_batch=2, page_size=4, num_pages=3)


def assert_greedy(model, prompts, completions, length=21):
    """Each new token is the likeliest after all before it."""
    for prompt, completion in zip(prompts, completions, strict=True):
        tokens = np.resize(prompt + completion.tokens, (2, length)).astype(np.int32)
        likeliest = np.asarray(forward(model, tokens))[0].argmax(-1)
        assert completion.tokens == likeliest[len(prompt) - 1 :][: len(completion.tokens)].tolist()


def test_prompts_take_turns_when_pages_are_short():
    prompts = [[5, 6, 7], [8, 9, 10]]
    completions = shared_engine().generate(prompts, max_tokens=6, stop_at_eos=False)
    assert [(len(c.tokens), c.text, c.finish_reason) for c in completions] == [
        (6, None, "length")
    ] * 2
    assert_greedy(loaded("deepseek_v3"), prompts, completions)


def test_a_long_prompt_is_chunked_while_others_decode():
    model, rng = loaded("granitemoe"), np.random.default_rng(0)
    prompts = [rng.integers(67, size=length).tolist() for length in (3, 530, 1, 7)]
    engine = mj.Engine(model, max_batch=2, page_size=16)
    assert_greedy(model, prompts, engine.generate(prompts, max_tokens=4, stop_at_eos=False), 534)


def test_sampling_follows_the_seed():
    def draw(seed):
        options = {"max_tokens": 8, "temperature": 2.0, "stop_at_eos": False}
        return [c.tokens for c in shared_engine().generate([[5, 6], [5, 6]], seed=seed, **options)]

    first, second = draw(1)
    assert first != second
    assert draw(1) == [first, second] != draw(2)


def test_draws_follow_the_tempered_softmax():
    count, logits = 4000, np.log([0.1, 0.2, 0.7], dtype=np.float32)
    temperatures = np.repeat(np.float32([2, 0]), count)
    seeds = np.ones((2 * count, 2), np.uint32)
    drawn = jax.jit(sample)(
        np.tile(logits, (2 * count, 1)), temperatures, seeds, np.arange(2 * count)
    )
    warm, greedy = np.split(np.asarray(drawn), 2)
    wanted = np.exp(logits / 2) / np.exp(logits / 2).sum()
    np.testing.assert_allclose(np.bincount(warm) / count, wanted, atol=0.025)
    assert set(greedy) == {2}


def test_the_engine_survives_an_interruption_and_compiles_nothing_more():
    engine = shared_engine()
    before = engine.generate([[5, 6, 7]], max_tokens=6)

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        engine.generate([[9, 9]], max_tokens=6, on_token=interrupt)
    assert engine.generate([[5, 6, 7]], max_tokens=6) == before
    with jax.no_tracing():
        engine.generate([[3] * 7], max_tokens=3, temperature=0.5)


def test_text_streams_and_stops_at_the_end_token(tmp_path):
    folder = add_tokenizer(copy_of("granitemoe", tmp_path))
    engine, pieces = mj.Engine(mj.load(folder), max_batch=1), []
    options = {"max_tokens": 30, "temperature": 5.0, "seed": 0}
    (free,) = engine.generate(["ab"], stop_at_eos=False, **options)
    assert free.finish_reason == "length"

    stop = free.tokens.index(free.tokens[20])
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": [{free.tokens[stop]}]}}')
    engine = mj.Engine(mj.load(folder), max_batch=1)
    (stopped,) = engine.generate([[0, 2, 3]], on_token=lambda *p: pieces.append(p), **options)
    assert (stopped.tokens, stopped.finish_reason) == (free.tokens[: stop + 1], "stop")
    assert [(index, token) for index, token, _ in pieces] == [(0, t) for t in stopped.tokens]
    assert "".join(text for *_, text in pieces) == stopped.text != ""
    assert free.text.startswith(stopped.text)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], []], {}, "prompt 1 is empty"),
        ([[1, 67]], {}, "token id 67, outside the vocabulary of 67"),
        ([[-1]], {}, "token id -1"),
        ([[1.5]], {}, "a list of token ids, got float64[1]"),
        ([1, 2], {}, "prompt 0 must be a string or a list of token ids"),
        ("hello", {}, "got one string"),
        (["hello"], {}, "has no tokenizer.json"),
        ([[1]], {"max_tokens": 13}, "needs 4 pages of 4, but num_pages=3"),
        ([[1]], {"max_tokens": 10**12}, "exceeds the model's context of 640"),
        ([[1]], {"max_tokens": 0}, "max_tokens must be a positive integer, got 0"),
        ([[1]], {"temperature": float("nan")}, "temperature must be finite and at least 0"),
    ],
)
def test_bad_requests_are_refused(prompts, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        shared_engine().generate(prompts, **{"max_tokens": 2} | options)


def test_no_prompts_give_no_completions():
    assert shared_engine().generate([], max_tokens=1) == []
