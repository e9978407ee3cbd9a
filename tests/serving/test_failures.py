"""A request that meets a fault ends alone, and says why."""

import jax
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.text import TextStream
from tests.models.helpers import add_tokenizer, copy_of, loaded
from tests.serving.helpers import assert_every_page_is_back, finish, small_engine, toy_engine

FREE = {"stop_at_eos": False}


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "top_p": 0.9, "seed": [1, 2, 3]}])
def test_nan_fails_only_the_request_that_meets_it(options):
    prompts, options = [[5, 6], [7, 66, 8, 9, 1], [10]], options | {"max_tokens": 3, **FREE}
    wanted = small_engine().generate(prompts, **options)
    model = jax.tree.map(lambda leaf: leaf, loaded("deepseek_v3"))
    table = np.array(model.embedding[...])
    table[66, 3] = np.nan
    model.embedding[...] = jax.numpy.asarray(table)
    engine, streamed = small_engine(model), set()
    with pytest.warns(RuntimeWarning, match="prompt 1 failed: .* after 5 tokens are NaN"):
        first, failed, last = engine.generate(
            prompts, on_token=lambda index, *_: streamed.add(index), **options
        )
    assert [first, last] == wanted[::2]  # The last takes over the pages that hold NaN.
    assert (failed.tokens, failed.finish_reason, streamed) == ([], "error", {0, 2})

    request = engine.add([66], max_tokens=2)
    (update,) = finish(engine)
    assert (update.request, update.token) == (request, None)
    assert "NaN" in update.completion.error
    assert_every_page_is_back(engine)


def test_a_decoding_fault_fails_only_its_request(tmp_path, monkeypatch):
    model = mj.load(add_tokenizer(copy_of("deepseek_v3", tmp_path)))
    hit, spared = toy_engine(model).generate([[1], [2]], max_tokens=4, **FREE)
    push = TextStream.push

    def faulty(stream, token):
        if token == hit.tokens[2]:
            raise RuntimeError("Invalid prefix")
        return push(stream, token)

    monkeypatch.setattr(TextStream, "push", faulty)
    engine = toy_engine(model)
    with pytest.warns(RuntimeWarning, match="could not be decoded: Invalid prefix"):
        failed, other = engine.generate([[1], [2]], max_tokens=4, **FREE)
    assert (failed.tokens, failed.finish_reason, other) == (hit.tokens[:2], "error", spared)
    assert_every_page_is_back(engine)
