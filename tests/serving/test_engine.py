"""Generation, checked against the model's cache-free call."""

import operator
import re
import shutil
from unittest import mock

import jax
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.checkpoints.loading import abstract_model
from moe_jax.serving.inputs import Shape
from moe_jax.serving.request import Request
from moe_jax.serving.runner import _jitted_step
from tests.models.helpers import add_tokenizer, copy_of, loaded
from tests.serving.helpers import (
    assert_every_page_is_back,
    assert_greedy,
    finish,
    small_engine,
    toy_completion,
    toy_engine,
    watching,
)


def test_a_long_prompt_is_chunked_while_others_decode():
    model, rng = loaded("granitemoe"), np.random.default_rng(0)
    prompts = [rng.integers(67, size=length).tolist() for length in (3, 530, 1, 7)]
    engine = mj.Engine(model, max_batch=2, page_size=16)
    assert_greedy(model, prompts, engine.generate(prompts, max_tokens=4, stop_at_eos=False), 534)


def test_sampling_follows_the_seed():
    def draw(seed):
        options = {"max_tokens": 8, "temperature": 2.0, "stop_at_eos": False}
        return [c.tokens for c in small_engine().generate([[5, 6], [5, 6]], seed=seed, **options)]

    first, second = draw(1)
    assert first != second
    assert draw(1) == [first, second] != draw(2)


def test_seeded_draws_never_change():
    made = small_engine().generate([[5, 6], [5, 6]], max_tokens=4, temperature=2.0, seed=7)
    assert [completion.tokens for completion in made] == [[53, 5, 51, 42], [9, 50, 24, 63]]


def test_options_may_differ_between_prompts():
    engine, prompts = small_engine(), [[5, 6], [7]]
    each = {"max_tokens": [5, 3], "temperature": [2.0, 1.0], "top_k": [None, 9], "seed": [3, 4]}
    for index, prompt in enumerate(prompts):
        engine.add(prompt, top_p=0.9, **{name: values[index] for name, values in each.items()})
    ends = {u.request: u.completion for u in finish(engine) if u.completion}
    assert engine.generate(prompts, top_p=0.9, **each) == [ends[0], ends[1]]


def test_unseeded_requests_differ():
    first, second = small_engine().generate([[5]] * 2, max_tokens=9, temperature=50.0)
    assert first != second


def test_pages_of_earlier_weights_are_not_shared():
    model = jax.tree.map(lambda leaf: leaf, loaded("deepseek_v3"))
    engine, prompts = small_engine(model), [[*range(9)]]
    before = engine.generate(prompts, max_tokens=4, stop_at_eos=False)
    model.embedding[...] = jax.numpy.asarray(np.asarray(model.embedding[...])[::-1])
    with jax.no_tracing():
        after = engine.generate(prompts, max_tokens=4, stop_at_eos=False)
    assert after != before
    assert_greedy(model, prompts, after)


def test_a_request_goes_on_after_training_has_donated_the_weights():
    model = jax.tree.map(lambda leaf: leaf, loaded("deepseek_v3"))
    table = np.array(model.embedding[...])
    model.embedding[...] = jax.device_put(table)
    engine = small_engine(model)
    engine.add([5, 6, 7], max_tokens=4, stop_at_eos=False)
    engine.step()
    jax.tree.leaves(model.embedding)[0].delete()
    model.embedding.set_value(jax.device_put(table))
    assert_greedy(model, [[5, 6, 7]], [finish(engine)[-1].completion])


def test_generate_keeps_the_updates_of_other_requests():
    engine = toy_engine()
    short, long, dropped = (engine.add([n], max_tokens=n, stop_at_eos=False) for n in (2, 9, 3))
    engine.generate([[1]], max_tokens=5, stop_at_eos=False)
    assert engine.unfinished == 3
    assert engine.cancel(dropped) == mj.Completion(toy_completion([3], 3), None, "length")
    updates = finish(engine)
    assert [u.token for u in updates if u.request == short] == toy_completion([2], 2)
    assert [u.token for u in updates if u.request == long] == toy_completion([9], 9)
    assert len(updates) == 11
    assert engine.step() == []
    assert_every_page_is_back(engine)
    assert engine.cancel(short) is engine.cancel(dropped) is None
    for request in (99, -1, "0", [0]):
        with pytest.raises(ValueError, match="there is no request"):
            engine.cancel(request)


def test_cancelling_takes_the_same_work_however_long_the_queue():
    def comparisons(count):
        engine = toy_engine()
        requests = [engine.add([1], max_tokens=3, stop_at_eos=False) for _ in range(count)]
        engine.generate([[2]], max_tokens=1)  # They finish, and their updates wait.
        requests += [engine.add([1], max_tokens=3) for _ in range(count)]
        with (
            mock.patch.object(Request, "__eq__", side_effect=operator.is_, autospec=True) as same,
            watching() as lines,
        ):
            assert all(map(engine.cancel, reversed(requests)))
        assert engine.step() == []
        assert_every_page_is_back(engine)
        return same.call_count + len(lines)

    assert comparisons(80) <= 10 * comparisons(8)


def test_an_int8_cache_is_for_latents():
    engine = small_engine(quantize_cache="int8", max_batch=1)
    (made,) = engine.generate([[5]], max_tokens=4, stop_at_eos=False)
    assert any(pages.dtype == np.int8 for pages in engine._loop.runner.cache)
    assert_greedy(loaded("deepseek_v3"), [[5]], [made])
    with pytest.raises(ValueError, match="latent"):
        mj.Engine(loaded("granitemoe"), quantize_cache="int8")
    with pytest.raises(ValueError, match='quantize_cache must be None or "int8"'):
        small_engine(quantize_cache="int4")


@pytest.mark.lengthy
def test_a_step_of_a_long_prompt_needs_little_memory():
    model = abstract_model("deepseek-v2-lite", num_layers=2, quantize="int8")
    weights, tree = jax.tree.flatten(model)
    pages, cache_tree = jax.tree.flatten(jax.eval_shape(lambda: model.init_cache(512, 64)))
    shape, step = Shape(8, 512, 8, False, 512), _jitted_step(tree, cache_tree, mj.tuning.snapshot())
    memory = step.lower(weights, pages, shape.pack([]), shape).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 200e6
    logits = 4 * shape.outputs * model.config.vocab_size
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < logits + 1e3  # No cache.


def test_text_streams_and_stops_at_the_end_token(tmp_path):
    folder = add_tokenizer(copy_of("deepseek_v3", tmp_path))
    engine, pieces = small_engine(mj.load(folder)), []
    options = {"max_tokens": 10, "temperature": 5.0, "seed": 0}
    (free,) = engine.generate(["ab"], stop_at_eos=False, **options)
    assert free.finish_reason == "length"

    (cut,) = engine.generate(["ab"], stop=["?", free.text[1:3]], stop_at_eos=False, **options)
    assert (cut.text, cut.finish_reason) == (free.text[:1], "stop")

    stop = free.tokens.index(free.tokens[8])
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": [{free.tokens[stop]}]}}')
    engine = small_engine(mj.load(folder))
    (stopped,) = engine.generate([[0, 2, 3]], on_token=lambda *p: pieces.append(p), **options)
    assert (stopped.tokens, stopped.finish_reason) == (free.tokens[: stop + 1], "stop")
    assert [(index, token) for index, token, _ in pieces] == [(0, t) for t in stopped.tokens]
    assert "".join(text for *_, text in pieces) == stopped.text != ""
    assert free.text.startswith(stopped.text)


def test_a_turn_ends_at_the_tokenizers_own_end_token_or_a_control_token_given_as_stop(tmp_path):
    folder = add_tokenizer(copy_of("deepseek_v3", tmp_path, eos_token_id=None))
    (folder / "generation_config.json").unlink()
    prompt = next([n] for n in range(67) if toy_completion([n], 9).count(1) == 1)
    wanted = toy_completion(prompt, toy_completion(prompt, 9).index(1) + 1)

    def made(**options):
        (completion,) = toy_engine(mj.load(folder)).generate([prompt], max_tokens=10, **options)
        return completion.tokens, completion.finish_reason

    assert made()[1] == "length"
    assert made(stop="<|end|>", stop_at_eos=False) == (wanted, "stop")
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|end|>"}')
    assert made() == (wanted, "stop")
    assert made(stop_at_eos=False)[1] == "length"


def test_text_is_that_of_the_tokenizer_that_was_loaded(tmp_path):
    template = (
        "{{ messages[0].content }}{{ tools[0].name }}{{ mood }}{{ 'q' * add_generation_prompt }}"
    )
    folder = add_tokenizer(copy_of("deepseek_v3", tmp_path), template)
    model = mj.load(folder)
    shutil.rmtree(folder)
    engine = toy_engine(model)
    tokens = engine.encode_chat("a", tools=[{"name": "b"}], add_generation_prompt=False, mood="c")
    assert engine.decode(np.array([0, *tokens])) == "abc"
    with pytest.raises(ValueError, match="tokens has token id 67"):
        engine.decode([67])
    with pytest.raises(ValueError, match="640"):
        engine.add("ab " * 10**6, max_tokens=1)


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
        ([[1]], {"top_k": 0}, "top_k must be a positive integer, got 0"),
        ([[1]], {"top_p": 0}, "top_p must be above 0 and at most 1, got 0"),
        ([[1]], {"top_p": "0.9"}, "top_p must be above 0 and at most 1, got '0.9'"),
        ([[1]], {"seed": 1.5}, "seed must be an integer"),
        ([[1]], {"stop": ["a", ""]}, "stop must be a non-empty string or a list of them"),
        ([[1]], {"stop": [13]}, "stop must be a non-empty string or a list of them"),
        ([[1]], {"stop": "a"}, "stop strings need a tokenizer"),
        ([[1]], {"stop_at_eos": "no"}, "stop_at_eos must be True or False"),
        ([[1]], {"seed": [1, 2]}, "seed has 2 values for 1 prompts"),
        ([[1]], {"on_token": 1}, "on_token must be a function"),
    ],
)
def test_bad_requests_are_refused(prompts, options, message):
    engine = toy_engine(num_pages=3)
    engine.add([1], max_tokens=2, stop_at_eos=False)
    with pytest.raises(ValueError, match=re.escape(message)):
        engine.generate(prompts, **{"max_tokens": 2} | options)
    assert [update.token for update in finish(engine)] == toy_completion([1], 2)


def test_no_prompts_give_no_completions():
    assert small_engine().generate([], max_tokens=1) == []
