"""Decoding over an int8 latent cache against a bfloat16 one: time and error. Prints Markdown."""

import functools
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

import moe_jax as mj

LATENT, ROPE, PAGE, SEQUENCES, LENGTH = 512, 64, 64, 4, 4096
ROTATIONS = 8  # Calls take turns on this many sets of pages, so that none finds its own cached.
ROUNDS = 40

attend = jax.jit(functools.partial(mj.mla_attention, scale=(LATENT + ROPE) ** -0.5))


def relative_error(actual, exact):
    actual, exact = np.asarray(actual, np.float32), np.asarray(exact, np.float32)
    return np.linalg.norm(actual - exact) / np.linalg.norm(exact)


def main():
    rng = np.random.default_rng(0)

    def normal(*shape):
        return jnp.asarray(rng.standard_normal(shape, np.float32))

    pages = ROTATIONS * SEQUENCES * LENGTH // PAGE
    exact, rope = normal(pages, PAGE, LATENT), normal(pages, PAGE, ROPE)
    caches = {"bfloat16": exact.astype(jnp.bfloat16), "int8": mj.quantize(exact, "int8", axis=-1)}
    short_rope = rope.astype(jnp.bfloat16)
    tables = list(jnp.asarray(rng.permutation(pages).reshape(ROTATIONS, SEQUENCES, -1)))
    lengths = jnp.full(SEQUENCES, LENGTH)

    print("| heads | cache | median ms | error |\n|---|---|---|---|")
    for heads in (16, 128):
        queries = [normal(SEQUENCES, heads, n).astype(jnp.bfloat16) for n in (LATENT, ROPE)]
        seconds = {name: [] for name in caches}
        for turn in range(ROUNDS):
            for name, latent in caches.items():
                start = time.perf_counter()
                out = attend(*queries, latent, short_rope, tables[turn % ROTATIONS], lengths)
                out.block_until_ready()
                seconds[name].append(time.perf_counter() - start)
        wide = [q.astype(jnp.float32) for q in queries]
        expected = attend(*wide, exact, rope, tables[0], lengths)
        for name, latent in caches.items():
            error = relative_error(
                attend(*queries, latent, short_rope, tables[0], lengths), expected
            )
            median = 1e3 * statistics.median(seconds[name])
            print(f"| {heads} | {name} | {median:.1f} | {error:.2%} |")


if __name__ == "__main__":
    main()
