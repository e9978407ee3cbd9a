"""Which lane a request runs in."""

import pytest

from tests.serving.helpers import assert_every_page_is_back, finish, toy_completion, toy_engine
from tests.serving.test_scheduler import traffic

FREE = {"stop_at_eos": False}


def running(engine):
    return [[request.number for request in lane.running] for lane in engine._loop.lanes]


def started(engine, *prompts, max_tokens=8):
    for prompt in prompts:
        engine.add(prompt, max_tokens=max_tokens, **FREE)
    engine.step()
    return running(engine)


def test_a_request_joins_the_lane_with_the_fewest_tokens():
    engine = toy_engine(lanes=2, step_tokens=64)
    assert started(engine, [1] * 20, [2] * 5, [3] * 5, [4] * 11, [5]) == [[0, 4], [1, 2, 3]]


def test_a_waiting_request_takes_whichever_place_is_free_first():
    engine = toy_engine(lanes=2, max_batch=1)
    for token, max_tokens in enumerate([9, 3, 3, 3]):
        engine.add([token], max_tokens=max_tokens, **FREE)
    assert [len(updates) for updates in iter(engine.step, [])] == [2] * 9


def test_a_conversation_returns_to_its_pages_although_another_lane_is_lighter():
    engine, history = toy_engine(lanes=2, step_tokens=64), [7] * 20
    engine.generate([[1], history], max_tokens=1)
    assert started(engine, [2], [3] * 6) == [[2], [3]]
    before = engine._loop.runner.computed
    assert started(engine, [*history, 8]) == [[2], [3, 4]]
    assert engine._loop.runner.computed - before == 3


def test_a_prefix_that_all_share_leaves_no_lane_idle():
    engine = toy_engine(lanes=3, step_tokens=64)
    for tail in range(6):
        lanes = started(engine, [7] * 20 + [tail])
    assert [*map(len, lanes)] == [2, 2, 2]
    assert engine._loop.runner.computed == 3 * 20 + sum(range(7))


def test_free_pages_count_for_more_than_load():
    engine, stem = toy_engine(lanes=2, num_pages=10, step_tokens=64), [7] * 16
    started(engine, [*stem, 1], [2] * 30, max_tokens=4)
    # The first lane gets more tokens, but they share their pages.
    assert started(engine, [*stem, 3], max_tokens=4) == [[0, 2], [1]]
    assert started(engine, [4] * 11, max_tokens=2) == [[0, 2, 3], [1]]


def test_a_preempted_request_moves_to_a_lane_that_has_pages():
    engine, prompts = toy_engine(lanes=2, num_pages=4), [[1], [2, 2], [3]]
    for prompt, max_tokens in zip(prompts, [16, 2, 16], strict=True):
        engine.add(prompt, max_tokens=max_tokens, **FREE)
    updates = engine.step()
    assert running(engine) == [[0, 2], [1]]
    updates += [update for _ in range(10) for update in engine.step()]
    assert running(engine) == [[0], [2]]
    updates += finish(engine)
    assert [u.token for u in updates if u.request == 2] == toy_completion([3], 16)
    assert_every_page_is_back(engine)


@pytest.mark.parametrize("seed", range(6))
def test_every_request_reads_its_own_tokens_in_crowded_lanes(seed):
    engine = toy_engine(lanes=2 + seed % 3, max_batch=3, page_size=2, num_pages=10)
    for prompt, _, completion in traffic(engine, seed, 60, capacity=20):
        assert completion.tokens == toy_completion(prompt, len(completion.tokens))
