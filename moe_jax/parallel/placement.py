"""Which worker holds which expert."""

import dataclasses
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from moe_jax.ops import checks
from moe_jax.quant import QArray

W = TypeVar("W", bound=Array | QArray)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Placement:
    """The experts that each of W workers holds, S apiece. An expert may have several replicas.

    Make one with `even`, `balanced` or `from_table`. It is data, so a jitted function takes another
    placement of the same sizes without compiling again.

    Attributes:
        table: each worker's experts, by local id; -1 where it has room to spare.
        replica_counts: how many replicas each expert has.
    """

    table: Int[Array, "W S"]
    replica_counts: Int[Array, " E"]
    _first_replica: Int[Array, " E"]  # Indexes `_replicas`.
    _replicas: Int[Array, " W*S"]  # Places in the flattened table, sorted by expert.

    @classmethod
    def from_table(cls, table: ArrayLike, num_experts: int) -> "Placement":
        """Takes each worker's list of expert ids, padded with -1. Every expert must be in one."""
        num_experts, table = checks.positive("num_experts", num_experts), np.asarray(table)
        if table.ndim != 2 or table.dtype.kind not in "iu":
            raise ValueError(
                "table must be integers of shape [workers, experts on each], "
                f"got {table.dtype}{list(table.shape)}"
            )
        if len(unknown := table[(table < -1) | (table >= num_experts)]):
            raise ValueError(f"table has expert {unknown[0]}, but num_experts={num_experts}")
        table = table.astype(np.int32)
        spare, *counts = np.bincount(table.ravel() + 1, minlength=num_experts + 1)
        if 0 in counts:
            raise ValueError(f"table gives expert {np.argmin(counts)} to no worker")
        first = spare + np.cumsum(counts) - counts
        fields = (table, counts, first, np.argsort(table, axis=None, kind="stable"))
        with jax.ensure_compile_time_eval():
            return cls(*(jnp.asarray(np.asarray(field, np.int32)) for field in fields))

    @classmethod
    def even(cls, num_experts: int, num_workers: int) -> "Placement":
        """Consecutive experts on each worker, and no replicas."""
        num_experts = checks.positive("num_experts", num_experts)
        num_workers = checks.positive("num_workers", num_workers)
        table = np.pad(np.arange(num_experts), (0, -num_experts % num_workers), constant_values=-1)
        return cls.from_table(table.reshape(num_workers, -1), num_experts)

    @classmethod
    def balanced(cls, loads: ArrayLike, num_workers: int, *, num_redundant: int = 0) -> "Placement":
        """Replicates the busiest experts, and spreads all so that the workers' loads are close.

        >>> Placement.balanced([90, 10, 10, 10], 2, num_redundant=2).replica_counts.tolist()
        [2, 2, 1, 1]

        Args:
            loads: how many tokens each expert got, on traffic like the traffic to come.
            num_workers: W.
            num_redundant: extra replicas in all, rounded up so that workers hold equally many.
                No worker gets an expert twice, which limits them to E * (W - 1).
        """
        num_workers, loads = checks.positive("num_workers", num_workers), np.asarray(loads, float)
        if loads.ndim != 1 or not loads.size or not np.all(np.isfinite(loads) & (loads >= 0)):
            raise ValueError(f"loads must be one finite count of at least 0 per expert: {loads}")
        limit = len(loads) * (num_workers - 1)
        if not isinstance(num_redundant, int | np.integer) or not 0 <= num_redundant <= limit:
            raise ValueError(
                f"num_redundant must be an integer from 0 to {limit} for {len(loads)} experts on "
                f"{num_workers} workers, got {num_redundant!r}"
            )
        per_worker = -(-(len(loads) + num_redundant) // num_workers)
        counts = _replica_counts(loads, per_worker * num_workers, num_workers)
        return cls.from_table(_spread(loads / counts, counts, num_workers), len(loads))

    @property
    def num_experts(self) -> int:
        return self.replica_counts.shape[0]

    @property
    def num_workers(self) -> int:
        return self.table.shape[0]

    def arrange(self, weights: W) -> W:
        """Copies weights `[E, ...]` into the order `[W*S, ...]` in which the workers hold them.

        They may be quantized and packed. The gradients of an expert's replicas add up. Sharded
        weights move between devices, so arrange them once unless they are being trained.
        """
        if (shape := np.shape(cast(Any, weights)))[:1] != (self.num_experts,):
            raise ValueError(f"weights must have shape [{self.num_experts}, ...], got {shape}")
        held = jnp.maximum(self.table.ravel(), 0)  # Nothing is routed to a spare place.
        return jax.tree.map(lambda leaf: _take(jnp.asarray(leaf), held), weights)

    def locate(
        self, experts: Int[Array, "..."], sender: ArrayLike
    ) -> tuple[Int[Array, "..."], Int[Array, "..."]]:
        """Each expert's worker and local id; both -1 for an id outside [0, E).

        Of an expert's c replicas, it takes number `sender` mod c. `sender` is broadcast.
        """
        experts = checks.integers("experts", experts)
        is_expert = (experts >= 0) & (experts < self.num_experts)
        experts = jnp.where(is_expert, experts, 0)
        replica = self._first_replica[experts] + sender % self.replica_counts[experts]
        worker, local = jnp.divmod(self._replicas[replica], self.table.shape[1])
        return jnp.where(is_expert, worker, -1), jnp.where(is_expert, local, -1)


def _take(weights: Array, experts: Int[Array, " n"]) -> Array:
    """`weights[experts]`, sharded like `weights`, which explicit axes must be told."""
    sharding = jax.typeof(weights).sharding
    if not any(sharding.spec):
        return weights[experts]
    if not isinstance(weights, jax.core.Tracer):
        sharding = weights.sharding
    return weights.at[experts].get(out_sharding=sharding)


def _replica_counts(loads: np.ndarray, total: int, most: int) -> np.ndarray:
    """Gives each spare place to the expert whose replicas are busiest."""
    counts = np.ones(len(loads), int)
    for _ in range(total - len(loads)):
        counts[np.argmax(np.where(counts < most, loads / counts, -1))] += 1
    return counts


def _spread(replica_loads: np.ndarray, counts: np.ndarray, num_workers: int) -> np.ndarray:
    """Deals the replicas in rounds of one for each worker, the busiest to the idlest worker."""
    by_load = np.argsort(-replica_loads, kind="stable")
    rounds = np.repeat(by_load, counts[by_load]).reshape(-1, num_workers)
    table = np.full((num_workers, len(rounds)), -1)
    totals = np.zeros(num_workers)
    for column, experts in enumerate(rounds):
        for expert in experts:
            # An expert that spans two rounds leads the second, so a worker without it is free.
            is_free = (table[:, column] < 0) & (table != expert).all(axis=1)
            worker = np.argmin(np.where(is_free, totals, np.inf))
            table[worker, column] = expert
            totals[worker] += replica_loads[expert]
    return np.sort(table, axis=1)
