"""One step for prompts, decoding and drafts: which logits it computes, and which pages it keeps."""

import numpy as np
import pytest

from moe_jax.serving.inputs import Shapes
from tests.serving.helpers import (
    VOCAB_SIZE,
    assert_every_page_is_back,
    finish,
    small_engine,
    toy_completion,
    toy_engine,
)

FREE = {"stop_at_eos": False}
STEM = [5, 6, 7, 8, 9]
PROMPTS = [[*STEM, 1], [*STEM, 2, 3], STEM]


def roomy_engine():
    engine = small_engine(max_batch=4, page_size=2, num_pages=12)
    engine._loop._step_tokens = 8
    return engine


def run_with_drafts(engine, prompts, options, wanted, seed):
    """Each draft starts right and goes wrong. Returns the tokens, and the gains of each step."""
    rng, gains = np.random.default_rng(seed), set()
    made = {engine.add(prompt, **options): [] for prompt in prompts}
    while engine.unfinished:
        for number, (request,) in engine._open.items():
            right = wanted[number][len(made[number]) :][: rng.integers(4)]
            request.draft = right + rng.integers(VOCAB_SIZE, size=rng.integers(4)).tolist()
        updates = engine.step()
        for update in updates:
            made[update.request].append(update.token)
        gains |= {sum(update.request == number for update in updates) for number in made}
        for lane in engine._loop.lanes:
            for request in lane.running:
                assert len(request.pages) <= -(-len(request.tokens) // lane.page_size)
    assert_every_page_is_back(engine)
    return list(made.values()), gains


@pytest.mark.parametrize("options", [{}, {"temperature": 1.5, "top_p": 0.9, "seed": 3}])
def test_verified_drafts_give_the_tokens_of_plain_decoding(options):
    options = options | {"max_tokens": 12, **FREE}
    wanted = [roomy_engine().generate([prompt], **options)[0].tokens for prompt in PROMPTS]
    made, gains = run_with_drafts(roomy_engine(), PROMPTS, options, wanted, seed=0)
    assert made == wanted
    assert gains >= {1, 2, 3}


@pytest.mark.parametrize("seed", range(24))
def test_a_rejected_draft_leaves_nothing_in_shared_pages(seed):
    page_size = 1 + seed % 4
    engine = toy_engine(
        page_size=page_size, num_pages=-(-(20 + seed) // page_size), lanes=1 + seed // 16
    )
    # The later prompts are the earlier ones with part of their answers, as in a conversation.
    prompts = PROMPTS + [prompt + toy_completion(prompt, 5) for prompt in PROMPTS]
    wanted = [toy_completion(prompt, 9) for prompt in prompts]
    assert run_with_drafts(engine, prompts, {"max_tokens": 9, **FREE}, wanted, seed)[0] == wanted
    for lane, cache in zip(engine._loop.lanes, engine._loop.runner.cache.tokens, strict=True):
        for page, (_, tokens) in lane.pool._keys.items():
            assert tuple(cache.reshape(-1, page_size)[page]) == tokens


def test_a_request_ends_at_a_stop_token_inside_its_draft():
    engine, wanted = toy_engine(), toy_completion(STEM, 3)
    (request,) = engine._open[engine.add(STEM, max_tokens=9)]
    request.draft, request._stop_tokens = wanted, (wanted[1],)
    assert [update.token for update in engine.step()] == wanted[:2]
    assert_every_page_is_back(engine)


def test_a_draft_costs_a_younger_request_neither_its_turn_nor_its_page():
    engine = toy_engine(num_pages=4)
    older, younger = (engine.add([token] * 4, max_tokens=8, **FREE) for token in (1, 2))
    engine.step()
    engine._open[older][0].draft = [0] * 20
    assert [update.request for update in engine.step()] == [older, younger]


@pytest.mark.parametrize("step_tokens", [1, 8])
def test_nothing_is_drawn_inside_a_prompt(step_tokens):
    engine = toy_engine(max_batch=1, step_tokens=step_tokens)
    engine.generate([[1] * 30], max_tokens=2, **FREE)
    assert engine._loop.runner.drawn == 2


def test_a_page_is_published_only_once_its_step_has_finished():
    engine = toy_engine()
    runner = engine._loop.runner
    for _ in range(2):
        engine.add(STEM, max_tokens=2, **FREE)

    def launch(*step):
        del runner.launch
        assert engine._loop.lanes[0].pool.find(STEM, 4) == ([], 0)
        return runner.launch(*step)

    runner.launch = launch
    assert len(engine.step()) == 2
    finish(engine)
    assert runner.computed == 6 + 2


def test_prompts_that_come_in_pairs_share_pages_within_one_step():
    engine = toy_engine(max_batch=8, step_tokens=64, num_pages=32)
    prompts = [[token] * 9 for token in (1, 1, 2, 2, 3, 3, 4, 4)]
    for prompt in prompts:
        engine.add(prompt, max_tokens=1, **FREE)
    assert [[update.token] for update in engine.step()] == [toy_completion(p, 1) for p in prompts]
    assert engine._loop.runner.computed == 4 * (9 + 1)


def test_shared_pages_outlive_a_request_that_is_cancelled_while_it_writes_them():
    engine = toy_engine()
    runner, first = engine._loop.runner, engine.add(STEM, max_tokens=3, **FREE)
    engine.add(STEM, max_tokens=3, **FREE)

    def launch(*step):
        del runner.launch
        result = runner.launch(*step)
        engine._loop._remove(engine._open.pop(first)[0])
        return result

    runner.launch = launch
    tokens = [update.token for _ in range(3) for update in engine.step()]
    assert tokens == toy_completion(STEM, 3)
    assert engine._loop.lanes[0].pool.find(STEM, 4)[0]
    assert_every_page_is_back(engine)


def test_a_short_step_is_padded_little_and_shapes_are_few():
    engine = toy_engine(max_batch=8, step_tokens=512)
    engine.generate([[1, 2, 3, 4]], max_tokens=1)
    assert [shape.tokens for shape in engine._loop.runner._programs] == [4]
    assert [len(Shapes(8, 512, drafts, 1).every()) for drafts in (False, True)] == [13, 13]
