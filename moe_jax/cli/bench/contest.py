"""Checks the contenders on one workload, then times them in turn with the machine's limits."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

import moe_jax as mj
from moe_jax.cli.bench import limits, plain, report
from moe_jax.cli.bench.report import OURS, PLAIN, Row, Spread
from moe_jax.cli.bench.workloads import operations_by_limit
from moe_jax.measure.cases import Case, Operands
from moe_jax.measure.timing import Timer
from moe_jax.measure.trial import row_errors
from moe_jax.measure.values import RepeatedValues
from moe_jax.quant import QArray

Run = Callable[[], Any]


class Contest:
    """One workload's operands, and moe-jax's jitted call on them."""

    def __init__(self, case: Case) -> None:
        self.case = case
        packed = self._operands(packed=True)
        is_quantized = any(isinstance(operand, QArray) for operand in packed)
        self.unpacked = self._operands(packed=False) if is_quantized else packed
        call = functools.partial(case.call, implementation=None)
        self.run = functools.partial(jax.jit(call), *packed)
        self.implementation = mj.explain(call, *packed)[0].implementation
        self.out = self.run()
        self.bytes = case.least_bytes(packed, self.out)

    def error(self) -> float:
        """Against the reference; on the first and the last row, if the case can sample them."""
        rows = jnp.array(sorted({0, len(jax.tree.leaves(self.out)[0]) - 1}))

        def compare(out: Any, *operands: Any) -> Any:
            if sample := self.case.sample(rows, *operands):
                operands, out = sample, jax.tree.map(lambda leaf: leaf[rows], out)
            return row_errors(out, self.case.call(*operands, implementation="reference"))

        with jax.default_matmul_precision("highest"):
            return self.case.worst_error(jax.jit(compare)(self.out, *self.unpacked))

    def difference(self, out: Any) -> float:
        """Between another contender's result and moe-jax's, on every row."""
        return self.case.worst_error(jax.jit(row_errors)(out, self.out))

    def _operands(self, *, packed: bool) -> Operands:
        case = dataclasses.replace(self.case, values=RepeatedValues(packed))
        return case.operands(jax.random.key(0), None)


class Bench:
    def __init__(self) -> None:
        self.machine = report.describe_machine()
        self._timer = Timer()
        self._probes = limits.make_probes(self._timer)

    def measure(self, name: str, case: Case, rounds: int) -> Row:
        contest = Contest(case)
        rivals = {PLAIN: plain.contender(case, contest.unpacked)}
        errors = {OURS: contest.error(), PLAIN: contest.difference(rivals[PLAIN]())}
        row = Row(name, contest.implementation, contest.bytes, case.operations())
        row = row.checked(errors, case.tolerance())
        return row if row.failure else self._timed(row, case, {OURS: contest.run, **rivals}, rounds)

    def _timed(self, row: Row, case: Case, contenders: Mapping[str, Run], rounds: int) -> Row:
        work = {"read": row.bytes, **operations_by_limit(case)}
        probes = {limit: self._probes[limit].run for limit in work}
        seconds = self._timer.in_turns({**probes, **contenders}, rounds)
        rates = {
            limit: Spread.of([self._probes[limit].work / s for s in seconds[limit]])
            for limit in work
        }
        limit, least_seconds = binding_limit(work, {k: rate.median for k, rate in rates.items()})
        ours = statistics.median(seconds[OURS])
        return dataclasses.replace(
            row,
            seconds={name: Spread.of(seconds[name]) for name in contenders},
            limits=rates,
            limit=limit,
            share=least_seconds / ours,
            speedup=statistics.median(seconds[PLAIN]) / ours,
        )


def binding_limit(work: Mapping[str, int], rates: Mapping[str, float]) -> tuple[str, float]:
    """The limit that costs the most, and the least time: reading can overlap the arithmetic."""
    seconds = {limit: work[limit] / rates[limit] for limit in work}
    reading = seconds.pop("read")
    if reading >= (arithmetic := sum(seconds.values())):
        return "read", reading
    return max(seconds, key=seconds.__getitem__), arithmetic
