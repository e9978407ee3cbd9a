"""Log-probabilities of answers and prompts, `n` completions, and the engine's counts."""

import threading

import numpy as np
import pytest

import moe_jax as mj
from moe_jax.serving.options import OPTIONS
from tests.models.helpers import expected
from tests.serving.helpers import (
    ToyRunner,
    assert_every_page_is_back,
    finish,
    small_engine,
    toy_completion,
    toy_engine,
    toy_logits,
)

FREE = {"stop_at_eos": False}
PROMPT = [*range(3, 24)]


def assert_scores(scores, tokens, logits, top):
    assert [score.token for score in scores] == tokens
    for score, row in zip(scores, np.float64(logits), strict=True):
        row = row - np.logaddexp.reduce(row)
        likeliest = np.argsort(-row)[:top].tolist()
        assert [token for token, _ in score.top] == likeliest
        made = [score.logprob, *(logprob for _, logprob in score.top)]
        np.testing.assert_allclose(made, row[[score.token, *likeliest]], atol=2e-5)


def assert_toy_scores(prompt, completion, top, prompt_top):
    tokens = prompt + completion.tokens
    logits = [toy_logits(tokens[:end]) for end in range(1, len(tokens))]
    assert completion.prompt_logprobs[0] is None
    assert_scores(completion.prompt_logprobs[1:], prompt[1:], logits[: len(prompt) - 1], prompt_top)
    assert_scores(completion.logprobs, completion.tokens, logits[len(prompt) - 1 :], top)


def test_a_prompts_scores_are_those_of_transformers_even_if_it_is_cached():
    (text, _), (logits, _) = expected("deepseek_v3")
    engine, prompt = small_engine(), text[:11].tolist()
    engine._loop._step_tokens = 4
    options = {"max_tokens": 1, "logprobs": 2, "prompt_logprobs": 20}
    (first,), (again,) = (engine.generate([prompt], **options) for _ in range(2))
    assert_scores(first.prompt_logprobs[1:], prompt[1:], logits[:10], 20)
    assert_scores(first.logprobs, first.tokens, logits[10:11], 2)
    assert again == first
    (plain,) = engine.generate([prompt], max_tokens=1)
    assert (plain.logprobs, plain.prompt_logprobs) == (None, None)
    assert (again.cached_tokens, plain.cached_tokens) == (0, 8)


@pytest.mark.parametrize("is_cpu", [True, False])
def test_scores_are_the_models_own_whatever_chooses_the_token(is_cpu, monkeypatch):
    monkeypatch.setattr(ToyRunner, "is_cpu", is_cpu)
    engine, options = toy_engine(max_batch=2), {"temperature": 2.0, "presence_penalty": 2, **FREE}
    engine.add([5, 6], max_tokens=9, logprobs=3, prompt_logprobs=0, logit_bias={9: 5}, **options)
    updates = finish(engine)
    assert_toy_scores([5, 6], updates[-1].completion, 3, 0)
    assert [update.logprobs for update in updates] == updates[-1].completion.logprobs


@pytest.mark.parametrize("seed", range(8))
def test_scores_survive_chunks_preemption_lanes_and_shared_pages(seed):
    page_size, lanes = 1 + seed % 4, 1 + seed // 4
    engine = toy_engine(max_batch=2, page_size=page_size, num_pages=32 // page_size, lanes=lanes)
    prompts = [PROMPT[:9], PROMPT, [7], PROMPT[::-1], PROMPT[:15]]
    made = engine.generate(prompts, max_tokens=9, n=2, logprobs=0, prompt_logprobs=2, **FREE)
    for index, completion in enumerate(made):
        assert_toy_scores(prompts[index // 2], completion, 0, 2)
    assert_every_page_is_back(engine)


def test_a_long_prompt_is_scored_in_steps_of_bounded_size():
    engine = toy_engine(step_tokens=512, page_size=64)
    engine.add([1] * 600, max_tokens=1)
    engine.add([2] * 600, max_tokens=1, prompt_logprobs=0)
    engine._loop.runner.compile_second_pass = lambda shape: False
    engine._loop.runner.second_pass = lambda shape, _: np.zeros((shape.outputs, 43), np.int32)
    assert len(finish(engine)[-1].completion.prompt_logprobs) == 600
    assert max(shape.outputs for shape in engine._loop.runner._programs) == 128


def test_nan_inside_a_prompt_fails_only_the_request_that_scores_it():
    engine = toy_engine(max_batch=2, logits_of=lambda t: toy_logits(t) * (len(t) != 3 or np.nan))
    with pytest.warns(RuntimeWarning, match="prompt 0 failed: .* after 3 tokens are NaN"):
        failed, other = engine.generate([PROMPT] * 2, max_tokens=2, prompt_logprobs=[0, None])
    assert (len(failed.prompt_logprobs), other.tokens) == (3, toy_completion(PROMPT, 2))


@pytest.mark.parametrize("prompt_logprobs", [None, 0])
def test_n_completions_compute_their_prompts_full_pages_once(prompt_logprobs):
    engine = toy_engine(max_batch=2)
    made = engine.generate([PROMPT], max_tokens=1, n=4, prompt_logprobs=prompt_logprobs)
    assert [completion.cached_tokens for completion in made] == [0, 20, 20, 20]
    assert engine.stats().computed_tokens == 21 + 3


def test_n_completions_differ_and_the_first_is_the_one_without_n():
    engine, seen = small_engine(), [[], [], [], []]
    options = {"max_tokens": 5, "temperature": 3.0, "seed": 1, **FREE}
    made = engine.generate(
        [[5, 6], [7]], n=[3, 1], on_token=lambda i, token, _: seen[i].append(token), **options
    )
    assert [completion.tokens for completion in made] == seen
    assert len({*map(tuple, seen)}) == 4
    assert made[::3] == engine.generate([[5, 6], [7]], **options)

    request = engine.add([5, 6], n=3, **options)
    ends = {(u.request, u.index): u.completion for u in finish(engine) if u.completion}
    assert ends == {(request, index): made[index] for index in range(3)}


def test_a_request_is_unfinished_until_its_last_completion_and_cancels_them_all():
    engine = toy_engine(max_batch=1)
    request = engine.add([5], max_tokens=2, n=3, **FREE)
    assert [u.index for _ in range(3) for u in engine.step()] == [0, 0, 1]
    assert engine.unfinished == 1
    made = [(len(c.tokens), c.finish_reason) for c in engine.cancel(request)]
    assert made == [(2, "length"), (1, "cancelled"), (0, "cancelled")]
    assert_every_page_is_back(engine)


@pytest.mark.parametrize(("num_pages", "length"), [(None, 640 - 21), (6, 4)])
def test_by_default_an_answer_fills_the_room_that_there_is(num_pages, length):
    engine = toy_engine(num_pages=num_pages)
    (made,) = engine.generate([PROMPT], **dict.fromkeys(OPTIONS) | FREE)
    assert made == mj.Completion(toy_completion(PROMPT, length), None, "length")


def test_counts_can_be_read_while_a_step_holds_the_lock():
    engine, seen = toy_engine(max_batch=2, num_pages=3), []
    for token in range(3):
        engine.add([token] * 3, max_tokens=6, **FREE)
    engine.step()
    with engine._loop.lock:
        thread = threading.Thread(target=lambda: seen.append(engine.stats()))
        thread.start()
        thread.join(60)
    counts = {"pages_in_use": 2, "pages": 3, "computed_tokens": 6, "generated_tokens": 2}
    assert seen == [mj.EngineStats(running=2, waiting=1, **counts)]
    finish(engine)
    stats = engine.stats()
    assert (stats.running, stats.waiting, stats.pages_in_use) == (0, 0, 0)
    assert (stats.generated_tokens, stats.preemptions > 0) == (18, True)
