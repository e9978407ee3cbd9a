"""An integer product's bits do not depend on which kernel computes it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.native import library
from moe_jax.quant.layouts import Format
from moe_jax.quant.qarray import encode
from tests.native import harness
from tests.native.harness import native, normal

# Every expert gets the first of the same rows. AMX takes 16 or more, in blocks of one tile or two.
SIZES = np.int32([1, 5, 9, 15, 16, 17, 32, 33, 50])


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "weight_group", "activation_group", "scale_dtype"),
    [
        ("int8", 320, 70, 128, 64, jnp.bfloat16),
        ("int8", 96, 33, 32, 32, jnp.bfloat16),
        ("int4", 96, 130, 32, 32, jnp.bfloat16),
        # Groups that take several passes, and that share a line where they meet.
        ("int8", 2172, 17, 1086, None, jnp.float32),
        ("int4", 2304, 40, 2176, None, jnp.float32),
        ("int4", 192, 16, 64, 128, jnp.bfloat16),
    ],
)
def test_sets_and_row_counts_agree(
    kind, inputs, outputs, weight_group, activation_group, scale_dtype
):
    rng = np.random.default_rng(0)
    limit = 128 if kind == "int8" else 8
    codes = rng.integers(-limit, limit, (1, inputs, outputs), np.int8)
    scales = normal(rng, (1, -(-inputs // weight_group), outputs), scale_dtype)
    codes, scales = (np.repeat(part, len(SIZES), axis=0) for part in (codes, scales))
    format = Format(kind, -2, weight_group, scales.dtype.name)
    w = jax.jit(encode, static_argnums=(2, 3))(codes, scales, format, "cpu")
    rows = np.concatenate([np.arange(size) for size in SIZES])
    x = normal(rng, (SIZES.max(), inputs))[rows]

    product = native(mj.grouped_matmul, activation_group=activation_group)
    results = harness.on_each_instruction_set(product, x, w, SIZES)
    by_set = dict(zip(library.instruction_sets(), map(np.asarray, results), strict=True))
    for name, result in by_set.items():
        np.testing.assert_array_equal(result, result[-SIZES[-1] :][rows], err_msg=name)
    # bfloat16 scales take a shorter way than the same values in float32.
    widened = harness.quantized(codes, scales, kind, weight_group, True)
    np.testing.assert_array_equal(product(x, widened, SIZES), product(x, w, SIZES))
    # The portable set has no fused multiply-add.
    fused = [result for name, result in by_set.items() if name.startswith(("avx", "amx"))]
    for result in fused[1:]:
        np.testing.assert_array_equal(result, fused[0])
