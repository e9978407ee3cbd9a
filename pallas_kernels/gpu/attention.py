"""Paged grouped-query attention on Hopper: full, windowed, compressed or over selected blocks.

A team keeps its queries and sums in registers, and the probabilities never leave them. With two
teams, one's softmax runs while the other has the tensor cores.

Only an edge, a block that some row does not see in full, is masked. A weight of zero would not
remove a NaN there, so the team multiplies by a finite copy of the values, and puts the NaN into
the weights of the rows that do see it.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.gpu import softmax
from pallas_kernels.gpu import warpgroup as wg
from pallas_kernels.gpu.attention_merge import merge_pieces, result_types, store_piece
from pallas_kernels.gpu.attention_schedule import BLOCK
from pallas_kernels.gpu.key_stream import Plan, Worker, stream_keys
from pallas_kernels.gpu.softmax import SQUARE, State
from pallas_kernels.gpu.warpgroup import MATRIX, PER_COLUMN, Ref, plgpu

KEY_WIDTHS, VALUE_WIDTHS = (64, 128, 192), (64, 128)


def _copy_finite(source: Ref, target: Ref, taints: Ref) -> None:
    """`taints` gets NaN for each key that had a value removed, and zero for the others."""
    found = []
    for left in range(0, source.shape[1], BLOCK):
        values = source[:, pl.ds(left, BLOCK)]
        target[:, pl.ds(left, BLOCK)] = softmax.finite(values)
        found.append(softmax.taint(values).sum(axis=1))
    taints[...] = functools.reduce(jnp.add, found)
    plgpu.commit_smem()


def _attend(worker: Worker, index: Array, step: Array, *refs: Ref, scale: float) -> Array:
    out, lse, piece_out, piece_lse, *logits, taints = refs
    plan, (keys, values), taints = worker.plan, worker.blocks, taints.at[worker.team]
    piece, mask, shape = worker.piece(index), plan.mask, (BLOCK, out.shape[1])
    rows, first_row = worker.rows(piece), worker.first_row(piece)
    q = worker.queries(rows)

    def end_of(row: Array) -> Array:
        return mask.end(piece.tile, lax.div(row, plan.group))

    ends = end_of(softmax.row_numbers() + (first_row + rows.top - rows.first))
    common_start, common_end = mask.start(end_of(first_row + rows.size - 1)), end_of(first_row)
    own_copy = worker.stages + worker.team

    def visit(key: Array, stage: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        state, sums = carry
        is_edge = key + BLOCK > common_end
        if common_start is not None:
            is_edge |= key < common_start
        pl.when(is_edge)(lambda: _copy_finite(values.at[stage], values.at[own_copy], taints))

        def product(acc: Ref) -> Array:
            plgpu.wgmma(acc, q, keys.at[stage].transpose((1, 0)))
            return acc[...]

        scores = pl.run_scoped(product, plgpu.ACC(SQUARE, jnp.float32))
        for target in logits:
            rows.write(target, scores, rows.first, key)

        def weigh_all() -> tuple[State, Array, Array]:
            new, weights, shrink = softmax.update(state, softmax.in_bits(scores, scale))
            return new, weights.astype(q.dtype), shrink

        def weigh_seen() -> tuple[State, Array, Array]:
            seen = mask.start(ends - key), ends - key
            masked = softmax.keep(softmax.in_bits(scores, scale), *seen, -jnp.inf)
            new, weights, shrink = softmax.update(state, masked)
            tainted = plgpu.load(taints, layout=PER_COLUMN, optimized=False)
            weights = softmax.keep(weights + wg.along_columns(tainted, SQUARE), *seen, 0)
            return new, weights.astype(q.dtype), shrink

        state, weights, shrink = lax.cond(is_edge, weigh_seen, weigh_all)
        block = values.at[jnp.where(is_edge, own_copy, stage)]
        shrunk = plgpu.ACC.init(sums * wg.along_rows(shrink, shape))
        return state, pl.run_state(lambda acc: plgpu.wgmma(acc, weights, block))(shrunk)

    empty = softmax.start(), wg.filled(shape, 0, MATRIX)
    step, (state, sums) = worker.each_block(piece, step, visit, empty)
    runs = plan.schedule.key_heads * plan.teams
    place = (worker.index, worker.key_head * plan.teams + worker.team, runs)
    store_piece(piece, rows, place, softmax.normalize(sums, state.total), (out, piece_out), 0)
    store_piece(piece, rows, place, softmax.log_sum_exp(state), (lse, piece_lse))
    return step


def attention(
    plan: Plan,
    q: Float[Array, "T N D"],
    k_cache: Float[Array, "P S G D"],
    v_cache: Float[Array, "P S G V"],
    *,
    scale: float,
    keep_products: bool = False,
) -> tuple[Array, ...]:
    """The output and the log-sum-exp. The arrays share a 16-bit dtype, and 8 divides S.

    With `keep_products`, a third result `[T, N, keys]` has `q . key` for the keys that a query
    sees, and anything for the others.
    """
    out_type = result_types(plan.schedule, plan.rows, plan.teams * BLOCK, v_cache.shape[3], q.dtype)
    if keep_products:
        keys = pl.cdiv(plan.block_table.shape[1] * k_cache.shape[1], BLOCK) * BLOCK
        out_type += (jax.ShapeDtypeStruct((plan.rows, keys), jnp.float32),)
    results = stream_keys(
        functools.partial(_attend, scale=scale),
        plan,
        q,
        (k_cache, v_cache),
        out_type=out_type,
        scratch=plgpu.SMEM((plan.teams, BLOCK), jnp.float32),
        spare_blocks=plan.teams,
        name="attention",
    )
    merged = merge_pieces(plan.schedule, *results[:4])
    return tuple(plan.by_token(x, len(q)) for x in (*merged, *results[4:]))
