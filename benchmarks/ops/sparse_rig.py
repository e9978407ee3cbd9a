"""What the benchmarks of sparse against dense attention share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.measure.timing import Timer

PAGE_SIZE = 64
DEVIATION = 74  # of `random_floats`


def random_floats(rng: np.random.Generator, *shape: int) -> jax.Array:
    """Random bytes as bfloat16, which are quick to make."""
    return jnp.array(rng.integers(-127, 128, shape, np.int8).astype(jnp.bfloat16))


def assert_close(actual: Any, expected: Any) -> None:
    actual, expected = np.float32(actual), np.float32(expected)
    tolerance = np.abs(expected).max() / 100  # A few roundings to bfloat16.
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def race(
    dense: Callable[[], Any], sparse: Callable[[], Any], check: Callable[[], None], rounds: int
) -> str:
    """The table cells of both medians and their ratio, once `check` has passed the results."""
    jax.block_until_ready([dense(), sparse()])
    check()
    summaries = Timer().in_turns({"dense": dense, "sparse": sparse}, rounds)
    slow, fast = (1e3 * summary.median for summary in summaries.values())
    return f"{slow:,.2f} ms | {fast:,.2f} ms | {slow / fast:.2f}"
