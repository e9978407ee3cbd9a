"""FFN worker batching on torch_npu's full-size case, taking turns with copies of the same bytes."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import moe_jax as mj
from moe_jax.parallel import Batch, Inbox, batch_polled

SESSIONS, BATCH_SIZE, SLOTS, HIDDEN = 4, 54, 9, 7168
ROWS = SESSIONS * BATCH_SIZE * SLOTS
WARM_UP = 3
GOAL = 1.5  # The most that batching may take, in copies.

Timer = Callable[[], float]


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def batching(num_micro_batches: int, num_experts: int) -> Timer:
    """Times a worker's step, which donates its inbox and its previous batch."""
    rng = np.random.default_rng(0)
    slots = (SESSIONS, num_micro_batches, BATCH_SIZE, SLOTS)
    codes = rng.integers(-128, 128, (*slots, HIDDEN), np.int8)
    scales = rng.random((*slots, 1), np.float32)
    ids = rng.integers(0, num_experts, slots, np.int32)
    tokens = mj.QArray.from_codes(jnp.array(codes), jnp.array(scales), "int8", axis=-1)

    def arrive(tokens: Any) -> Inbox:
        ready, layers = jnp.ones(slots[:2], bool), jnp.zeros(slots[:2], jnp.int32)
        return jax.block_until_ready(Inbox(tokens, ready, layers, jnp.array(ids), jnp.int32(0)))

    step = jax.jit(
        lambda inbox, _: batch_polled(inbox, num_experts), donate_argnums=(0, 1), keep_unused=True
    )
    shapes, _ = jax.eval_shape(step, arrive(tokens), None)
    batch: Batch = jax.tree.map(jnp.zeros_like, shapes)

    def timer() -> float:
        nonlocal batch, tokens
        inbox = arrive(tokens)
        start = time.perf_counter()
        batch, inbox = jax.block_until_ready(step(inbox, batch))
        elapsed = time.perf_counter() - start
        tokens = inbox.tokens
        return elapsed

    timer()
    order = np.argsort(ids[:, 0].ravel(), kind="stable")
    for actual, arrived in ((batch.y, codes), (batch.rows.scales, scales)):
        np.testing.assert_array_equal(np.array(actual), arrived[:, 0].reshape(ROWS, -1)[order])
    return timer


def copies() -> dict[str, Timer]:
    """Copies of the codes and scales, into memory that is already mapped."""
    source = np.random.default_rng(1).integers(-128, 128, (ROWS, HIDDEN + 4), np.int8)
    target = source.copy()
    on_device, device_target = jnp.array(source), jnp.array(source)
    copy = jax.jit(lambda x, _: jnp.copy(x), donate_argnums=1, keep_unused=True)

    def xla_copy() -> jax.Array:
        nonlocal device_target
        device_target = copy(on_device, device_target)
        return device_target

    timers = {"copy by XLA": lambda: seconds(xla_copy)}
    if jax.default_backend() == "cpu":
        timers["copy by NumPy"] = lambda: seconds(lambda: np.copyto(target, source))
    return timers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--micro-batches", type=int, default=1)
    parser.add_argument("--experts", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=201)
    arguments = parser.parse_args()

    timers = {"batch_polled": batching(arguments.micro_batches, arguments.experts), **copies()}
    times: dict[str, list[float]] = {name: [] for name in timers}
    rng = np.random.default_rng(2)
    for _ in range(WARM_UP + arguments.rounds):
        for name in rng.permutation(list(timers)):  # So that none always inherits the same cache.
            times[name].append(timers[name]())
    medians = [statistics.median(column[WARM_UP:]) for column in times.values()]
    size = ROWS * (HIDDEN + 4)
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {size / 1e6:.1f} MB")
    for name, median in zip(timers, medians, strict=True):
        print(f"{name:14} {median * 1e3:6.2f} ms {size / median / 1e9:6.1f} GB/s")
    ratio = medians[0] / min(medians[1:])
    print(f"batching takes {ratio:.2f} times the fastest copy; the goal is at most {GOAL}")
    sys.exit(ratio > GOAL)


if __name__ == "__main__":
    main()
