import jax
import numpy as np
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

import moe_jax as mj
from tests.ops.harness import DATA, FLOATS, normal

V3 = {"num_groups": 8, "top_groups": 4, "scale": 1.5}


def logit(scores):
    scores = np.array([scores], np.float32)
    return np.log(scores / (1 - scores))


@pytest.mark.essential
def test_fastdeploy_vectors(every):
    data = np.load(DATA / "routing.npz")

    def route(logits, bias, implementation):
        return jax.jit(lambda x, b: mj.route(x, 8, bias=b, **V3, implementation=implementation))(
            logits, bias
        )

    routing = every(route, data["logits"], data["bias"])
    np.testing.assert_array_equal(routing.experts, data["experts"])
    np.testing.assert_allclose(routing.weights, data["weights"], rtol=0, atol=1e-6)


def test_noaux_tc_on_fastdeploy_vectors(every):
    data = np.load(DATA / "routing.npz")
    scores = 1 / (1 + np.exp(-data["logits"]))
    dense, weights, ids = every(mj.compat.noaux_tc, scores, scores + data["bias"], 8, 4, 8, 1.5)
    np.testing.assert_array_equal(ids, data["experts"])
    np.testing.assert_allclose(weights, data["weights"], rtol=0, atol=1e-6)
    expected = np.zeros_like(scores)
    np.put_along_axis(expected, data["experts"], data["weights"], axis=1)
    np.testing.assert_allclose(dense, expected, rtol=0, atol=1e-6)


def test_noaux_tc_ties_zeros_of_either_sign(every):
    biased = np.array([[-0.0, 0.0, -0.0, 0.0]], np.float32)
    assert every(mj.compat.noaux_tc, biased + 1, biased, 1, 1, 2, 1.0)[2].tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("logits", "bias", "experts"),
    [
        pytest.param([[0, 0, 0, 0]], [-0.6, -0.7, -0.9, -1], [0, 1], id="negative scores"),
        pytest.param(logit([0.9, 0.1, 0.6, 0.55]), [0] * 4, [2, 3], id="two best rank a group"),
        pytest.param([[0, 0, 0, 0]], [0] * 4, [0, 1], id="ties go to the lower index"),
        pytest.param([[np.nan, 0, -1, -2]], [0] * 4, [2, 3], id="NaN sinks its group"),
        pytest.param([[np.nan, 0, np.nan, 1]], [0] * 4, [1, 0], id="NaN beats excluded experts"),
        pytest.param([[np.nan] * 4], [0] * 4, [0, 1], id="all NaN"),
        pytest.param([[0, 0, 0, 0]], [np.inf, -np.inf, 0, 1], [3, 2], id="inf - inf"),
    ],
)
def test_choice_within_the_best_group(every, logits, bias, experts):
    logits, bias = np.array(logits, np.float32), np.array(bias, np.float32)
    routing = every(mj.route, logits, 2, bias=bias, num_groups=2, top_groups=1)
    assert routing.experts.tolist() == [experts]


def test_group_ranked_by_its_maximum(every):
    options = {"num_groups": 2, "top_groups": 1, "group_score": "max"}
    routing = every(mj.route, logit([0.9, 0.1, 0.6, 0.55]), 2, **options)
    assert routing.experts.tolist() == [[0, 1]]


@pytest.mark.parametrize(("normalize", "weights"), [(True, [0.25, 0.75]), (False, [0.2, 0.6])])
def test_weights_leave_out_the_bias_and_are_scaled_once(every, normalize, weights):
    scores, bias = [0.2, 0.6, 0.5, 0.1], np.array([1, 0, 0, 0], np.float32)
    routing = every(mj.route, logit(scores), 2, bias=bias, normalize=normalize, scale=2.5)
    assert routing.experts.tolist() == [[0, 1]]
    np.testing.assert_allclose(routing.weights, 2.5 * np.array([weights]), rtol=1e-6)
    np.testing.assert_allclose(routing.scores, [scores], rtol=1e-6)


def test_bias_stays_float32_with_bfloat16_logits(every):
    logits, bias = np.zeros((1, 2), jax.numpy.bfloat16), np.array([7.0, 7.01], np.float32)
    assert every(mj.route, logits, 1, bias=bias).experts.tolist() == [[1]]


@pytest.mark.parametrize(
    ("experts", "options"),
    [
        (256, V3),
        (160, {"num_groups": 8, "top_groups": 3, "group_score": "max", "scoring": "softmax"}),
    ],
    ids=["v3", "v2"],
)
def test_model_shapes(run, experts, options):
    run.check(mj.route, normal(0, 5, experts), 6, bias=normal(1, experts, scale=0.1), **options)


def test_wild_scores_give_distinct_ids(run):
    rng = np.random.default_rng(0)
    logits = rng.choice([np.nan, np.inf, -np.inf, 0, 1], (9, 64)).astype(np.float32)
    bias = rng.choice([np.nan, np.inf, -np.inf, 0, 0, 0, 1], 64).astype(np.float32)
    experts = np.asarray(run.check(mj.route, logits, 8, bias=bias, **V3).experts)
    assert all(len(set(row) & set(range(64))) == 8 for row in experts)


@seed(0)
@given(data=st.data())
def test_odd_shapes(quick, data):
    groups, members = data.draw(st.integers(1, 6)), data.draw(st.integers(2, 37))
    kept = data.draw(st.integers(1, groups))
    # Halves tie often, and are otherwise too far apart for rounding to reorder them.
    logits = np.round(2 * normal(0, data.draw(st.integers(1, 40)), groups * members)) / 2
    quick.check(
        mj.route,
        logits.astype(jax.numpy.dtype(data.draw(st.sampled_from(FLOATS)))),
        data.draw(st.integers(1, min(kept * members, 12))),
        bias=data.draw(st.sampled_from([None, normal(1, groups * members, scale=0.1)])),
        scoring=data.draw(st.sampled_from(["sigmoid", "softmax"])),
        num_groups=groups,
        top_groups=kept,
        group_score=data.draw(st.sampled_from(["top2", "max"])),
        normalize=data.draw(st.booleans()),
    )
