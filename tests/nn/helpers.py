"""Seeded inputs and weights for the layers' tests."""

import jax.numpy as jnp
import numpy as np


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def numpy_init(key, shape, dtype):
    """Spares each test the compilation of a random generator for each shape."""
    return jnp.asarray(normal(*shape, seed=shape[0]) / shape[0] ** 0.5, dtype)
