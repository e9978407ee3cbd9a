"""Draws, against a sort of the vocabulary."""

import functools

import jax
import numpy as np
import pytest

from moe_jax.reference.sampling import NO_TOKEN
from moe_jax.serving.options import checked_options
from moe_jax.serving.sampling import sample, settings_of

ROWS, VOCAB = 4000, 50
KEY = np.uint32([1, 2])
POSITIONS = np.arange(ROWS, dtype=np.int32)
jitted = jax.jit(sample, static_argnums=3)


@pytest.fixture(params=["xla", "native"])
def draw(request):
    return functools.partial(draw_by, request.param)


def draw_by(implementation, logits, *choices):
    """The rows take the choices of (temperature, top_k, top_p) in turn."""
    names = ("max_tokens", "temperature", "top_k", "top_p")
    options = [checked_options(dict(zip(names, (1, *c), strict=False))) for c in choices]
    settings = np.stack([settings_of(each, KEY) for each in options])
    logits = np.broadcast_to(np.float32(logits), (ROWS, VOCAB))
    return np.asarray(jitted(logits, np.resize(settings, (ROWS, 5)), POSITIONS, implementation))


def probabilities(logits, temperature, top_k, top_p):
    logits = np.float64(logits)
    floor = np.sort(logits)[::-1][:top_k][-1]
    weights = np.where(logits >= floor, np.exp((logits - logits.max()) / temperature), 0)
    above = (weights * (logits > logits[:, None])).sum(-1)
    weights = np.where(above < top_p * weights.sum(), weights, 0)
    return weights / weights.sum()


def test_a_draw_is_the_best_noisy_score_among_the_kept_tokens(draw):
    rng = np.random.default_rng(0)
    logits = np.float32(rng.normal(size=(ROWS, VOCAB)) * 2 + rng.integers(-9, 9, (ROWS, 1)))
    logits[::3] = logits[::3].round()  # Ties, and zeros of both signs.
    logits[::7, 3:] = -np.inf
    choices = [
        (t, k, p) for t in (0.5, 3) for k in (None, 1, 5, 49, 10**20) for p in (0.31, 0.9, 1)
    ]
    key = jax.random.wrap_key_data(KEY, impl="threefry2x32")
    noises = jax.jit(jax.vmap(lambda i: jax.random.gumbel(jax.random.fold_in(key, i), (VOCAB,))))
    wanted = []
    for row, noise in enumerate(np.asarray(noises(POSITIONS))):
        temperature, top_k, top_p = choices[row % len(choices)]
        is_kept = probabilities(logits[row], temperature, top_k, top_p) > 0
        wanted.append(np.where(is_kept, logits[row] + temperature * noise, -np.inf).argmax())
    np.testing.assert_array_equal(draw(logits, *choices), wanted)


@pytest.mark.parametrize("choice", [(2, None, 1), (2, 6, 0.8), (0.7, None, 0.9)])
def test_draws_follow_the_distribution(choice, draw):
    logits = np.random.default_rng(1).normal(size=VOCAB) * 2
    shares = np.bincount(draw(logits, choice), minlength=VOCAB) / ROWS
    np.testing.assert_allclose(shares, probabilities(logits, *choice), atol=0.025)


@pytest.mark.parametrize(
    "choice", [(0, 5, 0.5), (1e-60, None, 0.5), (1e-40, 3, 0.5), (1e300, 1, 1), (9, None, 1e-60)]
)
def test_extremes_take_the_likeliest_token_beside_rows_that_draw(choice, draw):
    logits = np.random.default_rng(2).normal(size=VOCAB)
    assert set(draw(logits, choice, (1, 9, 0.9))[::2]) == {logits.argmax()}


@pytest.mark.parametrize("choice", [(0,), (1,), (1, 5, 0.5)])
def test_logits_that_are_no_distribution_give_no_token(choice, draw):
    logits = np.random.default_rng(3).normal(size=(ROWS, VOCAB))
    rows = np.arange(0, ROWS, 4)
    logits[rows, rows % VOCAB], logits[rows + 1, rows % VOCAB] = np.nan, np.inf
    logits[rows + 2] = -np.inf
    assert np.array_equal(draw(logits, choice) == NO_TOKEN, np.arange(ROWS) % 4 < 3)
