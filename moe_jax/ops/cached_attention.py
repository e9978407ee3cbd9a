"""Writing to a paged cache, and attending over it."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax import reference
from moe_jax.ops import checks, xla
from moe_jax.ops.core.apply import apply
from moe_jax.ops.core.call import Implementation, Op
from moe_jax.ops.float16 import overflow_to_nan
from moe_jax.ops.token_slots import selected_slots
from moe_jax.quant import QArray, quantize
from moe_jax.quant.layouts import tpu_pages

Cache = TypeVar("Cache", bound=Array | QArray)


def write_cache(
    cache: Cache,
    rows: Float[Array, "T ..."],
    slots: Int[Array, " T"],
    *,
    implementation: Implementation = None,
) -> Cache:
    """Returns the cache `[P, S, ...]` with each row at its slot, `page * S + offset`.

    A slot outside the cache, such as -1 for padding, is not written. Rows are rounded to the
    cache's dtype, and what float16 cannot hold becomes NaN. Under `jit` with the cache donated, it
    is updated in place.

    The cache may be an int8 `QArray` with one scale along its last axis. Rows are then quantized
    as `quantize` does it, and get no gradient.
    """
    write: Any = _write_quantized if isinstance(cache, QArray) else _write
    return write(cache, rows, checks.integers("slots", slots), implementation)


def _write_quantized(
    cache: QArray, rows: Any, slots: Array, implementation: Implementation
) -> QArray:
    cache, rows = checks.int8_cache("cache", cache), checks.floats("rows", rows)
    _check_rows(cache, rows, slots)
    new, old = quantize(rows, "int8", axis=-1), lax.stop_gradient(cache)
    codes, scales = _write(old.stored_codes, new.codes, slots, implementation), old.stored_scales
    if cache.layout == "tpu_pages":
        scales, slots = tpu_pages.in_rows(scales, slots, page_size=cache.shape[1])
    scales = _write(scales, new.scales, slots, implementation).reshape(old.stored_scales.shape)
    return dataclasses.replace(cache, stored_codes=codes, stored_scales=scales)


def _write(cache: Any, rows: Any, slots: Array, implementation: Implementation) -> Array:
    cache, rows = checks.array("cache", cache), checks.array("rows", rows)
    _check_rows(cache, rows, slots)
    if jnp.issubdtype(rows.dtype, jnp.floating) and not jnp.issubdtype(cache.dtype, jnp.floating):
        raise ValueError(f"rows of {rows.dtype} do not fit a cache of {cache.dtype}")
    if len(rows) == 0:
        return cache
    rows = overflow_to_nan(rows.astype(cache.dtype))
    return apply(_WRITE_CACHE, cache, rows, slots, implementation=implementation)


def _check_rows(cache: Array | QArray, rows: Array, slots: Array) -> None:
    row = " ".join(f"D{axis}" for axis in range(cache.ndim - 2))
    sizes = checks.shapes(cache=(cache, f"P S {row}"), rows=(rows, f"T {row}"), slots=(slots, "T"))
    checks.indexable("pages x page size", sizes["P"] * sizes["S"])


def mla_attention(
    q_latent: Float[Array, "T N L"],
    q_rope: Float[Array, "T N R"],
    latent_cache: Float[Array, "P S L"] | QArray,
    rope_cache: Float[Array, "P S R"],
    block_table: Int[Array, "B W"],
    kv_lens: Int[Array, " B"],
    *,
    scale: float,
    q_lens: Int[Array, " B"] | None = None,
    max_q_len: int | None = None,
    causal: bool = True,
    indices: Int[Array, "T K"] | None = None,
    return_lse: bool = False,
    implementation: Implementation = None,
) -> Any:
    """Multi-head latent attention over a paged cache, in its absorbed form.

    Returns `softmax(scale * (q_latent . latent + q_rope . rope)) @ latent`, of shape `[T, N, L]`.
    All heads share the cache. `latent_cache` may be an int8 `QArray` with one scale a token, which
    gets no gradient. The other arguments are those of `paged_attention`.

    Args:
        indices: the only positions in its sequence that each query reads, as `choose_tokens` gives
            them. Any order will do, and ascending is fastest. A repeated one counts once. One that
            is negative, or that the query would not see otherwise, is skipped.
    """
    q_latent, q_rope = checks.floats("q_latent", q_latent), checks.floats("q_rope", q_rope)
    rope_cache = checks.floats("rope_cache", rope_cache)
    checks.same_dtype(q_latent=q_latent, q_rope=q_rope)
    if isinstance(latent_cache, QArray):
        latent_cache = checks.int8_cache("latent_cache", latent_cache)
    else:
        latent_cache = checks.floats("latent_cache", latent_cache)
        checks.same_dtype(latent_cache=latent_cache, rope_cache=rope_cache)
    sizes = checks.shapes(
        q_latent=(q_latent, "T N L"),
        q_rope=(q_rope, "T N R"),
        latent_cache=(latent_cache, "P S L"),
        rope_cache=(rope_cache, "P S R"),
    )
    sequences, options = paging(sizes, block_table, kv_lens, q_lens, max_q_len, scale)
    operands = (*map(overflow_to_nan, (q_latent, q_rope)), latent_cache, rope_cache)
    if indices is not None:
        indices = checks.integers("indices", indices)
        checks.shapes(q_latent=(q_latent, "T N L"), indices=(indices, "T K"))
        pages = (sizes["P"], sizes["S"])
        slots, lens = selected_slots(indices, *sequences, pages=pages, causal=bool(causal))
        how = {"implementation": implementation, "scale": options["scale"]}
        out, lse = apply(_MLA_SELECTED, *operands, slots, lens, **how)
        return (out, lse_without_keys(lse, slots)) if return_lse else out
    options["causal"] = bool(causal)
    out, lse = apply(
        _MLA_ATTENTION, *operands, *sequences, implementation=implementation, **options
    )
    return (out, lse_without_keys(lse, sequences[0])) if return_lse else out


def paged_attention(
    q: Float[Array, "T N D"],
    k_cache: Float[Array, "P S G D"],
    v_cache: Float[Array, "P S G V"],
    block_table: Int[Array, "B W"],
    kv_lens: Int[Array, " B"],
    *,
    scale: float,
    q_lens: Int[Array, " B"] | None = None,
    max_q_len: int | None = None,
    causal: bool = True,
    window: int | None = None,
    return_lse: bool = False,
    implementation: Implementation = None,
) -> Any:
    """Grouped-query attention over a paged cache. Returns `[T, N, V]` in `q`'s dtype.

    Softmax and sums are float32. A query that sees no key, or lies past `sum(q_lens)`, gives zeros
    and a log-sum-exp of -inf. Unused table entries and cache slots may hold anything.

    Args:
        q: the queries of all sequences, packed in order. Head n reads key head `n // (N // G)`.
        k_cache: token t of sequence b is at `[block_table[b, t // S], t % S]`.
        v_cache: likewise.
        block_table: each sequence's pages.
        kv_lens: each sequence's length, with its new tokens, which are in the cache already.
        scale: multiplies the logits.
        q_lens: how many queries each sequence has; None means one each.
        max_q_len: a static bound on `q_lens`, T by default. A tight one is faster.
        causal: whether query i of n sees only keys `0 .. kv_len - n + i`.
        window: keeps only the last this many of the keys that a query sees.
        return_lse: whether to return also the logits' natural log-sum-exp, float32 `[T, N]`.
        implementation: "reference", "xla", "native" or "pallas"; None takes the fastest.
    """
    operands, sizes = grouped_operands(q, k_cache, v_cache)
    sequences, options = paging(sizes, block_table, kv_lens, q_lens, max_q_len, scale)
    options["causal"] = bool(causal)
    window = checks.optional_positive("window", window)
    is_limiting = window is not None and window < sequences[0].shape[1] * sizes["S"]
    options["window"] = window if is_limiting else None
    out, lse = apply(
        _PAGED_ATTENTION, *operands, *sequences, implementation=implementation, **options
    )
    return (out, lse_without_keys(lse, sequences[0])) if return_lse else out


def grouped_operands(
    q: Any, k_cache: Any, v_cache: Any
) -> tuple[tuple[Array, Array, Array], dict[str, int]]:
    """Checks the arrays of a grouped-query attention; returns them and their sizes."""
    q = checks.floats("q", q)
    k_cache, v_cache = checks.floats("k_cache", k_cache), checks.floats("v_cache", v_cache)
    checks.same_dtype(k_cache=k_cache, v_cache=v_cache)
    sizes = checks.shapes(
        q=(q, "T N D"), k_cache=(k_cache, "P S G D"), v_cache=(v_cache, "P S G V")
    )
    if sizes["N"] % sizes["G"]:
        raise ValueError(f"q has {sizes['N']} heads, not a multiple of k_cache's {sizes['G']}")
    return (overflow_to_nan(q), k_cache, v_cache), sizes


def paging(
    sizes: dict[str, int],
    block_table: Any,
    kv_lens: Any,
    q_lens: Any,
    max_q_len: int | None,
    scale: float,
) -> tuple[tuple[Array, Array, Array | None], dict[str, Any]]:
    """Checks the arguments that all attentions share; returns them as operands and options."""
    sequences, options = checked_sequences(sizes, block_table, kv_lens, q_lens, max_q_len)
    return sequences, {"scale": checks.finite("scale", scale), **options}


def checked_sequences(
    sizes: dict[str, int], block_table: Any, kv_lens: Any, q_lens: Any, max_q_len: int | None
) -> tuple[tuple[Array, Array, Array | None], dict[str, Any]]:
    table, lens = checks.integers("block_table", block_table), checks.integers("kv_lens", kv_lens)
    counts = None if q_lens is None else checks.integers("q_lens", q_lens)
    checks.shapes(block_table=(table, "B W"), kv_lens=(lens, "B"), q_lens=(counts, "B"))
    checks.indexable("pages x page size", sizes["P"] * sizes["S"])
    checks.indexable("block_table's width x page size", table.shape[1] * sizes["S"])
    max_q_len = checks.optional_positive("max_q_len", max_q_len)
    if counts is None and sizes["T"] != len(lens):
        raise ValueError(
            f"without q_lens each sequence has one query, but there are {sizes['T']} queries "
            f"and {len(lens)} kv_lens"
        )
    is_known = max_q_len and counts is not None and not isinstance(counts, jax.core.Tracer)
    if is_known and (longest := np.asarray(counts).max(initial=0)) > max_q_len:
        raise ValueError(f"q_lens holds {longest}, which is more than max_q_len={max_q_len}")
    longest = 1 if counts is None else min(max_q_len or sizes["T"], sizes["T"])
    return (table, lens, counts), {"max_q_len": longest}


def lse_without_keys(lse: Array, block_table: Array) -> Array:
    return lse if block_table.size else jnp.full_like(lse, -jnp.inf)


def attention_results(q: Any, value_width: int) -> Any:
    out = jax.ShapeDtypeStruct((*q.shape[:2], value_width), q.dtype)
    return out, jax.ShapeDtypeStruct(q.shape[:2], jnp.float32)


_WRITE_CACHE = Op("write_cache", lambda cache, *_: cache, reference.write_cache, xla.write_cache)
_MLA_ATTENTION = Op(
    "mla_attention",
    lambda q, *_, **options: attention_results(q, q.shape[-1]),
    reference.mla_attention,
    xla.mla_attention,
    xla.mla_attention_backward,
)
_MLA_SELECTED = Op(
    "mla_selected_attention",
    _MLA_ATTENTION.results,
    reference.mla_selected_attention,
    xla.mla_selected_attention,
    xla.mla_selected_attention_backward,
)
_PAGED_ATTENTION = Op(
    "paged_attention",
    lambda q, k, v, *_, **options: attention_results(q, v.shape[-1]),
    reference.paged_attention,
    xla.paged_attention,
    xla.paged_attention_backward,
)
