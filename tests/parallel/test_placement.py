import numpy as np
import pytest

from moe_jax.parallel import Placement


def busiest_over_mean(placement, loads):
    per_replica = loads / np.asarray(placement.replica_counts)
    per_worker = per_replica[np.asarray(placement.table)].sum(axis=1)
    return per_worker.max() / per_worker.mean()


def test_every_balanced_placement_is_valid():
    rng = np.random.default_rng(0)
    for _ in range(200):
        experts, workers = rng.integers(1, 12, 2)
        redundant = rng.integers(0, experts * (workers - 1) + 1)
        loads = rng.pareto(1, experts) * rng.integers(0, 2, experts)
        table = np.asarray(Placement.balanced(loads, workers, num_redundant=redundant).table)
        assert table.shape == (workers, -(-(experts + redundant) // workers))
        assert set(table.ravel()) == set(range(experts))
        assert all(len(set(row)) == len(row) for row in table)


def test_replicas_level_skewed_loads():
    loads = np.random.default_rng(0).permutation(1 / np.arange(1, 257))  # Zipf's law.
    assert busiest_over_mean(Placement.even(256, 16), loads) > 3
    assert busiest_over_mean(Placement.balanced(loads, 16, num_redundant=32), loads) < 1.02


def test_senders_take_replicas_in_turn():
    placement = Placement.from_table([[2, 0], [-1, 2], [2, 1]], 3)
    worker, local = placement.locate(np.tile([2, 1, -1, 3], (4, 1)), np.arange(4)[:, None])
    assert worker.T.tolist() == [[0, 1, 2, 0], [2] * 4, [-1] * 4, [-1] * 4]
    assert local.T.tolist() == [[0, 1, 0, 0], [1] * 4, [-1] * 4, [-1] * 4]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Placement.from_table([[0], [2]], 3), "expert 1 to no worker"),
        (lambda: Placement.from_table([[0], [5]], 2), "has expert 5"),
        (lambda: Placement.from_table([0, 1], 2), "table must be"),
        (lambda: Placement.balanced([1, np.nan], 2), "loads must be"),
        (lambda: Placement.balanced([1, -1], 2), "loads must be"),
        (lambda: Placement.balanced([1, 1], 2, num_redundant=3), "from 0 to 2"),
        (lambda: Placement.even(4, 2).arrange(np.ones((3, 2, 2))), r"shape \[4, ...\]"),
    ],
)
def test_bad_input_is_named(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
