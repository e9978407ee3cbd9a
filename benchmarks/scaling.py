"""Does time grow any faster than the work, at ten times the tokens, experts or context?

Prints JSON, and a table on standard error. Both sizes of a pair are checked against the reference,
and then take turns with the caches flushed. The exit status is 1 if a result is wrong.
"""

import argparse
import dataclasses
import sys
from typing import Any

from moe_jax.cli.bench import report
from moe_jax.cli.bench.contest import Contest
from moe_jax.cli.bench.report import Spread
from moe_jax.cli.bench.workloads import INT8, V3_ROUTER, EvenMoeFfn
from moe_jax.cli.survey.command import positive
from moe_jax.measure.attention_cases import MlaAttention, PagedAttention
from moe_jax.measure.cases import Case, Combine, Dispatch, Route
from moe_jax.measure.timing import Timer
from moe_jax.measure.workloads import matching


def tenfold(case: Case, field: str) -> tuple[Case, Case]:
    """The case, and the same with ten times the number, or the sequences, in `field`."""
    return case, dataclasses.replace(case, **{field: 10 * getattr(case, field)})


def longer(case: MlaAttention | PagedAttention) -> tuple[Case, Case]:
    return case, dataclasses.replace(case, lengths=tuple(10 * n for n in case.lengths))


_SLOTS: dict[str, Any] = {"tokens": 256, "hidden": 2048, "experts": 64, "top_k": 6}
_EXPERTS: dict[str, Any] = {"hidden": 2048, "width": 1408, "experts": 8, "recipe": INT8}
ROUTE = Route(tokens=4096, **V3_ROUTER)
DISPATCH, COMBINE = Dispatch(recipe=INT8, **_SLOTS), Combine(**_SLOTS)
PREFILL = EvenMoeFfn(tokens=160, top_k=2, **_EXPERTS)
DECODE = EvenMoeFfn(tokens=1, top_k=8, **_EXPERTS)
MLA = MlaAttention(heads=16, lengths=(4096,) * 4)
PAGED = PagedAttention(heads=16, kv_heads=8, head_size=64, lengths=(4096,) * 4)

PAIRS = {
    "route/tokens": tenfold(ROUTE, "tokens"),
    "route/experts": tenfold(ROUTE, "experts"),
    "dispatch/tokens": tenfold(DISPATCH, "tokens"),
    "dispatch/experts": tenfold(DISPATCH, "experts"),
    "combine/tokens": tenfold(COMBINE, "tokens"),
    "combine/experts": tenfold(COMBINE, "experts"),
    "moe_ffn/tokens": tenfold(PREFILL, "tokens"),
    "moe_ffn/experts-all-used": tenfold(PREFILL, "experts"),
    "moe_ffn/experts-held-not-used": tenfold(DECODE, "experts"),
    "mla_attention/tokens": tenfold(MLA, "lengths"),
    "mla_attention/context": longer(MLA),
    "paged_attention/tokens": tenfold(PAGED, "lengths"),
    "paged_attention/context": longer(PAGED),
}


def measure(name: str, timer: Timer, rounds: int) -> dict[str, Any]:
    small, large = map(Contest, PAIRS[name])
    error = max(small.error(), large.error())
    if error > small.case.tolerance():
        return {"workload": name, "failure": f"{error:.1e} from the reference"}
    taken = timer.in_turns({"small": small.run, "large": large.run}, rounds)
    seconds = {size: Spread.of(times) for size, times in taken.items()}
    operations = {"small": small.case.operations(), "large": large.case.operations()}
    return {
        "workload": name,
        "failure": None,
        "seconds": seconds,
        "bytes": {"small": small.bytes, "large": large.bytes},
        "operations": operations,
        "time_ratio": seconds["large"].median / seconds["small"].median,
        # Whichever grows more: the least traffic, or the products' arithmetic.
        "work_ratio": max(
            large.bytes / small.bytes, operations["large"] / max(operations["small"], 1)
        ),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help=", ".join(PAIRS))
    parser.add_argument("--rounds", type=positive, default=9)
    args = parser.parse_args()
    try:
        names = matching(PAIRS, args.patterns)
    except ValueError as error:
        parser.error(str(error))
    timer, rows = Timer(), []
    for name in names:
        rows.append(row := measure(name, timer, args.rounds))
        outcome = row["failure"] or "work x{work_ratio:<5.1f} time x{time_ratio:.1f}".format(**row)
        print(f"{name:<32}{outcome}", file=sys.stderr, flush=True)
    print(report.as_json(report.describe_machine(), rows))
    return int(any(row["failure"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
