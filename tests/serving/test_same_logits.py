"""With the CPU kernels, a request's logits have the same bits whatever else the engine does."""

from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.cli.model_options import DEFAULT_MODEL
from moe_jax.native import library, limits
from moe_jax.serving import runner
from moe_jax.serving.scheduler import Scheduler
from tests.models.helpers import SAVED_TYPES, loaded

# Whether XLA fuses a product with a sum is LLVM's choice.
pytestmark = pytest.mark.optimized


@pytest.fixture(autouse=True)
def tokens_are_checksums(monkeypatch):
    """One changed bit of any logit then changes the rest of an answer."""

    def checksums(logits, inputs):
        bits = logits.view(jnp.uint32) * (2 * jnp.arange(logits.shape[1], dtype=jnp.uint32) + 1)
        return (bits.sum(-1) % (logits.shape[1] - 1 | 1)).astype(jnp.int32)

    monkeypatch.setattr(runner, "draw_tokens", checksums)
    runner._jitted_step.cache_clear()
    yield
    runner._jitted_step.cache_clear()
    library.limit_threads(limits.cpu_count())


def assert_neighbours_change_no_bit(model, page, **cache):
    rng = np.random.default_rng(0)
    start = rng.integers(model.config.vocab_size, size=2 * page).tolist()
    tails = (rng.integers(model.config.vocab_size, size=n).tolist() for n in (page, page - 1, 1))
    prompts = [start + tail for tail in tails]
    options = {"max_tokens": page + 2, "stop_at_eos": False}

    library.limit_threads(1)
    one_page = {"max_batch": 1, "page_size": 8 * page, "num_pages": 1, **cache}
    alone = [mj.Engine(model, **one_page).generate([p], **options)[0] for p in prompts]
    assert len({tuple(completion.tokens) for completion in alone}) == len(prompts)

    # The prompts share pages, go in chunks, and outgrow the cache together.
    library.limit_threads(limits.cpu_count())
    engine = mj.Engine(model, max_batch=3, page_size=page, num_pages=8, **cache)
    engine._loop._step_tokens = 2 * page
    preempt = Scheduler._preempt
    with mock.patch.object(Scheduler, "_preempt", autospec=True, side_effect=preempt) as spy:
        assert engine.generate(prompts, **options) == alone
    assert spy.called


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("deepseek_v3", {"quantize": "int8"}, marks=pytest.mark.essential),
        *(
            pytest.param(name, {"dtype": dtype}, marks=pytest.mark.slow)
            for name, dtype in [("qwen2_moe", "float32"), ("glm4_moe", "bfloat16")]
        ),
    ],
)
def test_small_models(name, options):
    assert name in SAVED_TYPES
    assert_neighbours_change_no_bit(loaded(name, **options), page=4)


@pytest.mark.slow
def test_nsa():
    """The prompts are long enough that blocks are chosen, and entries span the shared pages."""
    assert_neighbours_change_no_bit(loaded("version_2_nsa", quantize="int8"), page=8)


@pytest.mark.slow
def test_shared_indices_in_an_int8_cache():
    model = loaded("glm_moe_dsa", quantize="int8")
    assert_neighbours_change_no_bit(model, page=4, quantize_cache="int8")


@pytest.mark.granite
def test_granite():
    assert_neighbours_change_no_bit(mj.load(DEFAULT_MODEL, quantize="int8"), page=32)
