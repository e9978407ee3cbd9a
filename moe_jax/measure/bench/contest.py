"""Checks the contenders on one workload, then times them in turn with the machine's limits."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax

import moe_jax as mj
from moe_jax.measure.bench import limits, plain
from moe_jax.measure.bench.results import OURS, PLAIN, Row
from moe_jax.measure.cases import Case, Operands
from moe_jax.measure.timing import Run, Timer
from moe_jax.measure.trial import row_errors, sampled_errors, spaced_rows
from moe_jax.measure.values import RepeatedValues
from moe_jax.ops.core.call import Implementation
from moe_jax.quant import QArray


class Contest:
    """One workload's operands, and moe-jax's jitted call on them."""

    def __init__(self, case: Case, implementation: Implementation = None) -> None:
        self.case = case
        packed = self._operands(packed=True)
        is_quantized = any(isinstance(operand, QArray) for operand in packed)
        self.unpacked = self._operands(packed=False) if is_quantized else packed
        call = functools.partial(case.call, implementation=implementation)
        self.run = functools.partial(jax.jit(call), *packed)
        self.implementation = mj.explain(call, *packed)[0].implementation
        self.out = self.run()
        self.bytes = case.least_bytes(packed, self.out)

    def error(self) -> float:
        """Against the reference; on the first and the last row, if the case can sample them."""
        rows = spaced_rows(self.out, 2)
        expected = jax.jit(functools.partial(self.case.expected, rows))(*self.unpacked)
        return self.case.worst_error(jax.jit(sampled_errors)(self.out, expected, rows))

    def difference(self, out: Any) -> float:
        """Between another contender's result and moe-jax's, on every row."""
        return self.case.worst_error(jax.jit(row_errors)(out, self.out))

    def _operands(self, *, packed: bool) -> Operands:
        case = dataclasses.replace(self.case, values=RepeatedValues(packed))
        return case.operands(jax.random.key(0), None)


class Bench:
    def __init__(self) -> None:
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
        floats = case.float_operations()
        work = {"read": row.bytes, "float": floats, "int8": row.operations - floats}
        work = {limit: count for limit, count in work.items() if count}
        probes = {limit: self._probes[limit].run for limit in work}
        seconds = self._timer.in_turns({**probes, **contenders}, rounds)
        rates = {limit: self._probes[limit].rate(seconds.pop(limit)) for limit in work}
        limit, least_seconds = binding_limit(work, {k: rate.median for k, rate in rates.items()})
        share, speedup = (s / seconds[OURS].median for s in (least_seconds, seconds[PLAIN].median))
        return dataclasses.replace(
            row, seconds=seconds, limits=rates, limit=limit, share=share, speedup=speedup
        )


def binding_limit(work: Mapping[str, int], rates: Mapping[str, float]) -> tuple[str, float]:
    """The limit that costs the most, and the least time: reading can overlap the arithmetic."""
    seconds = {limit: work[limit] / rates[limit] for limit in work}
    reading = seconds.pop("read")
    if reading >= (arithmetic := sum(seconds.values())):
        return "read", reading
    return max(seconds, key=seconds.__getitem__), arithmetic
