"""Decoding over an int8 latent cache against a bfloat16 one: time and error. Prints Markdown."""

import argparse
import dataclasses
import functools

import jax
import jax.numpy as jnp

import moe_jax as mj
from moe_jax.cli.arguments import add_rounds
from moe_jax.measure.timing import Timer
from moe_jax.measure.workloads import MLA_DECODE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_rounds(parser, 40)
    rounds = parser.parse_args().rounds
    print("| heads | cache | median ms | error |\n|---|---|---|---|")
    for heads in (16, 128):
        case = dataclasses.replace(MLA_DECODE, heads=heads, dtype="float32")
        attend = jax.jit(functools.partial(case.call, implementation=None))
        q, q_rope, latent, rope, *paging = case.operands(jax.random.key(0), None)
        q, q_rope, short_latent, short_rope = map(jnp.bfloat16, (q, q_rope, latent, rope))
        exact = attend(jnp.float32(q), jnp.float32(q_rope), latent, rope, *paging)
        caches = {"bfloat16": short_latent, "int8": mj.quantize(latent, "int8", axis=-1)}
        runs = {
            name: functools.partial(attend, q, q_rope, cache, short_rope, *paging)
            for name, cache in caches.items()
        }
        errors = {name: jnp.linalg.norm(run() - exact) for name, run in runs.items()}
        for name, seconds in Timer().in_turns(runs, rounds).items():
            error = errors[name] / jnp.linalg.norm(exact)
            print(f"| {heads} | {name} | {1e3 * seconds.median:.1f} | {error:.2%} |")


if __name__ == "__main__":
    main()
