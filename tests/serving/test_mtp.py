"""Drafts from the multi-token-prediction layer.

A wrong cache would change no token, so every guess is compared with the pass that has no cache.
"""

import collections
import contextlib
import importlib
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import moe_jax as mj
from moe_jax.models import memory
from moe_jax.serving import mtp_drafter, sizing
from moe_jax.serving.sampling import sample
from tests.models.helpers import add_tokenizer, copy_of, loaded, relative_error
from tests.serving.helpers import assert_every_page_is_back, compiling_nothing, finish, watching

SIZES = {"max_batch": 2, "page_size": 4, "num_pages": 8}
LENGTH = 32  # No sequence is longer.
# So hot that the shared noise often decides, and so even an untrained layer is often right.
HOT = {"temperature": 2.0, "stop_at_eos": False}
MIXES = [
    {"stop_at_eos": False},
    HOT | {"n": 2, "logprobs": 1},
    HOT | {"frequency_penalty": 2.0, "logit_bias": {2: 4.0}, "stop": "aa"},
    HOT | {"regex": "[a-m]+", "top_k": 9},
    HOT | {"min_tokens": 5, "stop_token_ids": [*range(20)]},
]
STEM = [5, 6, 7, 8, 9, 10, 11, 12]
# They part at a page's first token, just after it and just before it.
PROMPTS = [[*STEM, 13, 14], [*STEM, 3, 14], [*STEM, 13, 3], [*STEM[:7], 3], STEM]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    changes = {"initializer_range": 0.15, "num_hidden_layers": 1}
    return add_tokenizer(copy_of("deepseek_v3", tmp_path_factory.mktemp("model"), **changes))


@pytest.fixture(scope="module")
def model(folder):
    return mj.init(folder, mtp=True)


@pytest.fixture
def always_drafting(monkeypatch):
    """As if guesses were free, and nearly always right."""
    monkeypatch.setattr(mtp_drafter, "guess_cost", lambda _: 0.0)
    monkeypatch.setattr(mtp_drafter.MTPDrafter, "_chances", lambda *_: [1.0, 1.0, 1.0, 0.0])


def engine_of(model, speculate="mtp", step_tokens=4, **sizes):
    engine = mj.Engine(model, speculate=speculate, **SIZES | sizes)
    engine._loop._step_tokens = step_tokens
    return engine


def answers(engine, mixes=MIXES, prompts=PROMPTS, max_tokens=14):
    for seed, (options, prompt) in enumerate(zip(mixes, prompts, strict=False)):
        engine.add(prompt, max_tokens=max_tokens, seed=seed, **options)
    updates = sorted(finish(engine), key=lambda update: (update.request, update.index))
    assert_every_page_is_back(engine)
    return [(u.token, u.text, u.logprobs, u.completion) for u in updates]


@jax.jit
def plain_guess(model, tokens, length, settings):
    """The logits and the token that follow `tokens[:length]`."""
    logits = model.mtp_logits(tokens[None])[0, length - 2]
    return logits, sample(logits[None], settings[None], length[None])[0]


class Audit:
    """Keeps each first guess of an engine, with the state that its logits came from."""

    def __init__(self, engine, monkeypatch):
        self.guesses, self.depths, states = [], collections.Counter(), []
        runner, receive = engine._loop.runner, mtp_drafter.MTPDrafter.receive

        def compile_watched(shape, compile_=runner._compile):
            step, keep, guess = compile_(shape)
            guess = getattr(guess, "inner", guess)

            def watched(*inputs):
                results = guess(*inputs)
                states.append(np.asarray(results[2].hidden))
                return results

            watched.inner = guess
            return step, keep, watched

        def receive_watched(drafter, work, results):
            receive(drafter, work, results)
            for lane, chunks in enumerate(work):
                for row, (request, *_) in enumerate(chunks):
                    if (tokens := drafter._guessed[request].tokens) and not request.completion:
                        state = states[-len(results)].reshape(len(work), -1, states[0].shape[-1])
                        entry = (request.tokens.copy(), request.settings, tokens, state[lane, row])
                        self.guesses.append(entry)
                        self.depths[len(tokens)] += 1

        runner._compile = compile_watched
        monkeypatch.setattr(mtp_drafter.MTPDrafter, "receive", receive_watched)

    def check(self, model, fewest=20):
        assert len(self.guesses) >= fewest
        head = np.asarray(model.head.kernel[...])
        for tokens, settings, guess, state in self.guesses:
            padded, length = np.resize(np.int32(tokens), LENGTH), np.int32(len(tokens))
            logits, token = plain_guess(model, padded, length, np.int32(settings))
            assert relative_error(state @ head, logits) < 1e-4, tokens
            assert guess[0] == token


def test_guesses_are_right_and_tokens_unchanged_in_a_crowded_cache(
    model, always_drafting, monkeypatch
):
    engine = engine_of(model)
    audit = Audit(engine, monkeypatch)
    cancelled = engine.add(PROMPTS[2], max_tokens=20, **HOT)
    for _ in range(4):
        engine.step()
    engine.cancel(cancelled)
    assert answers(engine) == answers(engine_of(model, None))
    audit.check(model)
    stats = engine.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert stats.preemptions > 0 and stats.cached_tokens > 0 and audit.depths[3] > 0


def test_a_page_is_shared_only_if_the_next_token_matches(model, always_drafting, monkeypatch):
    engine = engine_of(model)
    audit = Audit(engine, monkeypatch)
    made = [engine.generate([p], max_tokens=4, seed=0, **HOT)[0] for p in PROMPTS[:3]]
    assert [completion.cached_tokens for completion in made] == [0, 4, 8]
    # An answer's pages serve the next turn, though drafts went through them.
    (long,) = engine.generate([[3, 4]], max_tokens=16, seed=1, **HOT)
    (turn,) = engine.generate([[3, 4, *long.tokens]], max_tokens=4, **HOT)
    assert turn.cached_tokens == 16
    audit.check(model, 8)


def test_further_guesses_feed_the_state_back(model, always_drafting, monkeypatch):
    """They cross the end of the prompt's last page."""
    engine = engine_of(model)
    audit = Audit(engine, monkeypatch)
    engine.generate([STEM], max_tokens=6, seed=0, **HOT)
    tokens, settings, guess, _ = audit.guesses[0]

    @jax.jit
    def guess_from(following, hidden):
        table, lens = np.zeros((1, 1), np.int32), np.int32([len(following)])
        cache, at = model.init_cache(1, LENGTH, mtp=True), np.arange(len(following))
        return model.mtp_step(following, hidden, cache, table, lens, q_lens=lens, logits_at=at)

    @jax.jit
    def states_of(tokens):
        table, lens = np.zeros((1, 1), np.int32), np.int32([len(tokens)])
        cache = model.init_cache(1, LENGTH)
        return model.step(tokens, cache, table, lens, q_lens=lens, return_hidden=True)[2]

    following = np.int32(tokens[1:] + guess[:2])
    hidden = np.array(states_of(np.resize(np.int32(tokens), len(following))))
    for depth, slot in enumerate(range(len(STEM) - 1, len(following))):
        logits, _, states = guess_from(following, hidden)
        assert guess[depth] == sample(
            logits[slot, None], np.int32([settings]), np.int32([slot + 2])
        )
        hidden[slot + 1 :] = states[slot]


def steps_and_guesses(engine, **options):
    runner, depths = engine._loop.runner, []
    guess = runner.guess
    runner.guess = lambda *inputs: depths.append(inputs[-1]) or guess(*inputs)
    engine.generate([[token] for token in range(6)], max_tokens=15, seed=0, **options)
    return len(depths), sum(depths)


def test_guessing_goes_on_only_while_it_pays(model, monkeypatch):
    monkeypatch.setattr(mtp_drafter, "guess_cost", lambda _: 0.1)
    wrong, right = engine_of(model), engine_of(model)
    steps, guesses = steps_and_guesses(wrong, stop_at_eos=False)
    assert guesses < steps / 3 and wrong.stats().drafted_tokens < steps / 2
    assert steps_and_guesses(right, **HOT | {"temperature": 1e4})[0] < 0.7 * steps
    assert right.stats().accepted_tokens == right.stats().drafted_tokens
    # Keeping the layer's cache takes neither its attention, nor its experts, nor the head.
    for _, keep, guess in right._loop.runner._programs.values():
        assert all(stage in guess.as_text() for stage in ("/ffn/", "/head/"))
        assert not any(stage in keep.as_text() for stage in ("/ffn/", "/head/", "mla_attention"))


def test_a_damaged_layer_changes_no_token(model):
    damaged = jax.tree.map(lambda leaf: leaf, model)
    damaged.mtp.joined.kernel.set_value(model.mtp.joined.kernel[...] * np.nan)
    engine = engine_of(damaged)
    assert answers(engine, MIXES[:1]) == answers(engine_of(model, None), MIXES[:1])
    assert engine.stats().drafted_tokens == 0


def test_only_an_engine_that_drafts_has_the_layers_cache(model):
    for speculate, layers in [("ngram", 1), ("mtp", 2)]:
        runner = engine_of(model, speculate)._loop.runner
        runner.allocate(3)
        assert memory.weight_bytes(runner.cache) == 3 * runner.page_bytes
        assert 3 * runner.page_bytes == layers * memory.cache_bytes(model, 12)


def test_what_cannot_draft_is_refused():
    with pytest.raises(ValueError, match="no multi-token-prediction layer: pass mtp=True"):
        mj.Engine(loaded("deepseek_v3"), speculate="mtp")
    with pytest.raises(ValueError, match='DisaggregatedEngine speculates only with "ngram"'):
        mj.DisaggregatedEngine("tiny", jax.devices()[:1], jax.devices()[1:2], speculate="mtp")


@pytest.mark.slow
def test_sparse_attention_and_pages_shared_within_a_step_in_a_growing_cache(
    always_drafting, monkeypatch
):
    model = loaded("version_2_mtp", mtp=True)
    monkeypatch.setattr(sizing, "SMALLEST_CACHE_TOKENS", 16)
    engine = engine_of(model, step_tokens=16, num_pages=None)
    audit = Audit(engine, monkeypatch)
    made = engine.generate(PROMPTS[:2], max_tokens=12, seed=0, **HOT)
    assert [completion.cached_tokens for completion in made] == [0, 4]
    assert engine.stats().pages > 8
    audit.check(model, 4)


@pytest.mark.slow
def test_a_step_may_be_interrupted_anywhere(model, always_drafting):
    def run(strike):
        engine, updates = engine_of(model), []
        engine.add(STEM[:3], max_tokens=6, seed=2, logprobs=0, **HOT)
        with watching(strike) as lines:
            while engine._open:
                with contextlib.suppress(KeyboardInterrupt):
                    updates += engine.step()
        assert_every_page_is_back(engine)
        return updates, lines

    run(None)
    wanted, lines = run(None)
    for (code, _), strike in {line: index for index, line in enumerate(lines)}.items():
        if code.co_name in ("prepare", "launch", "guess", "receive", "lend_pages", "_second_pass"):
            assert run(strike)[0] == wanted, lines[strike]


@pytest.mark.slow
@pytest.mark.optimized
def test_int8_gives_the_same_bits_and_compiles_nothing_after_a_warm_up(
    model, always_drafting, tmp_path
):
    mj.save(model, tmp_path)
    model = mj.load(tmp_path, quantize="int8", mtp=True)
    engine, plain = (engine_of(model, s, quantize_cache="int8") for s in ("mtp", None))
    engine.warm_up()
    mixes = [options | {"logprobs": 1, "prompt_logprobs": 0} for options in MIXES]
    with compiling_nothing():
        made = answers(engine, mixes)
    assert made == answers(plain, mixes)
    assert 0 < engine.stats().accepted_tokens < engine.stats().drafted_tokens


@pytest.mark.slow
@pytest.mark.parametrize(("axis", "kind"), [("data", AxisType.Explicit), ("expert", AxisType.Auto)])
def test_on_a_mesh(axis, kind, folder, model, always_drafting, monkeypatch):
    mesh = jax.make_mesh((2,), (axis,), (kind,), devices=jax.devices()[:2])
    engine = engine_of(mj.init(folder, mtp=True, mesh=mesh), max_batch=1)
    audit = Audit(engine, monkeypatch)
    engine.warm_up()
    with compiling_nothing():
        tokens, _, scores, _ = zip(*answers(engine), strict=True)
    wanted, _, wanted_scores, _ = zip(*answers(engine_of(model, None)), strict=True)
    assert tokens == wanted
    logprobs = ([score.logprob for score in each if score] for each in (scores, wanted_scores))
    np.testing.assert_allclose(*logprobs, atol=1e-4)
    assert engine.stats().accepted_tokens > 0
    audit.check(model)


@pytest.mark.slow
def test_a_trained_layer_is_accepted_and_a_miswired_one_is_not(tmp_path, monkeypatch):
    """The benchmark's path, with a task and a model that take seconds."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks/models")
    benchmark = importlib.import_module("mtp")
    monkeypatch.setattr(benchmark, "LAGS", (1, 1, 1))
    sizes = {"hidden_size": 32, "intermediate_size": 16, "moe_intermediate_size": 16}
    sizes |= {"num_hidden_layers": 1, "first_k_dense_replace": 1, "kv_lora_rank": 8}
    benchmark.train(benchmark.CONFIG | sizes, tmp_path, steps=60, batch=4, rate=2e-2)
    model = mj.load(tmp_path, mtp=True)
    right = benchmark.acceptance(model, requests=4)
    wrong = benchmark.acceptance(benchmark.miswired(model)["inputs swapped"], requests=4)
    assert right.accepted_tokens >= 0.8 * right.drafted_tokens > right.generated_tokens / 4
    assert wrong.accepted_tokens < 0.4 * wrong.drafted_tokens
