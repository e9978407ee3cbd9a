"""Batching, shared pages and preemption, under traffic."""

import gc
import sys

import jax
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.serving import sizing
from moe_jax.serving.scheduler import Scheduler
from tests.models.helpers import loaded
from tests.serving.helpers import (
    assert_every_page_is_back,
    assert_greedy,
    compiling_nothing,
    finish,
    small_engine,
    toy_completion,
    toy_engine,
)

FREE = {"stop_at_eos": False}


@pytest.fixture
def preempted(monkeypatch):
    count, preempt = [0], Scheduler._preempt

    def counting(scheduler):
        count[0] += 1
        preempt(scheduler)

    monkeypatch.setattr(Scheduler, "_preempt", counting)
    return count


def traffic(engine, seed, count, capacity):
    """Requests with shared prefixes arrive and are cancelled at random. Yields each as it ends."""
    rng, live = np.random.default_rng(seed), {}
    stems = rng.integers(67, size=(3, capacity)).tolist()
    while count or live:
        action = rng.random()
        if count and action < 0.3 and len(live) < 8:
            length = rng.integers(1, capacity * 3 // 4 + 1)
            shared = rng.choice([length, rng.integers(length + 1)])
            prompt = (
                stems[rng.integers(3)][:shared] + rng.integers(2, size=length - shared).tolist()
            )
            options = {"max_tokens": rng.integers(1, capacity - length + 2), **FREE}
            if rng.random() < 0.5:
                options |= {"temperature": 1.5, "top_k": 20, "top_p": 0.8, "seed": count}
            live[engine.add(prompt, **options)] = (prompt, options, [])
            count -= 1
        elif live and action > 0.95:
            request = rng.choice(list(live))
            prompt, options, streamed = live.pop(request)
            completion = engine.cancel(request)
            assert (completion.tokens, completion.finish_reason) == (streamed, "cancelled")
            yield prompt, options, completion
        else:
            for update in engine.step():
                prompt, options, streamed = live[update.request]
                streamed.append(update.token)
                if update.completion:
                    del live[update.request]
                    assert update.completion.tokens == streamed
                    assert len(streamed) == options["max_tokens"]
                    yield prompt, options, update.completion
        assert engine.unfinished == len(live)
    assert_every_page_is_back(engine)


def busy_engine():
    engine = small_engine(max_batch=4, page_size=2, num_pages=12)
    engine._loop._step_tokens = 8  # So that prompts go in chunks, of few shapes.
    return engine


@pytest.mark.parametrize("seed", range(3))
def test_every_request_equals_its_solo_run(seed, preempted):
    for prompt, options, completion in traffic(busy_engine(), seed, 30, capacity=20):
        (solo,) = busy_engine().generate([prompt], **options)
        assert completion.tokens == solo.tokens[: len(completion.tokens)]
        if "seed" not in options:
            assert_greedy(loaded("deepseek_v3"), [prompt], [completion])
    assert preempted[0] > 0


@pytest.mark.parametrize("seed", range(24))
def test_every_request_reads_its_own_tokens_from_the_pages(seed):
    rng = np.random.default_rng(seed)
    page_size, pages, max_batch, step_tokens, lanes = rng.integers(1, [6, 10, 6, 12, 3]).tolist()
    engine = toy_engine(
        max_batch=max_batch,
        page_size=page_size,
        num_pages=pages + 1 + seed % 4,
        step_tokens=max(step_tokens, max_batch),
        lanes=lanes,
    )
    for prompt, _, completion in traffic(engine, seed, 40, capacity=(pages + 1) * page_size):
        assert completion.tokens == toy_completion(prompt, len(completion.tokens))


def test_a_preempted_request_resumes_with_the_same_tokens(preempted):
    engine, prompts = small_engine(), [[5, 6, 7], [8, 9, 10]]
    completions = engine.generate(prompts, max_tokens=6, **FREE)
    assert preempted == [1]
    assert completions == [small_engine().generate([p], max_tokens=6, **FREE)[0] for p in prompts]
    assert_greedy(loaded("deepseek_v3"), prompts, completions)
    assert_every_page_is_back(engine)


@pytest.mark.lengthy
def test_a_soak_has_flat_memory_and_compiles_nothing(preempted):
    engine, blocks, arrays = busy_engine(), [], []
    engine.warm_up()
    with compiling_nothing():
        for done, _ in enumerate(traffic(engine, 0, 2000, capacity=12), 1):
            if done % 500 == 0:
                gc.collect()
                blocks.append(sys.getallocatedblocks())
                arrays.append(len(jax.live_arrays()))
    assert preempted[0] > 0
    assert blocks[-1] - blocks[0] < 750  # One object kept for each request would be 1,500.
    assert arrays[-1] <= arrays[0]


def test_a_prefix_is_computed_once():
    engine, stem = toy_engine(num_pages=8, step_tokens=64), [*range(12)]
    runner = engine._loop.runner
    engine.generate([[*stem, tail] for tail in range(4)], max_tokens=1)
    assert runner.computed == 12 + 4  # Although all four arrive together.
    (answer,) = engine.generate([stem], max_tokens=6, **FREE)
    assert runner.computed == 16 + 4 + 5  # Its last page again, for the logits.
    engine.generate([stem + answer.tokens], max_tokens=1)
    assert runner.computed == 25 + 2  # A conversation's next turn finds the answer's page too.


def test_the_pages_idle_longest_go_first_and_a_prompts_end_before_its_start():
    engine = toy_engine(num_pages=5)
    runner = engine._loop.runner

    def cost(token, length=9):
        before = runner.computed
        engine.generate([[token] * length], max_tokens=1)
        return runner.computed - before

    assert [cost(1), cost(2), cost(1), cost(3, length=5), cost(1), cost(2)] == [9, 9, 1, 5, 1, 5]


def test_decoding_goes_on_in_every_step_of_a_long_prompt():
    engine = toy_engine()
    short = engine.add([1], max_tokens=20, **FREE)
    engine.step()
    long = engine.add([2] * 70, max_tokens=1)
    steps = [[update.request for update in engine.step()] for _ in range(10)]
    assert steps == [[short]] * 9 + [[short, long]]


def test_a_large_request_is_not_starved_by_small_ones():
    engine = toy_engine(num_pages=4)
    engine.add([1], max_tokens=3, **FREE)
    large, ended = engine.add([2] * 9, max_tokens=8, **FREE), []
    for _ in range(14):
        engine.add([3], max_tokens=4, **FREE)
        ended += [update.request for update in engine.step() if update.completion]
    assert large in ended


@pytest.mark.parametrize("lanes", [1, 2])
def test_the_cache_follows_the_tokens_in_use_and_keeps_them_as_it_grows(lanes, preempted):
    engine = toy_engine(max_batch=8, page_size=64, step_tokens=512, lanes=lanes)
    runner, prompts = engine._loop.runner, [[token] * 200 for token in range(5 * lanes)]
    for prompt in prompts:
        engine.add(prompt, max_tokens=400, **FREE)
    updates = [update for _ in range(100) for update in engine.step()]
    assert runner.num_pages == 32
    updates += finish(engine)
    assert runner.num_pages == 64
    assert (runner.computed, preempted) == (len(prompts) * 599, [0])
    for request, prompt in enumerate(prompts):
        assert [u.token for u in updates if u.request == request] == toy_completion(prompt, 400)


def test_prompts_that_start_together_grow_the_cache_once_and_count_shared_pages_once():
    def sizes(prompts):
        engine, seen = toy_engine(max_batch=16, page_size=16, step_tokens=64), set()
        for prompt in prompts:
            engine.add(prompt, max_tokens=30, **FREE)
        while engine.unfinished:
            engine.step()
            seen.add(engine._loop.runner.num_pages * 16)
        return seen

    assert sizes([[5] * 600 + [token] for token in range(16)]) == {2048}
    assert sizes([[token] * 400 for token in range(16)]) == {8192}


@pytest.mark.parametrize("seed", range(8))
def test_every_request_reads_its_own_tokens_from_a_growing_cache(seed, monkeypatch, preempted):
    monkeypatch.setattr(sizing, "SMALLEST_CACHE_TOKENS", 1)
    engine = toy_engine(page_size=1 + seed % 4, lanes=1 + seed // 4)
    for prompt, _, completion in traffic(engine, seed, 40, capacity=40):
        assert completion.tokens == toy_completion(prompt, len(completion.tokens))
    assert preempted == [0]


@pytest.mark.parametrize("devices", [None, 2])
def test_a_models_cache_keeps_its_contents_as_it_grows(devices, monkeypatch):
    monkeypatch.setattr(sizing, "SMALLEST_CACHE_TOKENS", 4)
    mesh = devices and jax.make_mesh((devices,), ("expert",), devices=jax.devices()[:devices])
    model = loaded("granitemoe", num_layers=1, mesh=mesh)
    engine = mj.Engine(model, max_batch=1, page_size=4)
    made = engine.generate([[5]], max_tokens=8, **FREE)
    assert engine._loop.runner.num_pages == 2
    assert all(shape.is_decoding for shape in engine._loop.runner._programs)  # No new prefill.
    assert_greedy(loaded("granitemoe", num_layers=1), [[5]], made)


def test_after_a_warm_up_the_cache_grows_only_for_a_request_that_cannot_fit(monkeypatch):
    monkeypatch.setattr(sizing, "SMALLEST_CACHE_TOKENS", 16)
    monkeypatch.setattr(sizing, "_WARM_TOKENS_PER_ROW", 4)
    engine = toy_engine(max_batch=3, step_tokens=40)
    runner = engine._loop.runner
    engine.warm_up()
    assert (runner.num_pages, runner.compilations) == (
        4,
        9,
    )  # 1 to 3 rows; 4 to 64 tokens; scoring.
    engine.generate([[token] * 8 for token in range(5)], max_tokens=9, **FREE)
    assert (runner.num_pages, runner.compilations) == (4, 9)
    engine.generate([[1] * 17], max_tokens=1)
    assert runner.num_pages == 8


def engine_with_memory_for(pages, monkeypatch):
    engine = toy_engine(page_size=64, step_tokens=512)
    page_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(engine._model.init_cache(1, 64)))
    runner = engine._loop.runner
    monkeypatch.setattr(
        "moe_jax.models.memory.free_bytes", lambda _: (pages - runner.num_pages) * page_bytes
    )
    return engine


def test_the_cache_grows_no_further_than_memory_allows(monkeypatch):
    engine = engine_with_memory_for(9, monkeypatch)
    prompts = [[token] * 500 for token in range(4)]
    completions = engine.generate(prompts, max_tokens=2, **FREE)
    assert [c.tokens for c in completions] == [toy_completion(prompt, 2) for prompt in prompts]
    assert engine._loop.runner.num_pages == 8
    with pytest.raises(ValueError, match="does not fit in memory"):
        engine.add([1] * 600, max_tokens=1)
    assert engine.unfinished == 0


def test_a_request_that_outgrows_the_memory_fails_alone(monkeypatch):
    engine = engine_with_memory_for(3, monkeypatch)
    with pytest.warns(RuntimeWarning, match="prompt 0 failed: it has grown to 193 tokens.* memory"):
        long, short = engine.generate([[1] * 100, [2]], max_tokens=[500, 150], **FREE)
    assert (long.tokens, long.finish_reason) == (toy_completion([1] * 100, 93), "error")
    assert short.tokens == toy_completion([2], 150)
    assert_every_page_is_back(engine)
