"""Picks the schedule of the experts' work, and gives the grouped products by it."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.ops.core.target import Target
from moe_jax.ops.xla import in_turn, ragged_dot, side_by_side
from moe_jax.ops.xla.arithmetic import contract, narrowed
from moe_jax.ops.xla.batch import RowBatch, Slots, Terms, Visit
from moe_jax.ops.xla.product import prepare, transposed_product
from moe_jax.quant import QArray, Weight

# Up to here, a product of every token by an expert takes about as long as reading that expert.
_FEW_TOKENS = 64
_FEW_SORTED_ROWS = 256  # 32 tokens with 8 experts each.


def sum_over_batches(
    visit: Visit, slots: Slots, stacks: Sequence[Any], target: Target, *, is_forward: bool = False
) -> Terms:
    """`is_forward` is for a visitor that takes only `products.plain`, of the tokens' rows."""
    if target.platform == "cpu" and not target.is_sharded:
        return visit(RowBatch.of_all(slots, in_turn.products(slots.starts, slots.ends, target)))
    is_few = len(slots.experts) <= (_FEW_SORTED_ROWS if slots.order is None else _FEW_TOKENS)
    if is_forward and is_few and target.platform != "cpu":
        return side_by_side.without_loops(visit, slots, stacks, target)
    if target.platform == "tpu" and not target.is_sharded and all(map(ragged_dot.suits, stacks)):
        return ragged_dot.in_windows(visit, slots, target)
    return side_by_side.with_capacity(visit, slots, stacks, target, is_forward)


def grouped_matmul(
    x: Float[Array, "M I"] | QArray,
    w: Weight,
    group_sizes: Int[Array, " E"],
    *,
    activation_group: int | None,
    out_dtype: DTypeLike,
    target: Target,
) -> Float[Array, "M O"]:
    prepared = prepare(x, w, activation_group, target)

    def visit(batch: RowBatch) -> Terms:
        return Terms(batch.by_slot(batch.products.plain(batch.of_tokens(prepared), w, out_dtype)))

    slots = Slots.of_groups(group_sizes, x.shape[0])
    return sum_over_batches(visit, slots, [w], target, is_forward=True).by_token[:, 0]


def transposed_matmul(
    dy: Float[Array, "M O"],
    w: Weight,
    group_sizes: Int[Array, " E"] | None,
    *,
    out_dtype: DTypeLike,
    target: Target,
) -> Float[Array, "M I"]:
    if group_sizes is None:
        return transposed_product(dy, w, out_dtype, target).astype(out_dtype)

    def visit(batch: RowBatch) -> Terms:
        return Terms(batch.by_slot(batch.products.transposed(batch.of_tokens(dy), w, out_dtype)))

    slots = Slots.of_groups(group_sizes, len(dy))
    return sum_over_batches(visit, slots, [w], target).by_token[:, 0]


def weight_gradient(
    x: Float[Array, "M I"],
    dy: Float[Array, "M O"],
    group_sizes: Int[Array, " E"] | None,
    *,
    out_dtype: DTypeLike,
    target: Target,
) -> Float[Array, "*E I O"]:
    if group_sizes is None:
        x, dy = narrowed(x, out_dtype, target), narrowed(dy, out_dtype, target)
        return contract("mi,mo->io", x, dy, target).astype(out_dtype)

    def visit(batch: RowBatch) -> Terms:
        return Terms(None, batch.products.outer(*batch.of_tokens((x, dy)), out_dtype))

    stack = jax.ShapeDtypeStruct((len(group_sizes), x.shape[1], dy.shape[1]), out_dtype)
    slots = Slots.of_groups(group_sizes, len(x))
    return sum_over_batches(visit, slots, [stack], target).by_expert.astype(out_dtype)
