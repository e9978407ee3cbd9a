"""One engine, called from several threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.serving.helpers import (
    assert_every_page_is_back,
    finish,
    small_engine,
    toy_completion,
    toy_engine,
)

FREE = {"stop_at_eos": False}


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("make", [toy_engine, small_engine])
def test_each_thread_gets_its_solo_answer_and_its_own_callbacks(make):
    def answer(engine, token):
        seen = []
        options = {"max_tokens": 6, "temperature": 1.0, "seed": token, **FREE}
        (made,) = engine.generate(
            [[token, 3]],
            on_token=lambda _, t, __: seen.append((t, threading.get_ident())),
            **options,
        )
        assert seen == [(t, threading.get_ident()) for t in made.tokens]
        return made

    wanted, engine = [answer(make(), token) for token in range(24)], make()
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(answer, [engine] * 24, range(24))) == wanted
    assert_every_page_is_back(engine)


def test_threads_add_cancel_and_step_and_each_update_comes_once():
    engine = toy_engine(num_pages=6)

    def work(token):
        kept, dropped = (engine.add([token, n], max_tokens=7, **FREE) for n in (0, 1))
        updates = engine.step()
        engine.cancel(dropped)
        return kept, updates + finish(engine)

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(work, range(60)))
    updates = [update for _, each in results for update in each]
    for token, (request, _) in enumerate(results):
        own, wanted = [u for u in updates if u.request == request], toy_completion([token, 0], 7)
        assert sorted(update.token for update in own) == sorted(wanted)
        assert [update.completion.tokens for update in own if update.completion] == [wanted]
    assert_every_page_is_back(engine)


def test_a_thread_that_waits_for_the_device_holds_up_no_other():
    engine, is_waiting, is_done = toy_engine(), threading.Event(), threading.Event()
    runner = engine._loop.runner

    class SlowResult:
        def __init__(self, *step):
            del runner.launch
            self.tokens = runner.launch(*step)

        def __array__(self, *_, **__):
            is_waiting.set()
            assert is_done.wait(60)
            return self.tokens

    runner.launch = SlowResult
    first = engine.add([1], max_tokens=3, **FREE)
    with ThreadPoolExecutor(1) as thread:
        step = thread.submit(engine.step)
        assert is_waiting.wait(60)
        engine.add([2], max_tokens=3, **FREE)
        assert engine.cancel(first).tokens == []
        is_done.set()
        assert step.result() == []
    assert finish(engine)[-1].completion.tokens == toy_completion([2], 3)
