import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from tests.native.harness import INT32_MAX, INT32_MIN, native, normal, on_each_instruction_set
from tests.ops.test_compression import expected


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_strips_tails_and_wild_lengths(dtype):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, (700, 3, 139), dtype), normal(rng, (7, 3))
    compress = native(mj.nsa_compress, stride=3)
    for lens in ([6, INT32_MIN, 300, INT32_MAX, INT32_MAX], [0, 7, 6, 200, 1]):
        want, counts, _ = expected(x, weight, lens, 3)
        for out, actual in on_each_instruction_set(compress, x, weight, np.int32(lens)):
            assert actual.tolist() == counts
            half_step = float(jnp.finfo(dtype).eps) / 2
            np.testing.assert_allclose(np.asarray(out, np.float64), want, half_step, 1e-5)
