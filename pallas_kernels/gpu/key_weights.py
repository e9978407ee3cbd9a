"""Weights of keys that are sums over a token's heads: the attention drawn, or an indexer's score.

The product is transposed, with the keys as rows. A token's heads are then neighbouring columns,
which lie in the registers of four threads, so summing them is nearly free.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32, Int32, Shaped

from pallas_kernels.gpu import softmax
from pallas_kernels.gpu import warpgroup as wg
from pallas_kernels.gpu.attention_schedule import BLOCK, Mask, Tiling
from pallas_kernels.gpu.key_stream import Plan, Worker, stream_keys
from pallas_kernels.gpu.lanes import ordered_bits
from pallas_kernels.gpu.registers import store_rows
from pallas_kernels.gpu.warpgroup import MATRIX, PER_COLUMN, Ref, plgpu

MOST_HEADS = BLOCK  # per key head
TEAM_ROWS = (64, 128, 256)

# From one token's products `[keys, heads]`, and a number for each head, to the keys' weights.
_Weigh = Callable[[Array, Array], Array]


def padded_group(group: int) -> int:
    """Columns come in eights, and a team must have whole tokens."""
    return max(pl.next_power_of_2(group), 8)


def _pad_heads(x: Float[Array, "T N ..."], key_heads: int, fill: float) -> Array:
    x = x.reshape(len(x), key_heads, -1, *x.shape[2:])
    padding = [(0, 0)] * x.ndim
    padding[2] = (0, padded_group(x.shape[2]) - x.shape[2])
    return lax.collapse(jnp.pad(x, padding, constant_values=fill), 1, 3)


def _weigh_tile(worker: Worker, index: Array, step: Array, *refs: Ref, weigh: _Weigh) -> Array:
    (per_head, out, queries), plan = refs, worker.plan
    piece, group, queries = worker.piece(index), plan.group, queries.at[worker.team]
    rows, capacity = worker.rows(piece), out.shape[0] * group // plan.rows
    columns = range(0, plan.team_rows, group)
    numbers = [
        plgpu.load(per_head.at[pl.ds(rows.top + column, group)], layout=PER_COLUMN, optimized=False)
        for column in columns
    ]
    queries[...] = worker.queries(rows)
    plgpu.commit_smem()

    def visit(key: Array, stage: Array, _: None) -> None:
        def product(acc: Ref) -> Array:
            plgpu.wgmma(acc, worker.blocks[0].at[stage], queries.transpose((1, 0)))
            return acc[...]

        products = pl.run_scoped(product, plgpu.ACC((BLOCK, plan.team_rows), jnp.float32))
        weights = [
            weigh(products[:, column : column + group], wg.along_columns(own, (BLOCK, group)))
            for column, own in zip(columns, numbers, strict=True)
        ]
        for column, own in zip(columns, weights, strict=True):
            row = rows.top + column
            is_ours = (row >= rows.first) & (row < rows.first + rows.size)
            at = lax.div(row, group) * capacity + key
            store_rows(out, own, origin=(at,), rows=(at, jnp.where(is_ours, at + BLOCK, at)))

    return worker.each_block(piece, step, visit, None)[0]


def _weigh_keys(
    weigh: _Weigh,
    plan: Plan,
    q: Float[Array, "T N D"],
    per_head: Float32[Array, "T N"],
    k_cache: Float[Array, "P S G D"],
    result: jax.ShapeDtypeStruct,
) -> Shaped[Array, "G T keys"]:
    (weights,) = stream_keys(
        functools.partial(_weigh_tile, weigh=weigh),
        plan,
        q,
        (k_cache,),
        plan.to_rows(per_head),
        out_type=[jax.ShapeDtypeStruct((result.size,), result.dtype)],
        scratch=wg.operand_buffer((plan.teams, plan.team_rows, q.shape[2]), q.dtype),
        name="key_weights",
    )
    return weights.reshape(result.shape)


def key_weights(
    q: Float[Array, "T N D"],
    lse: Float32[Array, "T N"],
    k_cache: Float[Array, "P S G D"],
    block_table: Int32[Array, "B W"],
    kv_lens: Int32[Array, " B"],
    q_lens: Int32[Array, " B"],
    *,
    scale: float,
    mask: Mask,
    tiling: Tiling,
) -> Float32[Array, "T G keys"]:
    """The summed probabilities of the keys that a query sees, and anything for the others."""
    tokens, (_, page_size, key_heads, _) = len(q), k_cache.shape

    def weigh(products: Array, logs: Array) -> Array:
        return jnp.exp2(softmax.in_bits(products, scale) - logs).sum(axis=1)

    q, lse = _pad_heads(q, key_heads, 0), _pad_heads(softmax.in_bits(lse), key_heads, jnp.inf)
    plan = Plan.of(
        q, k_cache, block_table, kv_lens, q_lens, max_q_len=tokens, mask=mask, tiling=tiling
    )
    capacity = pl.cdiv(block_table.shape[1] * page_size, BLOCK) * BLOCK
    result = jax.ShapeDtypeStruct((key_heads, tokens, capacity), jnp.float32)
    return _weigh_keys(weigh, plan, q, lse, k_cache, result).swapaxes(0, 1)


def index_scores(
    q: Float[Array, "T J D"],
    weights: Float32[Array, "T J"],
    k_cache: Float[Array, "P S D"],
    block_table: Int32[Array, "B W"],
    kv_lens: Int32[Array, " B"],
    q_lens: Int32[Array, " B"] | None,
    *,
    capacity: int,
    max_q_len: int,
    team_rows: int,
    tiling: Tiling,
) -> Int32[Array, "T capacity"]:
    """The `ordered_bits` of `weights @ relu(q @ key)`, with NaN as infinity.

    Keys that a query does not see get anything. `capacity` holds the table's keys in whole blocks.
    """
    heads, k_cache = q.shape[1], k_cache[:, :, None]

    def weigh(products: Array, weights: Array) -> Array:
        terms = jnp.maximum(products, 0) * weights
        if heads < terms.shape[1]:  # A head of zeros would make NaN of an infinite key.
            head = plgpu.broadcasted_iota(jnp.int32, terms.shape, 1, layout=MATRIX)
            terms = jnp.where(head < heads, terms, 0)
        return ordered_bits(terms.sum(axis=1), nan=jnp.inf)

    q, weights = _pad_heads(q, 1, 0), _pad_heads(weights, 1, 0)
    plan = Plan.of(
        *(q, k_cache, block_table, kv_lens, q_lens),
        max_q_len=max_q_len,
        mask=Mask(causal=q_lens is not None),
        tiling=tiling,
        most_team_rows=team_rows,
    )
    result = jax.ShapeDtypeStruct((1, len(q), capacity), jnp.int32)
    return _weigh_keys(weigh, plan, q, weights, k_cache, result)[0]
