"""DeepSeek Sparse Attention's choice of the tokens that each query attends to."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax import reference
from moe_jax.ops import checks, xla
from moe_jax.ops.cached_attention import checked_sequences
from moe_jax.ops.core.apply import apply
from moe_jax.ops.core.call import Implementation, Op


def choose_tokens(
    q: Float[Array, "T J D"],
    weights: Float[Array, "T J"],
    k_cache: Float[Array, "P S D"],
    block_table: Int[Array, "B W"],
    kv_lens: Int[Array, " B"],
    *,
    top_k: int,
    q_lens: Int[Array, " B"] | None = None,
    max_q_len: int | None = None,
    starts: Int[Array, " T"] | None = None,
    implementation: Implementation = None,
) -> Int[Array, "T top_k"]:
    """The positions of each query's best tokens, for `mla_attention(indices=)`: ascending, then -1.

    Query t gives token s the float32 score `sum(weights[t, j] * relu(q[t, j] . k[s]) for j)`. It
    chooses among the tokens up to its own, exactly, and the lower position wins a tie. A score of
    NaN counts as infinite. The scores of all queries and keys are never held at once.

    Args:
        q: the indexer's queries of all sequences, packed in order.
        weights: of its heads. They may be negative.
        k_cache: one index key for each token, paged as in `paged_attention`, like `block_table`,
            `kv_lens`, `q_lens` and `max_q_len`.
        top_k: how many tokens to choose. A query that sees fewer gets them all.
        starts: the first position that each query may choose, for documents packed in a sequence.
        implementation: "reference", "xla", "native" or "pallas"; None takes the fastest.
    """
    q, k_cache = checks.floats("q", q), checks.floats("k_cache", k_cache)
    weights = checks.floats("weights", weights).astype(jnp.float32)
    starts = None if starts is None else checks.integers("starts", starts)
    sizes = checks.shapes(
        q=(q, "T J D"), weights=(weights, "T J"), k_cache=(k_cache, "P S D"), starts=(starts, "T")
    )
    sequences, options = checked_sequences(sizes, block_table, kv_lens, q_lens, max_q_len)
    options["top_k"] = checks.positive("top_k", top_k)
    checks.indexable("queries x top_k", sizes["T"] * top_k)
    operands = (*lax.stop_gradient((q, weights, k_cache)), *sequences, starts)
    chosen = apply(_CHOOSE_TOKENS, *operands, implementation=implementation, **options)
    is_empty = any(leaf.size == 0 for leaf in jax.tree.leaves(operands))
    return jnp.full_like(chosen, -1) if is_empty else chosen


def _results(q: Any, *_: Any, top_k: int, **options: Any) -> Any:
    return jax.ShapeDtypeStruct((len(q), top_k), jnp.int32)


_CHOOSE_TOKENS = Op("choose_tokens", _results, reference.choose_tokens, xla.choose_tokens)
