"""Work whose amount is data, in programs whose loops have fixed lengths.

On a GPU, a loop whose length is data makes the host wait in every iteration. A loop of any kind
stays out of CUDA graphs, which do take conditionals.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jaxtyping import Array, Int

Step = Callable[[Any, Any], Any]

_RADIX = 4


def looped(count: Int[Array, ""], most: int, step: Step, state: Any) -> Any:
    """`fori_loop(0, count, ...)` for a count of at most `most`.

    Loops are nested like the digits of the count, so each skips at most three iterations.
    """

    def run(size: int, first: Any, state: Any) -> Any:
        if size == 1:
            return step(first, state)
        part = 1
        while part * _RADIX < size:
            part *= _RADIX

        def visit(digit: Array, state: Any) -> Any:
            start = first + digit * part
            return only_if(start < count, functools.partial(run, part, start), state)

        return lax.fori_loop(0, -(-size // part), visit, state)

    return run(most, 0, state)


def unrolled(count: Int[Array, ""], most: int, step: Step, state: Any) -> Any:
    """The same with no loop, for a count of at least 1."""
    state = step(0, state)
    for index in range(1, most):
        state = only_if(index < count, functools.partial(step, index), state)
    return state


def only_if(condition: Array, change: Callable[[Any], Any], state: Any) -> Any:
    return lax.cond(condition, change, lambda same: same, state)


@jax.custom_batching.custom_vmap
def largest(counts: Int[Array, "..."]) -> Int[Array, ""]:
    """Also over the axes of `vmap`, which would run every branch of a mapped conditional."""
    return counts.max()


@largest.def_vmap
def _largest_of_all(size: int, is_mapped: Any, counts: Array) -> tuple[Array, bool]:
    return largest(counts), False
