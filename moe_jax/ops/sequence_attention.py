"""Attention over whole sequences, with no cache."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax import reference
from moe_jax.ops import checks, xla
from moe_jax.ops.core.apply import apply
from moe_jax.ops.core.call import Implementation, Op, spec


def attention(
    q: Float[Array, "B T N D"],
    k: Float[Array, "B T G D"],
    v: Float[Array, "B T G V"],
    *,
    scale: float,
    causal: bool = True,
    segment_ids: Int[Array, "B T"] | None = None,
    window: int | None = None,
    implementation: Implementation = None,
) -> Float[Array, "B T N V"]:
    """Grouped-query attention whose memory is linear in T, in the backward pass too.

    >>> v = jnp.arange(3.0).reshape(1, 3, 1, 1)
    >>> attention(0 * v, v, v, scale=1.0).ravel().tolist()
    [0.0, 0.5, 1.0]

    Softmax and sums are float32. NaN or Inf in a query makes that token's result NaN, and in a key
    or a value those of the tokens that see it. Such results pass no gradient on.

    Args:
        q: head n reads key head `n // (N // G)`.
        k: in q's dtype.
        v: likewise.
        scale: multiplies the logits.
        causal: whether a token sees only itself and earlier ones.
        segment_ids: a token sees only those with its own id. Neighbours that share one are fastest.
        window: a token sees only this many positions, its own included. It needs `causal`.
        implementation: "reference", "xla" or "native"; None takes the fastest.
    """
    q, k, v = checks.floats("q", q), checks.floats("k", k), checks.floats("v", v)
    checks.same_dtype(q=q, k=k, v=v)
    ids = None if segment_ids is None else checks.integers("segment_ids", segment_ids)
    sizes = checks.shapes(
        q=(q, "B T N D"), k=(k, "B T G D"), v=(v, "B T G V"), segment_ids=(ids, "B T")
    )
    batch, length, heads, groups = (sizes[name] for name in "BTNG")
    if heads % groups:
        raise ValueError(f"q has {heads} heads, not a multiple of k's {groups}")
    if (window := checks.optional_positive("window", window)) and not causal:
        raise ValueError(f"window={window} needs causal=True")
    window = window if window and window < length else None
    mask: dict[str, Any] = {"causal": bool(causal), "window": window}

    q, k, v, ids = _by_sequence_and_key_head(q, k, v, ids)
    # A weight of zero would not remove NaN, so it is taken out here and put back in the results.
    (q, is_bad_query), (k, is_bad_key), (v, is_bad_value) = map(_finite_tokens, (q, k, v))
    q = q.reshape(batch, length, groups, heads // groups, sizes["D"])
    options = {"scale": checks.finite("scale", scale), **mask}
    out, _ = apply(_ATTENTION, q, k, v, ids, implementation=implementation, **options)
    is_spoiled = is_bad_query | _sees_any(is_bad_key | is_bad_value, ids, **mask)
    return jnp.where(is_spoiled[..., None, None], jnp.nan, lax.collapse(out, 2, 4))


def _by_sequence_and_key_head(q: Array, k: Array, v: Array, ids: Array | None) -> tuple[Any, ...]:
    """Along explicit axes, gathers whatever else is split."""
    if (leader := next((x for x in (q, k, v) if any(jax.typeof(x).sharding.spec)), None)) is None:
        return q, k, v, ids
    split = jax.typeof(leader).sharding
    batch, _, heads, _ = split.spec
    devices = leader.shape[2] // split.shard_shape(leader.shape)[2]
    kept = split.update(spec=jax.P(batch, None, None if k.shape[2] % devices else heads))
    return *jax.reshard((q, k, v), kept), jax.reshard(ids, split.update(spec=jax.P(batch)))


def _finite_tokens(
    x: Float[Array, "B T N D"],
) -> tuple[Float[Array, "B T N D"], Bool[Array, "B T"]]:
    """Zeros in place of the tokens that hold NaN or Inf, and which those are."""
    is_bad = ~jnp.isfinite(x).all(axis=(2, 3))
    return jnp.where(is_bad[..., None, None], 0, x), is_bad


def _sees_any(
    is_marked: Bool[Array, "B T"], ids: Array | None, *, causal: bool, window: int | None
) -> Bool[Array, "B T"]:
    """Sorted by segment, a token sees a marked one if it sees the nearest, before or after it."""
    length = is_marked.shape[1]
    places = jnp.zeros_like(is_marked, jnp.int32) + jnp.arange(length, dtype=jnp.int32)[None]
    positions = places
    if ids is not None:
        ids, positions, is_marked = lax.sort((ids + 0 * places, places, is_marked), num_keys=2)

    def latest(values: Array, where: Array, reverse: bool) -> Array:
        return lax.cummax(jnp.where(where, -values if reverse else values, -length), 1, reverse)

    def looking(back: bool) -> Array:
        is_edge = places == (0 if back else length - 1)
        if ids is not None:
            is_edge |= ids != jnp.roll(ids, 1 if back else -1, axis=1)
        return latest(places, is_marked, not back) >= latest(places, is_edge, not back)

    seen = looking(back=True) if causal else looking(back=True) | looking(back=False)
    if window is not None:
        nearest = latest(places, is_marked, False).clip(0)
        seen &= positions - jax.vmap(lambda row, at: row[at])(positions, nearest) < window
    return seen if ids is None else lax.sort((positions, seen))[1]


def _results(q: Any, k: Any, v: Any, ids: Any, **options: Any) -> Any:
    out = jax.ShapeDtypeStruct((*q.shape[:-1], v.shape[-1]), q.dtype)
    return out, jax.ShapeDtypeStruct(q.shape[:-1], jnp.float32)


def _pull_back(
    run: Callable[..., Any], operands: Any, results: Any, cotangents: Any, wanted: Any, **mask: Any
) -> tuple[Any, ...]:
    return (*run(ATTENTION_BACKWARD, *operands, *results, cotangents[0], **mask), None)


_ATTENTION = Op(
    "attention",
    _results,
    reference.sequence_attention,
    xla.sequence_attention,
    pull_back=_pull_back,
    row_operands=4,
    axes="B _ G R, B _ G, B _ G, B -> B _ G R, B _ G R",
)
ATTENTION_BACKWARD = Op(
    "attention_backward",
    lambda *operands, **options: tuple(map(spec, operands[:3])),
    reference.sequence_attention_backward,
    xla.sequence_attention_backward,
    row_operands=7,
    axes="B _ G R, B _ G, B _ G, B, B _ G R, B _ G R, B _ G R -> B _ G R, B _ G, B _ G",
)
