"""Paged attention by online softmax, forward and backward.

Work follows the lengths, and memory is one batch of tiles by one chunk of keys. All attentions
are one computation: the logits sum over pairs of a query and a cache, and one of the caches holds
the values. In the einsums x is the tile, q its query, g the key head, n the query head within it,
and c the key. Int8 keys are multiplied as codes, which 16 bits hold exactly, and their scales go
onto the logits and the weights.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from moe_jax.ops.core.target import Target
from moe_jax.ops.xla.arithmetic import contract
from moe_jax.ops.xla.permute import take_rows
from moe_jax.ops.xla.tiles import Chunk, Schedule, Tiles
from moe_jax.quant import QArray


def paged_attention(
    q: Array, k_cache: Array, v_cache: Array, *sequences: Any, **options: Any
) -> tuple[Array, Array]:
    return Attention([q], [k_cache, v_cache], 1, sequences, **options).forward()


def paged_attention_backward(operands: Any, results: Any, cotangents: Any, **options: Any) -> Any:
    q, k_cache, v_cache, *sequences = operands
    attention = Attention([q], [k_cache, v_cache], 1, sequences, **options)
    return *attention.backward(*results, *cotangents), None, None, None


def mla_attention(*operands: Any, **options: Any) -> tuple[Array, Array]:
    return _latent_attention(operands, options).forward()


def mla_attention_backward(operands: Any, results: Any, cotangents: Any, **options: Any) -> Any:
    return *_latent_attention(operands, options).backward(*results, *cotangents), None, None, None


def _latent_attention(operands: Any, options: dict[str, Any]) -> "Attention":
    return Attention(operands[:2], operands[2:4], 0, operands[4:], window=None, **options)


def _times_scales(x: Array, keys: QArray, chunk: Chunk) -> Array:
    """Scales `[x, g, q, n, c]`. The scale of a key that a query does not see may be NaN."""
    scales = keys.scales[..., 0].mT[:, :, None, None]
    return x * jnp.where(chunk.is_seen[:, None, :, None], scales, 0)


class Attention:
    def __init__(
        self,
        queries: Sequence[Array],
        caches: Sequence[Any],
        value_index: int,
        sequences: Sequence[Any],
        *,
        scale: float,
        target: Target,
        **masking: Any,
    ) -> None:
        self.queries, self.value_index = queries, value_index
        self.scale, self.target = scale, target
        self.schedule = Schedule.of(queries[0], caches, *sequences, target=target, **masking)
        self.groups = self.schedule.kv_heads  # Of query heads that share their keys.
        self.value_width = self.out_width = caches[value_index].shape[-1]
        self.cache_shapes = [cache.shape for cache in caches]
        self.caches = [self._in_spans(cache) for cache in caches]
        self.cache_dtype = caches[-1].dtype  # The first may be quantized.
        is_narrow = target.platform != "cpu" and queries[0].dtype == self.cache_dtype
        # Weights times scales could underflow in float16.
        is_narrow &= not (isinstance(caches[0], QArray) and self.cache_dtype == jnp.float16)
        self.dtype = queries[0].dtype if is_narrow else jnp.dtype(jnp.float32)

    def forward(self) -> tuple[Array, Array]:
        q, width = self.queries[0], self.value_width

        def attend(tiles: Tiles, results: tuple[Array, Array]) -> tuple[Array, Array]:
            queries = self.queries_of(tiles)

            def absorb(chunk: Chunk, state: Any) -> Any:
                old_peak, total, out = state
                keys = self.keys_of(chunk)
                keys[self.value_index], spoiling = self._finite(keys[self.value_index], chunk)
                if self.value_index < len(queries):  # The values are keys too.
                    total += spoiling
                logits = self._logits(queries, keys, chunk)
                peak = jnp.maximum(old_peak, logits.max(-1, keepdims=True))
                weights, decay = jnp.exp(logits - peak), jnp.exp(old_peak - peak)
                new = self._mix(weights, keys[self.value_index], chunk) + spoiling
                return peak, total * decay + weights.sum(-1, keepdims=True), out * decay + new

            zeros = jnp.zeros((*queries[0].shape[:-1], 1), jnp.float32)
            # A finite first peak keeps -inf - -inf out of rows that have seen no key yet.
            state = (zeros + jnp.finfo(jnp.float32).min, zeros, zeros.repeat(width, -1))
            peak, total, out = self.schedule.fold_chunks(tiles, absorb, state)
            # A total of zero is right only without keys. Otherwise every logit was -inf.
            has_keys = (tiles.ends > tiles.starts)[:, None, :, None, None]
            total = jnp.where(has_keys & (total == 0), jnp.nan, total)
            out, lse = self.output(jnp.where(total == 0, 0, out / total)), peak + jnp.log(total)
            return self._scatter(results[0], out, tiles), self._scatter(results[1], lse, tiles)

        out = jnp.zeros((*q.shape[:2], self.out_width), self.dtype)
        lse = jnp.full((*q.shape[:2], 1), -jnp.inf, jnp.float32)
        out, lse = self.schedule.fold_batches(attend, (out, lse))
        return out.astype(q.dtype), lse[..., 0]

    def backward(self, out: Array, lse: Array, d_out: Array, d_lse: Array) -> list[Any]:
        """Gradients of the queries, then of the caches (None if int8). Weights are recomputed."""
        baseline = (out.astype(jnp.float32) * d_out).sum(-1) - d_lse
        rows = (jnp.where(lse == -jnp.inf, 0, lse)[..., None], baseline[..., None], d_out)

        def attend(tiles: Tiles, gradients: Any) -> Any:
            queries = self.queries_of(tiles)
            lse, baseline, d_out = (self._gather(x, tiles) for x in rows)

            def absorb(chunk: Chunk, state: Any) -> Any:
                d_queries, d_caches = list(state[0]), list(state[1])
                keys = self.keys_of(chunk)
                weights = jnp.exp(self._logits(queries, keys, chunk) - lse)
                d_weights = self._dots(d_out, keys[self.value_index], chunk)
                d_logits = self.scale * weights * (d_weights - baseline)
                d_keys: list[Any] = [0] * len(keys)
                for i, q in enumerate(queries):
                    d_queries[i] += self._mix(d_logits, keys[i], chunk)
                    d_keys[i] += self._contract("xgqnc,xgqnd->xcgd", d_logits, q)
                d_keys[self.value_index] += self._contract("xgqnc,xgqnd->xcgd", weights, d_out)
                for i, d_key in enumerate(d_keys):
                    if d_caches[i] is not None:
                        d_caches[i] = self.schedule.add(d_caches[i], chunk, d_key)
                return d_queries, d_caches

            state = ([jnp.zeros(q.shape, jnp.float32) for q in queries], gradients[1])
            d_queries, d_caches = self.schedule.fold_chunks(tiles, absorb, state)
            pairs = zip(gradients[0], d_queries, strict=True)
            return [self._scatter(whole, part, tiles) for whole, part in pairs], d_caches

        zeros = (
            [jnp.zeros(q.shape, jnp.float32) for q in self.queries],
            [
                None if isinstance(c, QArray) else jnp.zeros(c.shape, jnp.float32)
                for c in self.caches
            ],
        )
        d_queries, d_caches = self.schedule.fold_batches(attend, zeros)
        return [d.astype(self.queries[0].dtype) for d in d_queries] + [
            None if d is None else d.astype(self.cache_dtype).reshape(shape)
            for d, shape in zip(d_caches, self.cache_shapes, strict=True)
        ]

    def key_weights(self, tiles: Tiles, lse: Array) -> Array:
        """`[x, g, q, keys]`: each key's probability, summed over the heads that share it."""
        queries = self.queries_of(tiles)
        lse = self._gather(lse[..., None], tiles)

        def absorb(chunk: Chunk, weights: Array) -> Array:
            keys = self.keys_of(chunk)
            new = jnp.exp(self._logits(queries, keys, chunk) - lse).sum(3)
            return lax.dynamic_update_slice_in_dim(weights, new, chunk.offset, 3)

        sizes = self.schedule.sizes
        zeros = jnp.zeros((*lse.shape[:3], sizes.chunks * sizes.spans * sizes.span), jnp.float32)
        return self.schedule.fold_chunks(tiles, absorb, zeros)

    def queries_of(self, tiles: Tiles) -> list[Array]:
        return [self._gather(q, tiles) for q in self.queries]

    def keys_of(self, chunk: Chunk) -> list[Any]:
        """The keys for each of the queries, and at `value_index` the values."""
        return jax.tree.map(lambda leaf: self.schedule.read(leaf, chunk), self.caches)

    def output(self, means: Array) -> Array:
        """A tile's result, from its weighted means of the values."""
        return means

    def _in_spans(self, cache: Array | QArray) -> Any:
        if not isinstance(cache, QArray):
            return self.schedule.in_spans(cache)
        # A layout may pad each page's scales, and cropping them is a copy.
        scales = cache.stored_scales if self.schedule.sizes.span == 1 else cache.scales
        codes, scales = map(self.schedule.in_spans, (cache.codes, scales))
        return QArray(codes, scales, cache.kind, cache.axis)

    def _dots(self, rows: Array, keys: Array | QArray, chunk: Chunk) -> Array:
        if isinstance(keys, QArray):
            return _times_scales(self._dots(rows, keys.codes, chunk), keys, chunk)
        return self._contract("xgqnd,xcgd->xgqnc", rows, keys)

    def _mix(self, weights: Array, keys: Array | QArray, chunk: Chunk) -> Array:
        if isinstance(keys, QArray):
            weights, keys = _times_scales(weights, keys, chunk), keys.codes
        return self._contract("xgqnc,xcgd->xgqnd", weights, keys)

    def _logits(self, queries: Sequence[Array], keys: Sequence[Array], chunk: Chunk) -> Array:
        pairs = zip(queries, keys, strict=False)
        logits = sum(self._dots(q, k, chunk) for q, k in pairs)
        return jnp.where(chunk.is_seen[:, None, :, None], self.scale * logits, -jnp.inf)

    def _finite(self, values: Array | QArray, chunk: Chunk) -> tuple[Any, Any]:
        """Values without NaN or infinity, and a term for each query: NaN if it sees any, else 0.

        A weight of zero would not keep a later query's NaN from the others of its tile.
        """
        if self.schedule.sizes.queries == 1 or isinstance(values, QArray):
            return values, 0
        is_finite = jnp.isfinite(values).all(-1)
        is_spoiled = (chunk.is_seen[:, None] & ~is_finite.mT[:, :, None]).any(-1)
        # Value by value, a GPU does this in the same pass as the gather and the check.
        is_kept = is_finite[..., None] if self.target.platform == "cpu" else jnp.isfinite(values)
        return jnp.where(is_kept, values, 0), jnp.where(is_spoiled[..., None, None], jnp.nan, 0)

    def _contract(self, spec: str, a: Array, b: Array) -> Array:
        return contract(spec, a.astype(self.dtype), b.astype(self.dtype), self.target)

    def _gather(self, x: Array, tiles: Tiles) -> Array:
        """`[T, N, D]` to `[x, g, q, n, D]`, with zeros for queries that see nothing."""
        rows = jnp.where(tiles.ends[..., None, None] > 0, take_rows(x, tiles.tokens), 0)
        return rows.reshape(*tiles.tokens.shape, self.groups, -1, x.shape[-1]).swapaxes(1, 2)

    def _scatter(self, x: Array, rows: Array, tiles: Tiles) -> Array:
        rows = lax.collapse(rows.swapaxes(1, 2), 2, 4).astype(x.dtype)
        return x.at[tiles.tokens].set(rows, mode="drop")
