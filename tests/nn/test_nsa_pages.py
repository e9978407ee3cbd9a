"""Sequences that share pages of an NSA layer's cache."""

import jax
import numpy as np
import pytest

from tests.nn.test_nsa import CLOSE, X, dense, make_layer

LENGTH = 48


@jax.jit
def step(layer, x, cache, table, kv_lens, q_lens):
    return layer.step(x, cache, table, kv_lens, q_lens=q_lens)


# An entry of 8 tokens spans up to four pages of 3, which the stride does not divide.
@pytest.mark.parametrize("page", [3, pytest.param(8, marks=pytest.mark.slow)])
def test_a_sequence_goes_on_from_any_full_page_of_another(page):
    layer, width = make_layer(block=8), LENGTH // page
    blank = jax.tree.map(
        lambda a: np.full(a.shape, np.nan, a.dtype), layer.init_cache(2 * width, page)
    )
    first = X[0, :LENGTH]

    def advance(cache, table, *pieces):
        """Each piece is a text, and the start and end of its new tokens."""
        rows = np.concatenate([text[start:end] for text, start, end in pieces])
        x = np.pad(rows, [(0, 2 * LENGTH - len(rows)), (0, 0)])
        starts, ends = np.array([piece[1:] for piece in pieces]).T
        y, cache = step(layer, x, cache, table, ends, ends - starts)
        wanted = np.concatenate([dense(layer, text)[0][start:end] for text, start, end in pieces])
        np.testing.assert_allclose(np.asarray(y)[: len(rows)], wanted, **CLOSE)
        return cache

    for shared in range(1, width):
        fork, table = shared * page, np.arange(2 * width).reshape(2, width)
        table[1, :shared] = table[0, :shared]
        second = np.concatenate([first[:fork], X[1, fork:LENGTH]])
        # In the very step that fills the shared pages.
        advance(blank, table, (first, 0, LENGTH), (second, fork, LENGTH))

        before = advance(blank, table, (first, 0, LENGTH), (second, 0, 0))
        after = advance(before, table, (first, fork, fork), (second, fork, fork + 1))
        after = advance(after, table, (first, LENGTH, LENGTH), (second, fork + 1, LENGTH))
        for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
            firsts = slice(len(old) // 2)
            np.testing.assert_array_equal(np.asarray(new)[firsts], np.asarray(old)[firsts])

        # A sequence may also take tokens back, and go another way.
        advance(before, table, (second, fork - 1, LENGTH), (second, 0, 0))
