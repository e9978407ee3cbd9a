"""Turns results into entries of the tuning table."""

import collections
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from moe_jax.measure.results import WHOLE, Result, are_final
from moe_jax.ops.core.tuning import Entry
from moe_jax.ops.packing import has_kernel


class _Winner(NamedTuple):
    score: float  # the sum of the logarithms of its times
    entry: Entry


def winners(
    results: Iterable[Result], device_kind: str, in_force: Iterable[Entry] = ()
) -> list[Entry]:
    """For each op, regime and form that was timed, the variant with the lowest geometric mean time.

    A kernel must have passed on every workload of that form, and on the regime's edge workloads.
    One kernel is enough to have a type of weights packed, which slows XLA's calls on them. So the
    kernels for a type are taken only if, all told, that beats XLA on plain weights.

    Args:
        in_force: the device's present entries, which may have weights packed in any case.
    """
    results = list(results)
    # Such a workload has no regime or form, so it may have been one of any of the op's.
    lost = {r.op for r in results if r.implementation == WHOLE}
    results = [result for result in results if result.regime is not None]
    edges = _grouped((r for r in results if r.edge), lambda r: r.workload)
    contests = [
        rivals
        for rivals in _grouped(
            (r for r in results if not r.edge), lambda r: (r.op, r.regime, r.form)
        )
        if are_final(rivals)
    ]

    def best(rivals: Sequence[Result], entrants: Iterable[Result]) -> _Winner:
        allowed = (
            r
            for r in entrants
            if r.implementation == "xla"
            or (r.op not in lost and all(_clears(r, edge) for edge in edges))
        )
        return _fastest(rivals, allowed, device_kind)

    packed = [best(rivals, (r for r in rivals if not r.unpacked)) for rivals in contests]
    plain = [best(rivals, _xla_on_plain_weights(rivals)) for rivals in contests]
    replaced = {winner.entry.key for winner in packed}
    staying = [entry for entry in in_force if entry.key not in replaced]

    def stays_plain(weight_type: str | None) -> bool:
        if weight_type is None or has_kernel(weight_type, staying):
            return False
        own = [i for i, rivals in enumerate(contests) if rivals[0].weight_type == weight_type]
        return sum(plain[i].score for i in own) < sum(packed[i].score for i in own)

    return [
        (plain if stays_plain(rivals[0].weight_type) else packed)[i].entry
        for i, rivals in enumerate(contests)
    ]


def _clears(kernel: Result, edge: Sequence[Result]) -> bool:
    """Tilings depend on sizes. One that the edge workload lacks answers for all that it has."""
    tried = [r for r in edge if (r.op, r.regime) == (kernel.op, kernel.regime)]
    tried = [r for r in tried if r.implementation == kernel.implementation]
    return all(r.status == "ok" for r in [r for r in tried if r.tiles == kernel.tiles] or tried)


def _fastest(rivals: Sequence[Result], entrants: Iterable[Result], device_kind: str) -> _Winner:
    """XLA if nothing passed, so that an older entry for a kernel that now fails is replaced."""
    op, regime, form = rivals[0].op, str(rivals[0].regime), rivals[0].form
    workloads = {result.workload for result in rivals}
    finishers = [_Winner(math.inf, Entry(device_kind, op, regime, "xla", form=form))]
    for runs in _grouped(entrants, lambda r: (r.implementation, *sorted(r.tiles.items()))):
        times = [r.seconds for r in runs if r.status == "ok" and r.seconds]
        if len(times) == len(workloads):
            entry = Entry(device_kind, op, regime, runs[0].implementation, runs[0].tiles, form)
            finishers.append(_Winner(sum(map(math.log, times)), entry))
    return min(finishers, key=lambda winner: winner.score)


def _xla_on_plain_weights(rivals: Sequence[Result]) -> list[Result]:
    """Where packing changes nothing, a workload has no unpacked variant."""
    repacked = {r.workload for r in rivals if r.unpacked}
    return [
        r for r in rivals if r.implementation == "xla" and r.unpacked == (r.workload in repacked)
    ]


def _grouped(results: Iterable[Result], key: Callable[[Result], Hashable]) -> list[list[Result]]:
    groups = collections.defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return list(groups.values())
