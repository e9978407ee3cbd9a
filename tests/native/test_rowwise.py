import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.ops.rowwise import rms_norm, rotate
from moe_jax.ops.sampling import draw
from tests.native.harness import assert_matches_reference, normal


@pytest.mark.parametrize(("width", "dtype"), [(1, jnp.float16), (77, jnp.bfloat16)])
def test_rms_norm(width, dtype):
    rng = np.random.default_rng(0)
    x, scale = normal(rng, (300, width), dtype), normal(rng, width, dtype)
    x[0], x[1, 0], x[2, 0] = 0, np.nan, np.inf
    assert_matches_reference(rms_norm, x, scale, eps=0.01, out_dtype=jnp.float32, tolerance=1e-6)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("width", "pairs"), [(2, 1), (64, 32), (61, 27)])
def test_rotate(width, pairs, interleaved):
    rng = np.random.default_rng(0)
    x, turns = normal(rng, (2, 50, 3, width)), normal(rng, (50, 2, pairs))
    assert_matches_reference(rotate, x, turns, interleaved=interleaved, tolerance=1e-6)


@pytest.mark.parametrize("vocab", [1, 333])
def test_draw(vocab):
    rng, rows = np.random.default_rng(0), 200
    logits = normal(rng, (rows, vocab)) * rng.choice(np.float32([0.1, 3, 30]), (rows, 1))
    logits[::3], logits[::7, 3:] = logits[::3].round(), -np.inf
    logits[1, -1], logits[2, -1], logits[4] = np.nan, np.inf, -np.inf
    settings = (
        rng.choice(np.float32([0, 0.5, 4]), rows),
        rng.choice(np.float32([0.03, 0.83, 1]), rows),
        rng.choice(np.int32([0, -1, 1, 40, 2**31 - 1]), rows),
        rng.integers(2**32, size=(rows, 2), dtype=np.uint32),
        rng.integers(2**31, size=rows, dtype=np.int32),
    )
    assert_matches_reference(draw, logits, *settings, tolerance=0)
