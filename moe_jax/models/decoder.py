"""One decoder for every supported model type."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from moe_jax.models.config import Config, MLAConfig
from moe_jax.models.narrow_layers import NarrowMLA, NarrowMoE
from moe_jax.models.sharding import Sharding, Share
from moe_jax.nn import MLA, Attention, MoE
from moe_jax.nn.attention import KeyValueCache
from moe_jax.nn.basic import DEFAULT_INIT, MLP, Linear, RMSNorm
from moe_jax.nn.mla import LatentCache
from moe_jax.nn.paging import check_integers, place
from moe_jax.ops import tuning

Cache = tuple[LatentCache | KeyValueCache, ...]


def _traced_once(method: Callable[..., Any]) -> Callable[..., Any]:
    """Jits a method, so that like layers are traced and lowered once. Keywords are static."""

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def block(table: tuning.Snapshot, keywords: tuple[tuple[str, Any], ...], *args: Any) -> Any:
        return method(*args, **dict(keywords))

    @functools.wraps(method)
    def call(*args: Any, **keywords: Any) -> Any:
        # Ops read the tuning table as they are traced, so a new table needs a new trace.
        return block(tuning.snapshot(), tuple(keywords.items()), *args)

    return call


class Block(nnx.Module):
    """Attention, then experts or an MLP, each added to a float32 residual stream."""

    def __init__(
        self,
        config: Config,
        dense: bool,
        sharding: Sharding | None,
        dtype: DTypeLike,
        init: Initializer,
        rngs: nnx.Rngs,
    ):
        hidden, share = config.hidden, sharding.share if sharding else Share.of(config)
        common: dict[str, Any] = {"param_dtype": dtype, "kernel_init": init, "rngs": rngs}
        attention: Callable[..., MLA | Attention] = Attention
        if isinstance(config.attention, MLAConfig):
            attention = NarrowMLA if sharding and config.attention.q_rank is None else MLA
        self.attention_norm = RMSNorm(hidden, config.norm_eps, dtype, dtype)
        self.attention = attention(hidden, **vars(share.attention), **vars(config.rope), **common)
        self.ffn_norm = RMSNorm(hidden, config.norm_eps, dtype, dtype)
        self.ffn: MLP | MoE
        if dense:
            self.ffn = MLP(hidden, share.dense_width, init, dtype, rngs)
        elif sharding:
            self.ffn = NarrowMoE(hidden, sharding, **vars(config.moe), **common)
        else:
            self.ffn = MoE(hidden, **vars(config.moe), **common)
        self.residual_multiplier = config.residual_multiplier
        self.axes = sharding.axes if sharding else ()

    @_traced_once
    @jax.named_scope("attention")
    def attend(self, x: Array, positions: Array | None, segment_ids: Array | None) -> Array:
        y = self.attention(self.attention_norm(x), positions=positions, segment_ids=segment_ids)
        return self._add(x, y)

    @_traced_once
    @jax.named_scope("attention")
    def attend_cached(
        self,
        x: Array,
        cache: Any,
        block_table: Array,
        kv_lens: Array,
        q_lens: Array | None,
        *,
        max_q_len: int | None,
    ) -> tuple[Array, LatentCache | KeyValueCache]:
        y, cache = self.attention.step(
            self.attention_norm(x), cache, block_table, kv_lens, q_lens=q_lens, max_q_len=max_q_len
        )
        return self._add(x, y), cache

    @_traced_once
    @jax.named_scope("ffn")
    def feed_forward(self, x: Array, mask: Bool[Array, "..."] | None) -> Array:
        normed = self.ffn_norm(x)
        y = self.ffn(normed, mask=mask) if isinstance(self.ffn, MoE) else self.ffn(normed)
        return self._add(x, y)

    def _add(self, x: Array, y: Array) -> Array:
        y = y.astype(jnp.float32)
        return x + self.residual_multiplier * (lax.psum(y, self.axes) if self.axes else y)


class Decoder(nnx.Module):
    """A causal language model. `moe_jax.load` makes one.

    A token id outside the vocabulary gives NaN logits, since ids are data under `jit`.
    """

    def __init__(
        self,
        config: Config,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = DEFAULT_INIT,
        folder: Path | None = None,
        sharding: Sharding | None = None,
    ):
        self.config = config
        self.folder = folder  # Where the tokenizer is.
        self.dtype = jnp.dtype(dtype)
        self.sharding = sharding
        vocab_size = sharding.share.vocab_size if sharding else config.vocab_size
        table_shape = (vocab_size, config.hidden)
        # A tied model has no table of its own: it looks tokens up in the head's columns.
        self.embedding: nnx.Variable | None = nnx.data(
            None if config.tied_head else nnx.Param(kernel_init(rngs.params(), table_shape, dtype))
        )
        self.blocks = nnx.List(
            [Block(config, d, sharding, self.dtype, kernel_init, rngs) for d in config.is_dense]
        )
        self.norm = RMSNorm(config.hidden, config.norm_eps, self.dtype, dtype)
        self.head = Linear(config.hidden, vocab_size, kernel_init, dtype, rngs)

    def __call__(
        self,
        tokens: Int[Array, "B T"],
        *,
        positions: Int[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
    ) -> Float[Array, "B T vocab"]:
        """Float32 logits after every token, with no cache."""
        tokens = jnp.asarray(tokens)
        check_integers("tokens", tokens, ("B", "T"))
        positions, segment_ids = (
            None if a is None else jnp.asarray(a) for a in (positions, segment_ids)
        )
        return self._run(Decoder._forward, None, tokens, positions, segment_ids)[0]

    def expert_loads(self, tokens: Int[Array, "B T"]) -> Int[Array, "layers E"]:
        """How many of these tokens pick each expert, in each layer that has experts."""
        tokens = jnp.asarray(tokens)
        check_integers("tokens", tokens, ("B", "T"))
        return self._run(Decoder._count_loads, None, tokens)[0]

    def init_cache(self, num_pages: int, page_size: int) -> Cache:
        """An empty paged cache for `step`."""

        def empty() -> Cache:
            return tuple(block.attention.init_cache(num_pages, page_size) for block in self.blocks)

        if self.sharding is None:
            return empty()
        mesh, spec = self.sharding.mesh, self.sharding.cache_spec
        on_each_device = jax.shard_map(empty, mesh=mesh, in_specs=(), out_specs=spec)
        return jax.jit(on_each_device, out_shardings=jax.NamedSharding(mesh, spec))()

    def step(
        self,
        tokens: Int[Array, " T"],
        cache: Cache,
        block_table: Int[Array, "B _"],
        kv_lens: Int[Array, " B"],
        *,
        q_lens: Int[Array, " B"] | None = None,
        max_q_len: int | None = None,
    ) -> tuple[Float[Array, "B vocab"], Cache]:
        """Appends packed tokens to their sequences; returns the logits after each one's last.

        `kv_lens` counts the new tokens too. Tokens past `sum(q_lens)` and sequences of length zero
        are padding, and a sequence that got no token has zero logits. Jit this with the model as
        an argument and the cache donated.
        """
        tokens, block_table, kv_lens = map(jnp.asarray, (tokens, block_table, kv_lens))
        q_lens = None if q_lens is None else jnp.asarray(q_lens)
        check_integers("tokens", tokens, ("T",))
        if len(cache) != len(self.blocks):
            raise ValueError(f"cache has {len(cache)} layers but the model has {len(self.blocks)}")
        arguments = (tokens, block_table, kv_lens, q_lens)
        return self._run(Decoder._step, cache, *arguments, max_q_len=max_q_len)

    def _run(self, method: Callable[..., Any], cache: Any, *args: Any, **static: Any) -> Any:
        if self.sharding is None:
            return method(self, cache, *args, **static)
        return _run_sharded(self, cache, *args, method=method, **static)

    def _forward(
        self, cache: None, tokens: Array, positions: Array | None, segment_ids: Array | None
    ) -> tuple[Array, None]:
        x = self._embed(tokens)
        for block in self.blocks:
            x = block.feed_forward(block.attend(x, positions, segment_ids), None)
        return self._logits(x), None

    def _count_loads(self, cache: None, tokens: Array) -> tuple[Array, None]:
        x, num_experts, loads = self._embed(tokens), self.config.moe.num_experts, []
        for block in self.blocks:
            x = block.attend(x, None, None)
            if isinstance(block.ffn, MoE):
                experts = block.ffn.router(block.ffn_norm(x)).experts
                loads.append(jnp.bincount(experts.ravel(), length=num_experts))
            x = block.feed_forward(x, None)
        return jnp.array(loads, jnp.int32).reshape(len(loads), num_experts), None

    def _step(
        self,
        cache: Cache,
        tokens: Array,
        block_table: Array,
        kv_lens: Array,
        q_lens: Array | None,
        *,
        max_q_len: int | None,
    ) -> tuple[Array, Cache]:
        is_token = place(len(tokens), block_table, kv_lens, q_lens).is_token
        x = self._embed(jnp.where(is_token, tokens, 0))
        new_cache = []
        for block, pages in zip(self.blocks, cache, strict=True):
            x, pages = block.attend_cached(
                x, pages, block_table, kv_lens, q_lens, max_q_len=max_q_len
            )
            new_cache.append(pages)
            if q_lens is not None and len(new_cache) == len(cache):
                # Nothing after the last attention looks at other tokens.
                last = jnp.cumsum(q_lens) - 1
                x, is_token = x[last], is_token[last] & (q_lens > 0)
            x = block.feed_forward(x, is_token)
        return self._logits(jnp.where(is_token[:, None], x, 0)), tuple(new_cache)

    @jax.named_scope("embed")
    def _embed(self, tokens: Array) -> Array:
        table = self.head.kernel[...].T if self.embedding is None else self.embedding[...]
        own = tokens
        if self.sharding:
            own = tokens.astype(jnp.int32) - lax.axis_index(self.sharding.axes) * len(table)
        rows = table.at[own].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        rows = rows.astype(jnp.float32) * self.config.embedding_multiplier
        if self.sharding:
            rows = lax.psum(rows, self.sharding.axes)
        tokens = tokens.astype(jnp.promote_types(tokens.dtype, jnp.int32))
        is_known = (tokens >= 0) & (tokens < self.config.vocab_size)
        return jnp.where(is_known[..., None], rows, jnp.nan)

    @jax.named_scope("head")
    def _logits(self, x: Array) -> Array:
        logits = self.head(self.norm(x), jnp.float32) / self.config.logits_divisor
        if self.sharding is None:
            return logits
        last = logits.ndim - 1
        logits = lax.all_gather(logits, self.sharding.axes, axis=last, tiled=True, to="invarying")
        return logits[..., : self.config.vocab_size]


@_traced_once
def _run_sharded(
    model: Decoder, cache: Any, *args: Any, method: Callable[..., Any], **static: Any
) -> Any:
    assert model.sharding is not None
    return model.sharding.run(functools.partial(method, **static), model, cache, *args)
