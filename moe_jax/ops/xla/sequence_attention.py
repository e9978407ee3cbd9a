"""Attention over whole sequences, a tile of logits at a time. Hidden tiles are skipped."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.ops.core.target import Target
from moe_jax.ops.xla.arithmetic import contract
from moe_jax.ops.xla.bounded_loops import only_if
from moe_jax.ops.xla.shipped_attention import shipped_attention
from moe_jax.reference.sequence_attention import is_seen


def sequence_attention(
    q: Float[Array, "B T G R D"],
    k: Float[Array, "B T G D"],
    v: Float[Array, "B T G V"],
    segments: Int[Array, "B T"] | None,
    **options: Any,
) -> tuple[Float[Array, "B T G R V"], Float[Array, "B T G R"]]:
    if shipped := shipped_attention(q, k, v, segments, **options):
        # Its backward pass has no use for a log-sum-exp from here.
        return shipped(q, k, v), jnp.zeros(q.shape[:-1], jnp.float32)
    tiling = _Tiling(q.shape[1], segments, **options)
    qs, ks, vs = map(tiling.cut, (q, k, v))

    def attend(i: Array) -> tuple[Array, Array]:
        def add_tile(j: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            old_peak, total, sums = state
            logits = tiling.logits(qs[i], ks[j], i, j)
            peak = jnp.maximum(old_peak, logits.max(-1, keepdims=True))
            shift = jnp.where(peak == -jnp.inf, 0, peak)
            weights, decay = jnp.exp(logits - shift), jnp.exp(old_peak - shift)
            sums = sums * decay + tiling.product("bgrts,bgsv->bgrtv", weights, vs[j])
            return peak, total * decay + weights.sum(-1, keepdims=True), sums

        zeros = jnp.zeros((*qs.shape[1:-1], 1), jnp.float32)
        start = zeros - jnp.inf, zeros, jnp.repeat(zeros, v.shape[-1], axis=-1)
        peak, total, sums = tiling.fold_seen(i, add_tile, start)
        return (sums / total).astype(q.dtype), peak + jnp.log(total)

    out, lse = map(tiling.join, lax.map(attend, jnp.arange(len(qs))))
    return out, lse[..., 0]


def sequence_attention_backward(
    q: Array,
    k: Array,
    v: Array,
    segments: Any,
    out: Array,
    lse: Array,
    d_out: Array,
    **options: Any,
) -> tuple[Array, Array, Array]:
    if shipped := shipped_attention(q, k, v, segments, **options):
        return jax.vjp(shipped, q, k, v)[1](d_out)
    # The forward pass may have been a program for one device, and have given no log-sum-exp.
    alone = dataclasses.replace(options["target"], is_sharded=False)
    if shipped_attention(q, k, v, segments, **options | {"target": alone}):
        lse = sequence_attention(q, k, v, segments, **options)[1]
    tiling = _Tiling(q.shape[1], segments, **options)
    mean = (out.astype(jnp.float32) * d_out).sum(-1, keepdims=True)
    qs, ks, vs, d_outs, lses, means = map(tiling.cut, (q, k, v, d_out, lse[..., None], mean))

    def pull_back(of_keys: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], Array]:
        def add_tile(j: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            dq, dk, dv = state
            weights = jnp.exp(tiling.logits(qs[i], ks[j], i, j) - lses[i])
            d_weights = tiling.product("bgrtv,bgsv->bgrts", d_outs[i], vs[j])
            d_logits = weights * (d_weights - means[i]) * tiling.scale
            dq += tiling.product("bgrts,bgsd->bgrtd", d_logits, ks[j])
            dk = dk.at[j].set(dk[j] + tiling.product("bgrts,bgrtd->bgsd", d_logits, qs[i]))
            dv = dv.at[j].set(dv[j] + tiling.product("bgrts,bgrtv->bgsv", weights, d_outs[i]))
            return dq, dk, dv

        dq, dk, dv = tiling.fold_seen(i, add_tile, (jnp.zeros(qs.shape[1:], jnp.float32), *of_keys))
        return (dk, dv), dq.astype(q.dtype)

    zeros = jnp.zeros(ks.shape, jnp.float32), jnp.zeros(vs.shape, jnp.float32)
    (dk, dv), dq = lax.scan(pull_back, zeros, jnp.arange(len(qs)))
    return tiling.join(dq), tiling.join(dk.astype(k.dtype)), tiling.join(dv.astype(v.dtype))


@dataclasses.dataclass(frozen=True)
class _Tiling:
    length: int
    segments: Int[Array, "B T"] | None
    scale: float
    causal: bool
    window: int | None
    target: Target

    @property
    def size(self) -> int:
        count = -(-self.length // (256 if self.target.platform == "cpu" else 1024))
        return -(-self.length // count)

    def cut(self, x: Float[Array, "B T *heads D"]) -> Float[Array, "tiles B *heads size D"]:
        x = jnp.pad(x, [(0, 0), (0, -self.length % self.size), *[(0, 0)] * (x.ndim - 2)])
        return jnp.moveaxis(x.reshape(len(x), -1, self.size, *x.shape[2:]), (1, 2), (0, -2))

    def join(self, x: Float[Array, "tiles B *heads size D"]) -> Float[Array, "B T *heads D"]:
        return lax.collapse(jnp.moveaxis(x, (0, -2), (1, 2)), 1, 3)[:, : self.length]

    def product(self, spec: str, a: Array, b: Array) -> Array:
        """Matrix units need 16-bit operands, but float16 would lose small gradients."""
        is_narrow = self.target.platform != "cpu" and b.dtype == jnp.bfloat16
        return contract(spec, a.astype(b.dtype) if is_narrow else a, b, self.target)

    def logits(self, q: Array, k: Array, i: Array, j: Array) -> Float[Array, "B G R size size"]:
        queries, keys = (tile * self.size + jnp.arange(self.size) for tile in (i, j))
        seen = is_seen(queries, keys, self.segments, self.causal, self.window)
        logits = self.scale * self.product("bgrtd,bgsd->bgrts", q, k)
        return jnp.where((seen & (keys < self.length))[:, None, None], logits, -jnp.inf)

    def fold_seen(self, i: Array, add_tile: Callable[[Array, Any], Any], state: Any) -> Any:
        """Visits the tiles of keys that any query of tile i may see."""
        tiles = jnp.arange(-(-self.length // self.size))
        may_see = (tiles <= i) | (not self.causal)
        if self.window is not None:
            may_see &= (i - tiles - 1) * self.size + 1 < self.window
        if self.segments is not None:
            ids = jnp.pad(self.segments, [(0, 0), (0, -self.length % self.size)], mode="edge")
            ids = ids.reshape(len(ids), -1, self.size)
            low, high = ids.min(-1), ids.max(-1)
            may_see &= ((low <= high[:, i, None]) & (high >= low[:, i, None])).any(axis=0)

        count = len(tiles)
        if self.causal and self.window is not None:
            count = min(count, -(-(self.window - 1) // self.size) + 1)
        first = jnp.maximum(i + 1 - count, 0)

        def visit(step: Array, state: Any) -> Any:
            j = first + step
            return only_if(may_see[j], functools.partial(add_tile, j), state)

        return lax.fori_loop(0, count, visit, state)
