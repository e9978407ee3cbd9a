"""FFN worker batching on torch_npu's full-size case, taking turns with copies of the same bytes."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import moe_jax as mj
from moe_jax.cli.arguments import add_rounds, positive
from moe_jax.measure.timing import Run, Timer
from moe_jax.parallel import Inbox, batch_polled

SESSIONS, BATCH_SIZE, SLOTS, HIDDEN = 4, 54, 9, 7168
ROWS = SESSIONS * BATCH_SIZE * SLOTS


def in_place(function: Callable[[Any], Any], operand: Any) -> Run:
    """Each call writes over the result of the last, so into memory that is already mapped."""
    step = jax.jit(lambda x, _: function(x), donate_argnums=1, keep_unused=True)
    held = [jax.tree.map(jnp.zeros_like, jax.eval_shape(function, operand))]

    def run() -> Any:
        held.append(step(operand, held.pop()))
        return held[0]

    return run


def batching(num_micro_batches: int, num_experts: int) -> Run:
    rng = np.random.default_rng(0)
    slots = (SESSIONS, num_micro_batches, BATCH_SIZE, SLOTS)
    codes = rng.integers(-128, 128, (*slots, HIDDEN), np.int8)
    scales = rng.random((*slots, 1), np.float32)
    ids = rng.integers(0, num_experts, slots, np.int32)
    tokens = mj.QArray.from_codes(jnp.array(codes), jnp.array(scales), "int8", axis=-1)
    ready, layers = jnp.ones(slots[:2], bool), jnp.zeros(slots[:2], jnp.int32)
    inbox = Inbox(tokens, ready, layers, jnp.array(ids), jnp.int32(0))
    run = in_place(lambda inbox: batch_polled(inbox, num_experts)[0], inbox)
    batch = run()
    order = np.argsort(ids[:, 0].ravel(), kind="stable")
    for actual, arrived in ((batch.y, codes), (batch.rows.scales, scales)):
        np.testing.assert_array_equal(np.array(actual), arrived[:, 0].reshape(ROWS, -1)[order])
    return run


def copies() -> dict[str, Run]:
    """Of as many bytes as the codes and scales have."""
    source = np.random.default_rng(1).integers(-128, 128, (ROWS, HIDDEN + 4), np.int8)
    runs = {"copy by XLA": in_place(jnp.copy, jnp.array(source))}
    if jax.default_backend() == "cpu":
        runs["copy by NumPy"] = functools.partial(np.copyto, source.copy(), source)
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--micro-batches", type=positive, default=1)
    parser.add_argument("--experts", type=positive, default=2)
    add_rounds(parser, 201)
    args = parser.parse_args()

    runs = {"batch_polled": batching(args.micro_batches, args.experts), **copies()}
    jax.block_until_ready([run() for run in runs.values()])
    medians = [seconds.median for seconds in Timer().in_turns(runs, args.rounds).values()]
    size = ROWS * (HIDDEN + 4)
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {size / 1e6:.1f} MB")
    for name, median in zip(runs, medians, strict=True):
        print(f"{name:14} {median * 1e3:6.2f} ms {size / median / 1e9:6.1f} GB/s")
    ratio = medians[0] / min(medians[1:])
    print(f"batching takes {ratio:.2f} times the fastest copy")


if __name__ == "__main__":
    main()
