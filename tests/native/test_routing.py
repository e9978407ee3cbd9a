import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from tests.native.harness import WILD, assert_matches_reference, normal


@pytest.mark.parametrize(
    ("experts", "top_k", "options"),
    [
        (256, 8, {"num_groups": 8, "top_groups": 4, "scale": 2.5}),
        (57, 6, {"num_groups": 19, "top_groups": 2, "group_score": "max", "scoring": "softmax"}),
        (22, 11, {"num_groups": 2, "top_groups": 1, "normalize": False}),
        (1, 1, {}),
    ],
)
def test_route_with_ties_and_non_finite_logits(experts, top_k, options):
    rng = np.random.default_rng(0)
    logits = normal(rng, (300, experts), jnp.bfloat16)
    logits[:50] = rng.choice([0.0, 1.0], (50, experts))
    logits[50:100] = rng.choice([np.nan, np.inf, -np.inf, -200, 200], (50, experts))
    logits[100] = np.nan
    bias = rng.choice([-1.0, 0.0, 0.25], experts).astype(np.float32)

    def route(logits, bias, **options):
        routing = mj.route(logits, top_k, bias=bias, **options)
        return routing.experts, routing.weights

    assert_matches_reference(route, logits, bias, tolerance=1e-6, **options)


@pytest.mark.parametrize("options", [{}, {"quantize": "int8", "group_size": 20}])
def test_dispatch_is_bit_exact_and_skips_wild_ids(options):
    rng = np.random.default_rng(0)
    x = normal(rng, (500, 75), jnp.bfloat16)
    x[0], x[1, 3], x[2, 74], x[3] = 0, np.nan, np.inf, 1e-35
    ids = rng.choice([*WILD, 0, 1, 2, 3, 4, 5], (500, 3)).astype(np.int32)
    ids[:4, 0] = 0
    assert_matches_reference(mj.dispatch, x, ids, num_experts=5, tolerance=0, **options)


def test_combine_skips_wild_positions():
    rng = np.random.default_rng(0)
    y, weights = normal(rng, (900, 75)), normal(rng, (300, 3))
    positions = rng.choice([*WILD, 0, 1, 450, 899, 900], (300, 3)).astype(np.int32)
    dispatch = mj.Dispatch(rows=y, group_sizes=np.int32([900]), positions=positions)
    assert_matches_reference(mj.combine, y, dispatch, weights, tolerance=1e-6)
