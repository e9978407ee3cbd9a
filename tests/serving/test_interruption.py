"""Ctrl-C at every line that the engine runs, and other failures in the middle of a call."""

import contextlib
import itertools

import jax
import pytest

import moe_jax as mj
from tests.models.helpers import add_tokenizer, copy_of
from tests.serving.helpers import (
    assert_every_page_is_back,
    finish,
    small_engine,
    toy_engine,
    watching,
)

PROMPTS = [[5, 6, 7], [5, 6, 7, 9, 10]]
OPTIONS = {"max_tokens": 5, "temperature": 3.0, "seed": 1, "stop": "zzz", "stop_at_eos": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return mj.load(add_tokenizer(copy_of("deepseek_v3", tmp_path_factory.mktemp("model"))))


def first_and_last_of_each(lines):
    numbered = list(enumerate(lines))
    ends = ({line: i for i, line in order}.values() for order in (numbered, numbered[::-1]))
    return sorted(set(itertools.chain(*ends)))


def of_request(updates, request):
    return [(u.token, u.text, u.completion) for u in updates if u.request == request]


def stepped(engine, strike):
    requests, updates, interrupts = [engine.add(prompt, **OPTIONS) for prompt in PROMPTS], [], 0
    with watching(strike) as lines:
        while True:
            try:
                if not engine.unfinished:
                    break
                updates += engine.step()
            except KeyboardInterrupt:
                interrupts += 1
    assert interrupts == (strike is not None)
    assert_every_page_is_back(engine)
    return [of_request(updates, request) for request in requests], lines


@pytest.mark.parametrize(("make", "file"), [(toy_engine, ".py"), (small_engine, "runner.py")])
@pytest.mark.slow
def test_no_token_is_lost_wherever_a_step_is_interrupted(model, make, file):
    def run(strike):
        return stepped(make(model, max_batch=2, num_pages=3), strike)

    run(None)  # Traces, which the runs below do not.
    wanted, lines = run(None)
    for strike in first_and_last_of_each(lines):
        if lines[strike][0].co_filename.endswith(file):
            assert run(strike)[0] == wanted, lines[strike]


@pytest.mark.slow
def test_nor_with_drafts_scores_penalties_and_a_grammar(model):
    options = {"max_tokens": 6, "n": 2, "logprobs": 1, "prompt_logprobs": 1, "min_tokens": 2}
    options |= {"regex": "(ab)+c?", "frequency_penalty": 0.1, "logit_bias": {2: 9}, "stop": "zz"}

    def run(strike):
        engine, updates = toy_engine(model, max_batch=2, speculate="ngram"), []
        engine._loop.size.is_warm = True
        engine.add("abababababab", **options)
        with watching(strike) as lines:
            while engine._open:
                with contextlib.suppress(KeyboardInterrupt):
                    updates += engine.step()
        assert_every_page_is_back(engine)
        assert strike is not None or engine.stats().accepted_tokens > 0
        return sorted(updates, key=lambda update: update.index), lines

    run(None)
    wanted, lines = run(None)
    for (code, _), strike in {line: index for index, line in enumerate(lines)}.items():
        if code.co_filename.endswith(("request.py", "editor.py", "ngram.py")):
            assert run(strike)[0] == wanted, lines[strike]


def test_an_interrupted_generate_spares_the_other_requests(model):
    def run(strike):
        engine, completions = toy_engine(model, max_batch=2, num_pages=3), None
        request = engine.add(PROMPTS[0], **OPTIONS)
        with contextlib.suppress(KeyboardInterrupt), watching(strike) as lines:
            completions = engine.generate(PROMPTS, **OPTIONS)
        assert (completions is None, engine.unfinished) == (strike is not None, 1)
        updates = finish(engine)
        assert_every_page_is_back(engine)
        assert {update.request for update in updates} == {request}
        return (updates, completions or engine.generate(PROMPTS, **OPTIONS)), lines

    run(None)
    wanted, lines = run(None)
    for strike in first_and_last_of_each(lines):
        assert run(strike)[0] == wanted, lines[strike]


def test_an_interrupt_just_after_the_cache_was_donated(model):
    wanted, _ = stepped(small_engine(model), None)
    engine = small_engine(model)
    requests = [engine.add(prompt, **OPTIONS) for prompt in PROMPTS]
    updates, runner = engine.step(), engine._loop.runner

    def launch(shape, batches):
        del runner.launch
        runner._programs[shape](runner._weights, runner.cache, shape.pack(*batches))
        raise KeyboardInterrupt

    runner.launch = launch
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    assert all(pages.is_deleted() for pages in runner.cache)
    updates += finish(engine)
    assert [of_request(updates, request) for request in requests] == wanted


@pytest.mark.parametrize(
    ("error", "computed"), [(KeyboardInterrupt, 8 + 2), (RuntimeError, 16 + 2)]
)
def test_a_wait_for_the_device_goes_on_unless_the_step_failed(error, computed):
    engine = toy_engine()
    runner = engine._loop.runner

    class Result:
        def __init__(self, *step):
            del runner.launch
            self.tokens, self.errors = runner.launch(*step), [error]

        def __array__(self, *_, **__):
            if self.errors:
                raise self.errors.pop()
            return self.tokens

    runner.launch = Result
    engine.add([3] * 8, max_tokens=3, stop_at_eos=False)
    with pytest.raises(error):
        engine.step()
    (wanted,) = toy_engine().generate([[3] * 8], max_tokens=3, stop_at_eos=False)
    assert (finish(engine)[-1].completion, runner.computed) == (wanted, computed)


def test_an_error_in_on_token_ends_its_call_alone_and_compiles_nothing():
    engine = small_engine()
    before = engine.generate(PROMPTS, max_tokens=6)
    with pytest.raises(ZeroDivisionError):
        engine.generate([[9, 9]], max_tokens=6, on_token=lambda *_: 1 / 0)
    assert_every_page_is_back(engine)
    with jax.no_tracing():
        assert engine.generate(PROMPTS, max_tokens=6) == before
