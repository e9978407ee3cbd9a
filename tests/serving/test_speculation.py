"""Drafts change how many steps an answer takes, and nothing else."""

import jax
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.checkpoints.loading import abstract_model
from moe_jax.serving.draft_costs import Experts, draft_lengths, guess_cost
from moe_jax.serving.ngram import History
from tests.models.helpers import add_tokenizer, copy_of, loaded
from tests.serving.helpers import (
    VOCAB_SIZE,
    assert_every_page_is_back,
    compiling_nothing,
    finish,
    toy_engine,
    toy_logits,
)

FREE = {"stop_at_eos": False}
LOOP = [2, 3, 4, 5, 6]  # "abcde"
MIXES = [
    {"stop": "xa"},
    {"logprobs": 2, "prompt_logprobs": 1, "n": 2, "temperature": 1.0, "min_p": 0.01},
    {"frequency_penalty": 0.5, "repetition_penalty": 1.05, "logprobs": 0},
    {"regex": "(abcde|[a-z] ){3,6}", "temperature": 1.5, "top_k": 9, "presence_penalty": 0.5},
    {"min_tokens": 14, "stop_token_ids": [4], "stop": "de"},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return add_tokenizer(copy_of("deepseek_v3", tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def model(folder):
    return mj.load(folder)


def mostly_looping(tokens):
    logits = toy_logits(tokens)
    logits[tokens[-min(len(LOOP), len(tokens))]] += 9
    return logits


def drafting(engine):
    """As after a warm-up, without compiling the shapes that go unused."""
    engine._loop.size.is_warm = True
    return engine


def answers(engine, mixes, prompt=LOOP * 4, max_tokens=24):
    requests = [
        engine.add(prompt[: len(prompt) - seed % 3], max_tokens=max_tokens, seed=seed, **options)
        for seed, options in enumerate(mixes)
    ]
    updates = sorted(finish(engine), key=lambda update: (update.request, update.index))
    assert {update.request for update in updates} == {*requests}
    assert_every_page_is_back(engine)
    return [(u.token, u.text, u.logprobs, u.completion) for u in updates]


@pytest.mark.parametrize("seed", range(8))
def test_every_update_is_the_same_with_any_options_in_a_crowded_cache(model, seed):
    sizes = {"page_size": 1 + seed % 4, "lanes": 1 + seed // 4, "max_batch": 2}
    sizes |= {"num_pages": 48 // sizes["page_size"], "logits_of": mostly_looping}
    mixes = (MIXES * 3)[seed % 5 :][:8]
    engine = drafting(toy_engine(model, speculate="ngram", **sizes))
    assert answers(engine, mixes) == answers(toy_engine(model, **sizes), mixes)
    stats = engine.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert stats.preemptions > 0


def steps_of(engine, prompt, max_tokens):
    engine.add(prompt, max_tokens=max_tokens, **FREE)
    return [len(updates) for updates in iter(engine.step, [])]


def test_a_copy_takes_few_steps_once_it_has_paid_for_compiling():
    def engine():
        loop = lambda tokens: np.float32(np.arange(VOCAB_SIZE) == tokens[-5])  # noqa: E731
        return toy_engine(speculate="ngram", step_tokens=64, logits_of=loop)

    assert len(steps_of(drafting(engine()), LOOP * 5, 200)) < 20
    cold = steps_of(engine(), LOOP * 5, 200)
    assert (cold[:16], max(cold)) == ([1] * 16, 16)


def test_text_that_does_not_repeat_is_hardly_drafted():
    engine = drafting(toy_engine(speculate="ngram"))
    engine.generate([LOOP * 4], max_tokens=600, **FREE)
    assert engine.stats().drafted_tokens < 12


def test_the_guess_follows_the_latest_of_the_longest_matches_and_goes_round_a_loop():
    assert History([1, 2, 3, 7, 1, 2, 3, 8, 9, 2, 3, 6, 1, 2, 3]).guess(3).tokens == [8, 9, 2]
    assert History([9, 1, 2, 1, 2]).guess(5).tokens == [1, 2, 1, 2, 1]
    assert History([1, 2, 3]).guess(5).tokens == History([1]).guess(5).tokens == []
    assert History([0xD800, 5, 0xD800]).guess(1).tokens == [5]


def test_drafts_follow_their_chances_the_room_and_the_experts():
    sure, likely, unlikely = ([chance**n for n in range(1, 16)] for chance in (0.99, 0.7, 0.3))
    assert draft_lengths([sure], 15, Experts(1 / 4))[0] == {0: 15}
    assert draft_lengths([unlikely], 15, Experts(1 / 4)) == ({}, 1)
    assert draft_lengths([unlikely, sure], 6, Experts(1 / 4))[0] == {1: 6}
    # Where all tokens use the same weights, one more costs little.
    assert (
        draft_lengths([likely], 15, Experts(1 / 32))[0][0]
        < draft_lengths([likely], 15, Experts(1))[0][0]
    )
    assert draft_lengths([likely], 15, Experts(1 / 4), overhead=1.0)[1] < 1


def test_costs_follow_the_weights_that_a_token_reads():
    model = abstract_model("deepseek-v3", num_layers=5, mtp=True)
    routed, head, attention = 8 * 3 * 7168 * 2048, 7168 * 129280, 187e6
    layer = attention + routed * 9 / 8
    step = 3 * (attention + 3 * 7168 * 18432) + 2 * layer + head
    assert Experts.weighed(model) == pytest.approx((8 / 256, 2 * routed / step), rel=0.01)
    assert guess_cost(model) == pytest.approx((2 * 7168**2 + layer + head) / step, rel=0.01)


def test_an_unknown_drafter_is_refused():
    with pytest.raises(ValueError, match=r"speculate must be None or one of \['ngram', 'mtp'\]"):
        mj.Engine(loaded("deepseek_v3"), speculate="tree")


# A real model repeats itself only if it is pushed to.
PUSHED = [{"logit_bias": {2: 9.0}, "logprobs": 1} | mix for mix in MIXES]
SIZES = {"max_batch": 2, "page_size": 4, "num_pages": 10}


def small(engine):
    engine._loop._step_tokens = 8
    return engine


@pytest.mark.slow
@pytest.mark.optimized
def test_nsa_gives_the_same_bits_and_compiles_nothing_after_a_warm_up():
    model, mixes = loaded("version_2_nsa", quantize="int8"), PUSHED[1:3]
    engine = small(mj.Engine(model, speculate="ngram", **SIZES | {"page_size": 8}))
    engine.warm_up()
    with compiling_nothing():
        made = answers(engine, mixes, [2] * 14)
    assert 0 < engine.stats().accepted_tokens < engine.stats().drafted_tokens
    engine._loop._speculator.set_drafts = lambda *_: None
    assert made == answers(engine, mixes, [2] * 14)


@pytest.mark.slow
def test_a_disaggregated_engine_gives_the_answers_of_one_device(folder):
    def run(engine):
        tokens, _, scores, ends = zip(*answers(engine, PUSHED, [2] * 9, 14), strict=True)
        scores += tuple(s for end in ends if end for s in (end.prompt_logprobs or [])[1:])
        return tokens, [score.logprob for score in scores]

    sizes = SIZES | {"max_batch": 1}
    single = mj.Engine(mj.load(folder, num_layers=2), **sizes)
    sides = jax.devices()[:2], jax.devices()[2:3]
    engine = mj.DisaggregatedEngine(folder, *sides, num_layers=2, speculate="ngram", **sizes)
    single._loop._step_tokens = engine._loop._step_tokens = 4
    engine.warm_up()
    with compiling_nothing():
        tokens, logprobs = run(engine)
    wanted, wanted_logprobs = run(single)
    assert tokens == wanted
    np.testing.assert_allclose(logprobs, wanted_logprobs, atol=1e-4)
    assert engine.stats().accepted_tokens > 0
