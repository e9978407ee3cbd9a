"""Does time grow any faster than the work, at ten times the tokens, experts or context?

Prints JSON, and a table on standard error. Both sizes of a pair are checked against the reference,
and then take turns with the caches flushed. The exit status is 1 if a result is wrong.
"""

import sys
from typing import Any

from moe_jax.cli.bench import run_script
from moe_jax.measure.bench.contest import Contest
from moe_jax.measure.cases import Case
from moe_jax.measure.timing import Timer
from moe_jax.measure.workloads import SCALING


def measure(pair: tuple[Case, Case], timer: Timer, rounds: int) -> dict[str, Any]:
    small, large = map(Contest, pair)
    error = max(small.error(), large.error())
    if error > small.case.tolerance():
        return {"failure": f"{error:.1e} from the reference"}
    seconds = timer.in_turns({"small": small.run, "large": large.run}, rounds)
    operations = {"small": small.case.operations(), "large": large.case.operations()}
    return {
        "seconds": seconds,
        "bytes": {"small": small.bytes, "large": large.bytes},
        "operations": operations,
        "time_ratio": seconds["large"].median / seconds["small"].median,
        # Whichever grows more: the least traffic, or the products' arithmetic.
        "work_ratio": max(
            large.bytes / small.bytes, operations["large"] / max(operations["small"], 1)
        ),
    }


if __name__ == "__main__":
    outcome = "work x{work_ratio:<5.1f} time x{time_ratio:.1f}"
    sys.exit(run_script(__doc__, SCALING, measure, outcome, rounds=9))
