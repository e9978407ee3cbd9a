"""The bookkeeping of one step over a paged cache, which all layers share."""

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from moe_jax.nn.basic import check_input
from moe_jax.ops import checks
from moe_jax.ops.indexing import on_any_sharding
from moe_jax.ops.xla.tiles import query_positions


class LayerCache(Protocol):
    """What an attention layer keeps: a pytree of arrays.

    Along axis 0, an array has one item for each page, or a fixed number of consecutive items.
    """

    @property
    def pages(self) -> tuple[int, ...]:
        """How many pages there are, and their size."""

    def partition_spec(self, axes: tuple[str, ...]) -> jax.P:
        """How its arrays lie on a mesh whose `axes` split the heads."""


Cache = TypeVar("Cache", bound=LayerCache)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StepPlan:
    """Where a step's tokens sit in their sequences and in the cache.

    A sequence is invalid if its lengths or pages are impossible. It is then planned as padding,
    so that it touches no page, and its results are replaced by NaN.
    """

    block_table: Int[Array, "B W"]
    kv_lens: Int[Array, " B"]
    q_lens: Int[Array, " B"] | None
    max_q_len: int | None = dataclasses.field(metadata={"static": True})
    positions: Int[Array, " T"]  # Negative for padding.
    slots: Int[Array, " T"]  # -1, which writes nothing, for padding.
    is_invalid_token: Bool[Array, " T"]
    outputs: Int[Array, " N"] | None  # The tokens whose logits are wanted; None for all.
    is_output: Bool[Array, " N"]  # False for padding.
    is_invalid_output: Bool[Array, " N"]
    indices: Int[Array, "T K"] | None = None  # What the latest indexer chose; None for all tokens.

    @property
    def is_token(self) -> Bool[Array, " T"]:
        return self.positions >= 0

    @property
    def sequences(self) -> dict[str, Any]:
        """The keywords that describe the sequences to an attention op."""
        names = ("block_table", "kv_lens", "q_lens", "max_q_len")
        return {name: getattr(self, name) for name in names}

    def output_rows(self, x: Float[Array, "T H"]) -> Float[Array, "N H"]:
        return x if self.outputs is None else x[self.outputs]

    def blank_other_outputs(self, x: Float[Array, "N H"]) -> Float[Array, "N H"]:
        """Zeros for padding, and NaN for an invalid sequence."""
        otherwise = jnp.where(self.is_invalid_output, jnp.nan, 0)
        return jnp.where(self.is_output[:, None], x, otherwise[:, None])

    def nan_where_invalid(self, y: Float[Array, "T H"]) -> Float[Array, "T H"]:
        return jnp.where(self.is_invalid_token[:, None], jnp.nan, y)


class Attended(NamedTuple):
    """What `attend` returns.

    Attributes:
        indices: the tokens that each query read, then -1; None if it read all that it sees.
        indexer_loss: at each query, if that was asked for and the layer has an indexer.
    """

    out: Float[Array, "B T H"]
    indices: Int[Array, "B T K"] | None = None
    indexer_loss: Float[Array, "B T"] | None = None


class PagedLayer(nnx.Module, Generic[Cache]):
    """An attention layer that steps alone, or by a plan that a model made for all its layers."""

    hidden: int
    dtype: np.dtype
    __call__: Callable[..., Any]
    # It also returns the plan for the next layer.
    planned_step: Callable[[Array, Cache, StepPlan], tuple[Array, Cache, StepPlan]]

    def attend(
        self,
        x: Float[Array, "B T H"],
        *,
        positions: Int[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
        indices: Int[Array, "B T K"] | None = None,
        dense: bool = False,
        with_loss: bool = False,
    ) -> Attended:
        """The plain call as a model makes it. The last three keywords matter only to `MLA`."""
        return Attended(self(x, positions=positions, segment_ids=segment_ids))

    def step(
        self,
        x: Float[Array, "T H"],
        cache: Cache,
        block_table: Int[Array, "B _"],
        kv_lens: Int[Array, " B"],
        *,
        q_lens: Int[Array, " B"] | None = None,
        max_q_len: int | None = None,
    ) -> tuple[Float[Array, "T H"], Cache]:
        """Appends packed tokens to their sequences and attends. `kv_lens` counts them too."""
        check_input(x, self.hidden, ("T",))
        plan = plan_step(len(x), cache.pages, block_table, kv_lens, q_lens, max_q_len)
        if len(x) == 0:
            return x.astype(self.dtype), cache
        y, cache, _ = self.planned_step(x, cache, plan)
        return plan.nan_where_invalid(y), cache


def plan_step(
    num_tokens: int,
    pages: tuple[int, ...],
    block_table: Int[Array, "B W"],
    kv_lens: Int[Array, " B"],
    q_lens: Int[Array, " B"] | None,
    max_q_len: int | None,
    logits_at: Int[Array, " N"] | None = None,
) -> StepPlan:
    """Places packed tokens at the ends of their sequences. `pages` is (count, size)."""
    logits_at = None if logits_at is None else integers("logits_at", logits_at, ("N",))
    block_table = integers("block_table", block_table, ("B", "pages"))
    kv_lens = integers("kv_lens", kv_lens, ("B",))
    q_lens = None if q_lens is None else integers("q_lens", q_lens, ("B",))
    for name, lens in (("kv_lens", kv_lens), ("q_lens", q_lens)):
        if lens is not None and len(lens) != len(block_table):
            raise ValueError(
                f"{name} has {len(lens)} sequences but block_table has {len(block_table)}"
            )
    if q_lens is None and num_tokens != len(kv_lens):
        raise ValueError(
            f"without q_lens each sequence takes one token, got {num_tokens} tokens "
            f"for {len(kv_lens)} sequences"
        )
    max_q_len = checks.optional_positive("max_q_len", max_q_len)
    arrays = (block_table, kv_lens, q_lens, logits_at)
    return _plan(*arrays, num_tokens=num_tokens, pages=pages, max_q_len=max_q_len)


def rows_as_sequences(batch: int, length: int) -> dict[str, Any]:
    """`StepPlan.sequences` for arrays [B, T, ...] as caches, in which each row is one page."""
    lens, table = jnp.full(batch, length), jnp.arange(batch)[:, None]
    return {"block_table": table, "kv_lens": lens, "q_lens": lens, "max_q_len": length}


def widened(heads: Float[Array, "... D"], width: int) -> Float[Array, "... width"]:
    """Filled up with zeros, to meet a cache whose rows are padded."""
    missing = width - heads.shape[-1]
    return jnp.pad(heads, [(0, 0)] * (heads.ndim - 1) + [(0, missing)]) if missing > 0 else heads


def integers(name: str, given: Any, axes: tuple[str, ...]) -> Array:
    """As int32, if it is a non-empty integer array with these axes."""
    array = given if isinstance(given, np.ndarray) else checks.array(name, given)
    if array.ndim != len(axes) or 0 in array.shape or not jnp.issubdtype(array.dtype, jnp.integer):
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        raise ValueError(
            f"{name} must be a non-empty integer array of shape [{', '.join(axes)}], "
            f"got {dtype}{list(array.shape)}"
        )
    return checks.integers(name, array)


@on_any_sharding
def _plan(
    block_table: Array,
    kv_lens: Array,
    q_lens: Array | None,
    logits_at: Array | None,
    *,
    num_tokens: int,
    pages: tuple[int, int],
    max_q_len: int | None,
) -> StepPlan:
    is_invalid = _is_invalid(block_table, kv_lens, q_lens, num_tokens, pages, max_q_len)
    kv_lens = jnp.where(is_invalid, 0, kv_lens)
    if q_lens is not None:
        # An invalid sequence keeps its tokens, since those of later ones come after them.
        ends = jnp.minimum(jnp.cumsum(q_lens.clip(0, num_tokens), dtype=jnp.int32), num_tokens)
        q_lens = jnp.diff(ends, prepend=0)
    owners, positions = query_positions(num_tokens, kv_lens, q_lens)
    is_invalid_token = is_invalid
    if q_lens is not None:
        is_invalid_token = is_invalid[owners] & (jnp.arange(num_tokens) < q_lens.sum())
    entries, offsets = jnp.divmod(positions, pages[1])
    slots = jnp.where(positions >= 0, block_table[owners, entries] * pages[1] + offsets, -1)
    outputs: tuple[Array | None, Array, Array]
    if logits_at is not None:
        exists, at = (logits_at >= 0) & (logits_at < num_tokens), logits_at.clip(0, num_tokens - 1)
        outputs = at, exists & (positions[at] >= 0), exists & is_invalid_token[at]
    elif q_lens is not None:
        outputs = jnp.cumsum(q_lens) - 1, (q_lens > 0) & (kv_lens > 0), is_invalid
    else:
        outputs = None, positions >= 0, is_invalid
    return StepPlan(
        block_table, kv_lens, q_lens, max_q_len, positions, slots, is_invalid_token, *outputs
    )


def _is_invalid(
    block_table: Array,
    kv_lens: Array,
    q_lens: Array | None,
    num_tokens: int,
    pages: tuple[int, int],
    max_q_len: int | None,
) -> Bool[Array, " B"]:
    (num_pages, page_size), width = pages, block_table.shape[1]
    last_entry = (kv_lens - 1) // page_size
    is_used = jnp.arange(width) <= last_entry[:, None]
    is_page = (block_table >= 0) & (block_table < num_pages)
    lacks_page = (last_entry >= width) | (is_used & ~is_page).any(axis=1)
    if q_lens is None:
        return (kv_lens < 0) | lacks_page
    counts = q_lens.clip(0, num_tokens)
    room = jnp.minimum(kv_lens, num_tokens - (jnp.cumsum(counts) - counts))
    is_too_long = q_lens > room.clip(max=min(max_q_len or num_tokens, num_tokens))
    is_padding = (q_lens == 0) | (kv_lens == 0)
    return (kv_lens < 0) | (q_lens < 0) | (~is_padding & (lacks_page | is_too_long))
