import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.ops.routing import choose_experts
from tests.native.harness import (
    WILD,
    assert_matches_reference,
    native,
    normal,
    on_each_instruction_set,
)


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


@pytest.mark.parametrize(
    ("experts", "top_k", "groups", "top_groups"), [(16, 8, 1, 1), (60, 20, 12, 9), (35, 35, 1, 1)]
)
def test_choice_orders_every_float_as_the_reference_does(experts, top_k, groups, top_groups):
    rng = np.random.default_rng(0)
    one, largest = np.float32(1), np.finfo(np.float32).max
    values = [0.0, one, np.nextafter(one, 2 * one), 2.0**-100, largest, np.inf, np.nan]
    scores = rng.choice(np.float32([*values, *np.negative(values)]), (2001, experts))
    scores[1000:] = normal(rng, (1001, experts))
    selection = {"top_k": top_k, "num_groups": groups, "top_groups": top_groups}
    assert_matches_reference(choose_experts, scores, tolerance=0, **selection)


@pytest.mark.parametrize("scoring", ["sigmoid", "softmax"])
def test_a_token_is_routed_alike_alone_and_in_a_batch(scoring):
    logits = normal(np.random.default_rng(0), (37, 40))
    logits[5], logits[18, 3] = np.nan, np.inf
    route = native(mj.route, top_k=6, scoring=scoring, num_groups=4, top_groups=2)

    def together_and_alone():
        batches = [route(logits)], [route(row[None]) for row in logits]
        return [np.vstack([np.hstack([r.experts, r.weights]) for r in rs]) for rs in batches]

    for together, alone in on_each_instruction_set(together_and_alone):
        np.testing.assert_array_equal(together, alone)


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
