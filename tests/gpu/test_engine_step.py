"""What an untuned `Engine` runs on a GPU, for the first two layers of real models."""

import functools

import jax
import pytest

from moe_jax.checkpoints.loading import abstract_model
from moe_jax.serving.inputs import Shape
from moe_jax.serving.runner import _step_lane
from tests.gpu.cards import CARDS
from tests.gpu.programs import loops, temporary_bytes

pytestmark = pytest.mark.compile_gpu
GRANITE, LITE, PAGES = "granite-3.1-1b-a400m", "deepseek-v2-lite", 4


def step_of(card, name, quantize, shape):
    model = abstract_model(name, quantize=quantize, num_layers=2, device_kind=CARDS[card].kind)
    cache = jax.eval_shape(lambda: model.init_cache(32 * PAGES, 64))
    return CARDS[card], functools.partial(_step_lane, shape, False), model, cache, shape.pack([])


@pytest.mark.parametrize(
    ("card", "name", "quantize", "rows"),
    [("H100", GRANITE, "int8", 32), ("A100", GRANITE, None, 1), ("B200", LITE, "int4", 16)],
)
def test_decoding_is_one_graph_that_copies_no_weights(card, name, quantize, rows, as_one_graph):
    shape = Shape(rows, rows, rows, True, PAGES)
    program = as_one_graph(*step_of(card, name, quantize, shape), donate_argnums=1)
    if jax.__version_info__ >= (0, 12):  # The head in bfloat16 would be 100 or 420 MB.
        assert temporary_bytes(program) < 50e6


@pytest.mark.lengthy
def test_a_prompt_makes_the_host_wait_only_for_the_experts_overflow():
    card, *step = step_of("H100", GRANITE, "int8", Shape(8, 512, 8, False, PAGES))
    program = card.compile(*step, donate_argnums=1)
    assert loops(program).count(None) == 1  # The last layer's experts get only the outputs' rows.
