"""Native Sparse Attention's compression, with every window written out."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int


def nsa_compress(
    x: Float[Array, "T G D"],
    weight: Float[Array, "block G"],
    seq_lens: Int[Array, " B"],
    *,
    stride: int,
) -> Float[Array, "T//stride G D"]:
    block, rows = len(weight), jnp.arange(len(x) // stride)

    def take_tokens(first: Array, length: Array) -> tuple[Array, tuple[Array, Array]]:
        length = length.clip(0, len(x) - first)
        return first + length, (first, length)

    firsts, lens = lax.scan(take_tokens, jnp.int32(0), seq_lens)[1]
    counts = jnp.where(lens < block, 0, (lens - block) // stride + 1)
    ends = jnp.cumsum(counts)
    sequences = jnp.searchsorted(ends, rows, side="right")
    starts = firsts[sequences] + (rows - (ends - counts)[sequences]) * stride
    is_used = (rows < ends[-1])[:, None, None]
    windows = jnp.where(is_used, x[starts + jnp.arange(block)[:, None]].astype(jnp.float32), 0)

    def add(total: Array, term: tuple[Array, Array]) -> tuple[Array, None]:
        return total + term[0][:, None] * term[1], None

    # In order, so that the rounding does not depend on how many windows there are.
    total = lax.scan(add, jnp.zeros_like(windows[0]), (weight, windows))[0]
    return jnp.where(is_used, total, 0).astype(x.dtype)
