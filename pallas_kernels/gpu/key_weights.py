"""How much attention each key drew from the query heads of its key head, given their log-sum-exp.

The product is transposed, with the keys as rows. A token's heads are then neighbouring columns,
which lie in the registers of four threads, so summing them is nearly free.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.gpu import softmax
from pallas_kernels.gpu import warpgroup as wg
from pallas_kernels.gpu.attention_schedule import BLOCK, Mask, Tiling
from pallas_kernels.gpu.key_stream import Plan, Worker, stream_keys
from pallas_kernels.gpu.registers import store_rows
from pallas_kernels.gpu.softmax import SQUARE
from pallas_kernels.gpu.warpgroup import PER_COLUMN, Ref, plgpu

MOST_HEADS = BLOCK  # per key head


def padded_group(group: int) -> int:
    """Columns come in eights, and a team must have whole tokens."""
    return max(pl.next_power_of_2(group), 8)


def _weigh(
    worker: Worker, index: Array, step: Array, lse: Ref, out: Ref, queries: Ref, *, scale: float
) -> Array:
    piece, group, queries = worker.piece(index), worker.plan.group, queries.at[worker.team]
    rows, capacity = worker.rows(piece), out.shape[0] * group // worker.plan.rows
    logs = plgpu.load(lse.at[pl.ds(rows.top, BLOCK)], layout=PER_COLUMN, optimized=False)
    queries[...] = worker.queries(rows)
    plgpu.commit_smem()

    def visit(key: Array, stage: Array, _: None) -> None:
        def product(acc: Ref) -> Array:
            plgpu.wgmma(acc, worker.blocks[0].at[stage], queries.transpose((1, 0)))
            return acc[...]

        scores = softmax.in_bits(pl.run_scoped(product, plgpu.ACC(SQUARE, jnp.float32)), scale)
        weights = jnp.exp2(scores - wg.along_columns(logs, SQUARE))
        for column in range(0, BLOCK, group):
            row = rows.top + column
            is_ours = (row >= rows.first) & (row < rows.first + rows.size)
            at = lax.div(row, group) * capacity + key
            sums = weights[:, column : column + group].sum(axis=1)
            store_rows(out, sums, origin=(at,), rows=(at, jnp.where(is_ours, at + BLOCK, at)))

    return worker.each_block(piece, step, visit, None)[0]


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
    tokens, (_, page_size, key_heads, width) = len(q), k_cache.shape

    def pad_heads(x: Array, fill: float) -> Array:
        x = x.reshape(tokens, key_heads, -1, *x.shape[2:])
        padding = [(0, 0)] * x.ndim
        padding[2] = (0, padded_group(x.shape[2]) - x.shape[2])
        return lax.collapse(jnp.pad(x, padding, constant_values=fill), 1, 3)

    q, lse = pad_heads(q, 0), pad_heads(softmax.in_bits(lse), jnp.inf)
    plan = Plan.of(
        q, k_cache, block_table, kv_lens, q_lens, max_q_len=tokens, mask=mask, tiling=tiling
    )
    capacity = pl.cdiv(block_table.shape[1] * page_size, BLOCK) * BLOCK
    (weights,) = stream_keys(
        functools.partial(_weigh, scale=scale),
        plan,
        q,
        (k_cache,),
        plan.to_rows(lse),
        out_type=[jax.ShapeDtypeStruct((key_heads * tokens * capacity,), jnp.float32)],
        scratch=wg.operand_buffer((plan.teams, BLOCK, width), q.dtype),
        name="key_weights",
    )
    return weights.reshape(key_heads, tokens, capacity).swapaxes(0, 1)
