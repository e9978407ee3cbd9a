"""Quantizing and packing on the host gives the bits that `quantize_weights` and `pack` give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.native import library, packing
from moe_jax.quant.layouts import Format
from moe_jax.quant.weight_quantizer import quantize_weights

pytestmark = pytest.mark.skipif(bool(library.unavailable()), reason="needs the native library")


@pytest.mark.parametrize(
    ("bits", "inputs", "group", "dtype"),
    [
        (4, 77, 32, jnp.bfloat16),
        (8, 77, 32, jnp.float16),
        (4, 64, 7, jnp.float32),
        (4, 200, 128, jnp.float32),
    ],
)
def test_rows_are_quantized_and_packed_in_any_pieces(bits, inputs, group, dtype):
    rows = np.random.default_rng(0).standard_normal((48, inputs))
    rows[0], rows[1, 3], rows[2, -1], rows[3, 0] = 0, np.nan, -np.inf, np.nan
    rows[4] *= 2.0**-110
    rows[5, :7] = [8, -8, 0.5, 1.5, -2.5, 7.5, -7.5]  # Ties, for the extreme and for rounding.
    rows[6, :7] = [127, 0.5, 1.5, -2.5, -126.5, -126, 0]
    rows = rows.astype(dtype)
    format = Format(f"int{bits}", -2, group, "bfloat16")
    wanted = jax.tree.leaves(jax.jit(lambda w: mj.pack(quantize_weights(w, format)))(rows.T))
    panels = [np.ones(leaf.shape, leaf.dtype) for leaf in wanted]
    for start, end in [(37, 48), (0, 5), (5, 37)]:
        codes, scales = packing.quantize_rows(rows[start:end], bits, group)
        packing.pack_rows(codes, bits, panels[0], start)
        packing.pack_rows(scales, 16, panels[1], start)
    for actual, leaf in zip(panels, wanted, strict=True):
        np.testing.assert_array_equal(np.float32(actual), np.float32(leaf))


@pytest.mark.parametrize(("width", "column"), [(8, 13), (8, -1), (9, 0)])
def test_rows_that_would_leave_the_panels_are_refused(width, column):
    with pytest.raises(ValueError, match="do not fit"):
        packing.pack_rows(np.ones((4, width), np.int8), 8, np.ones((1, 2, 64), np.int8), column)
