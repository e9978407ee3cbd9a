"""One decoder for every supported model type."""

import functools
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int

from moe_jax.models import cached, uncached
from moe_jax.models.block import Block, traced_once
from moe_jax.models.cached import Cache
from moe_jax.models.config import Config
from moe_jax.models.distributed.sharding import Sharding, share
from moe_jax.models.losses import Losses, all_terms, next_token_term
from moe_jax.models.mtp import MTP
from moe_jax.models.uncached import Rows
from moe_jax.nn import MoE
from moe_jax.nn.basic import DEFAULT_INIT, Linear, RMSNorm
from moe_jax.nn.losses import cross_entropy_in_chunks
from moe_jax.nn.moe import count_loads
from moe_jax.nn.own_rows import is_split, on_own_rows
from moe_jax.nn.paging import integers
from moe_jax.ops import Routing, checks
from moe_jax.ops.float16 import activation_dtype
from moe_jax.quant import QArray, dequantize_columns


class Decoder(nnx.Module):
    """A causal language model. `moe_jax.load` and `moe_jax.init` make one.

    A token id outside the vocabulary gives NaN logits, since ids are data under `jit`.

    Attributes:
        remat: whether the backward pass computes each layer again, to save memory. It may be set.
        mtp: the multi-token-prediction layer, or None.
    """

    def __init__(
        self,
        config: Config,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike | None = None,
        remat: bool = False,
        kernel_init: Initializer = DEFAULT_INIT,
        folder: Path | None = None,
        sharding: Sharding | None = None,
    ):
        self.config = config
        # Equal configs may hold different files, and `jit` must not return one model's for another.
        self.files_digest = config.files_digest()
        self.folder = folder  # Where the tokenizer is.
        self.dtype = jnp.dtype(dtype)
        self.remat = remat
        self.sharding = sharding
        narrow = sharding if sharding and not sharding.splits_batch else None
        self.vocab_axes = narrow.axes if narrow else ()
        self.param_dtype = stored = self.dtype if param_dtype is None else jnp.dtype(param_dtype)
        vocab_size = share(sharding, config.vocab_size, None)
        table_shape = (vocab_size, config.hidden)
        # A tied model has no table of its own: it looks tokens up in the head's columns.
        self.embedding: nnx.Variable | None = nnx.data(
            None if config.tied_head else nnx.Param(kernel_init(rngs.params(), table_shape, stored))
        )
        options = (config, narrow, self.dtype, stored, kernel_init, rngs)
        self.blocks = nnx.List([Block(spec, *options) for spec in config.layers])
        self.norm = RMSNorm(config.hidden, config.norm_eps, activation_dtype(dtype), stored)
        self.head = Linear(config.hidden, vocab_size, kernel_init, stored, rngs)
        self.mtp: MTP | None = nnx.data(MTP(config.mtp, *options) if config.mtp else None)

    @property
    def moe_layers(self) -> list[MoE]:
        blocks = [*self.blocks, self.mtp.block if self.mtp else None]
        pairs = zip(blocks, (*self.config.layers, self.config.mtp), strict=True)
        return [block.ffn for block, spec in pairs if block and spec and spec.moe]

    @overload
    def __call__(
        self,
        tokens: Array,
        *,
        positions: Array | None = None,
        segment_ids: Array | None = None,
        mask: Array | None = None,
        return_routing: Literal[False] = False,
    ) -> Array: ...

    @overload
    def __call__(
        self,
        tokens: Array,
        *,
        positions: Array | None = None,
        segment_ids: Array | None = None,
        mask: Array | None = None,
        return_routing: Literal[True],
    ) -> tuple[Array, tuple[Routing, ...]]: ...

    def __call__(
        self,
        tokens: Int[Array, "B T"],
        *,
        positions: Int[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
        mask: Bool[Array, "B T"] | None = None,
        return_routing: bool = False,
    ) -> Float[Array, "B T vocab"] | tuple[Array, tuple[Routing, ...]]:
        """Float32 logits after every token, with no cache.

        Args:
            mask: false for padding, which may hold any id. No token attends to it, its experts
                are -1, and its logits are zero.
            return_routing: also return a `Routing` for each layer that has experts.
        """
        rows = Rows.checked(tokens, positions, segment_ids, mask=mask)
        return self._run_rows(uncached.logits, rows, return_routing=return_routing)

    def loss(
        self,
        tokens: Int[Array, "B T"],
        *,
        positions: Int[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
        mask: Bool[Array, "B T"] | None = None,
        loss_mask: Bool[Array, "B T"] | None = None,
        return_routing: bool = False,
    ) -> Any:
        """The mean cross-entropy of predicting each token from those before it.

        It never holds all the logits. Padding is not predicted, nor is a token that follows padding
        or another segment. If nothing is predicted, the loss is zero.

        It trains neither the multi-token-prediction layer nor the indexers: `losses` does.

        Args:
            loss_mask: false for tokens that are read but not predicted, such as a prompt's.
            positions, segment_ids, mask, return_routing: as in a call.
        """
        rows = Rows.checked(tokens, positions, segment_ids, mask=mask, loss_mask=loss_mask)
        term, routings = self._run_rows(next_token_term, rows)
        return (term.mean(), routings) if return_routing else term.mean()

    def losses(
        self,
        tokens: Int[Array, "B T"],
        *,
        positions: Int[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
        mask: Bool[Array, "B T"] | None = None,
        loss_mask: Bool[Array, "B T"] | None = None,
        dense: bool = False,
    ) -> Losses:
        """`loss`, and from the same pass those of multi-token prediction and of the indexers.

        The multi-token-prediction layer predicts each token that `loss` does, except the second of
        a text. DeepSeek-V3 minimizes `next_token + 0.3 * mtp`.

        Args:
            dense: attend to all tokens, whatever the indexers would choose, as while they learn.
        """
        rows = Rows.checked(tokens, positions, segment_ids, mask=mask, loss_mask=loss_mask)
        (next_token, mtp, indexer), routings = self._run_rows(all_terms, rows, dense=bool(dense))
        return Losses(next_token.mean(), mtp.mean(), indexer.mean(), routings)

    def mtp_logits(self, tokens: Int[Array, "B T"]) -> Float[Array, "B T-1 vocab"]:
        """Row i is the guess at token i + 2, from the tokens up to i + 1."""
        return self._run_rows(uncached.mtp_logits, Rows.checked(tokens))

    def update_bias(
        self,
        routings: Sequence[Routing],
        *,
        rate: ArrayLike = 1e-3,
        axis_name: Hashable | None = None,
    ) -> None:
        """`Router.update_bias` in every layer that has experts, from a call's `routings`.

        The multi-token-prediction layer's bias moves only if they come from `losses`.
        """
        routers = [layer.router for layer in self.moe_layers]
        without_mtp = sum(bool(spec.moe) for spec in self.config.layers)
        if isinstance(routings, Sequence) and len(routings) == without_mtp:
            routers = routers[:without_mtp]
        is_complete = isinstance(routings, Sequence) and len(routings) == len(routers)
        if not is_complete or not all(isinstance(routing, Routing) for routing in routings):
            raise ValueError(
                f"routings must list a Routing for each of {len(routers)} layers with experts, "
                "as `losses` or a call with return_routing=True gives them"
            )
        for router, routing in zip(routers, routings, strict=True):
            router.update_bias(routing, rate=rate, axis_name=axis_name)

    def expert_loads(self, tokens: Int[Array, "B T"]) -> Int[Array, "layers E"]:
        """How many of these tokens pick each expert, in each layer that has experts."""
        routings = self._run_rows(uncached.all_routings, Rows.checked(tokens))
        experts = max((moe.num_experts for moe in self.config.moes), default=0)
        loads = [count_loads(routing, experts) for routing in routings]
        return jnp.array(loads, jnp.int32).reshape(len(loads), experts)

    def init_cache(
        self,
        num_pages: int,
        page_size: int,
        *,
        quantize: Literal["int8"] | None = None,
        mtp: bool = False,
    ) -> Cache:
        """An empty paged cache for `step`, or with `mtp` for `mtp_step`.

        `quantize="int8"` about halves an MLA model's.
        """
        blocks = [self.require_mtp().block] if mtp else self.blocks

        def empty() -> Cache:
            return tuple(block.init_cache(num_pages, page_size, quantize) for block in blocks)

        return empty() if self.sharding is None else self.sharding.new_cache(empty)

    @overload
    def step(
        self,
        tokens: Array,
        cache: Cache,
        block_table: Array,
        kv_lens: Array,
        *,
        q_lens: Array | None = None,
        max_q_len: int | None = None,
        logits_at: Array | None = None,
    ) -> tuple[Array, Cache]: ...

    @overload
    def step(
        self,
        tokens: Array,
        cache: Cache,
        block_table: Array,
        kv_lens: Array,
        *,
        q_lens: Array | None = None,
        max_q_len: int | None = None,
        logits_at: Array | None = None,
        return_hidden: bool,
    ) -> tuple[Any, ...]: ...

    def step(
        self,
        tokens: Int[Array, " T"],
        cache: Cache,
        block_table: Int[Array, "B _"],
        kv_lens: Int[Array, " B"],
        *,
        q_lens: Int[Array, " B"] | None = None,
        max_q_len: int | None = None,
        logits_at: Int[Array, " N"] | None = None,
        return_hidden: bool = False,
    ) -> tuple[Any, ...]:
        """Appends packed tokens to their sequences; returns the logits after each one's last.

        `logits_at` asks for those after other tokens, by their indices in `tokens`; -1 is padding.

        `kv_lens` counts the new tokens too. Tokens past `sum(q_lens)` and sequences of length zero
        are padding, and a sequence that got no token has zero logits. A sequence whose lengths or
        pages are impossible writes nothing and has NaN logits. Jit this with the model as an
        argument and the cache donated.

        It returns (logits, cache). With `return_hidden`, the normed state `[T, H]` at every token
        comes third, for `mtp_step`.
        """
        tokens = integers("tokens", tokens, ("T",))
        sequences = (block_table, kv_lens, q_lens, max_q_len, logits_at)
        plan = cached.checked_plan(len(tokens), cache, len(self.blocks), *sequences)
        (logits, hidden), cache = self._run_step(
            cached.step, tuple(cache), tokens, plan, return_hidden=bool(return_hidden)
        )
        return (logits, cache, hidden) if return_hidden else (logits, cache)

    def mtp_step(
        self,
        next_tokens: Int[Array, " T"],
        hidden: Float[Array, "T H"],
        cache: Cache,
        block_table: Int[Array, "B _"],
        kv_lens: Int[Array, " B"],
        *,
        q_lens: Int[Array, " B"] | None = None,
        max_q_len: int | None = None,
        logits_at: Int[Array, " N"] | None = None,
    ) -> tuple[Float[Array, "N vocab"], Cache, Float[Array, "N H"]]:
        """`step` for the multi-token-prediction layer, which has a cache of its own.

        At each position it takes the state there and the token that follows, and guesses the token
        after that. The states that it returns with the logits can be fed back for a further guess.
        """
        self.require_mtp()
        tokens = integers("next_tokens", next_tokens, ("T",))
        hidden = checks.floats("hidden", hidden)
        if hidden.shape != (wanted := (len(tokens), self.config.hidden)):
            raise ValueError(f"hidden must have shape {wanted}, got {hidden.shape}")
        sequences = (block_table, kv_lens, q_lens, max_q_len, logits_at)
        plan = cached.checked_plan(len(tokens), cache, 1, *sequences)
        (logits, hidden), cache = self._run_step(
            cached.mtp_step, tuple(cache), tokens, hidden, plan
        )
        return logits, cache, hidden

    def require_mtp(self) -> MTP:
        if self.mtp is None:
            raise ValueError(
                "the model has no multi-token-prediction layer: pass mtp=True to load or init"
            )
        return self.mtp

    def _run_step(self, function: Callable[..., Any], *args: Any, **static: Any) -> Any:
        if self.sharding is None:
            return function(self, *args, **static)
        return self._run_step_on_mesh(*args, function=function, **static)

    @traced_once
    def _run_step_on_mesh(self, *args: Any, function: Callable[..., Any], **static: Any) -> Any:
        assert self.sharding is not None
        return self.sharding.run_step(functools.partial(function, **static), self, *args)

    def _run_rows(self, function: Callable[..., Any], rows: Rows, **static: Any) -> Any:
        if self.sharding is None and not is_split(rows.tokens):
            return function(self, rows, **static)
        return self._run_rows_on_mesh(rows, function=function, **static)

    @traced_once
    def _run_rows_on_mesh(self, rows: Rows, *, function: Callable[..., Any], **static: Any) -> Any:
        run = self.sharding.run_batch if self.sharding else on_own_rows
        return run(lambda model, *own: function(model, Rows(*own), **static), self, *rows)

    @jax.named_scope("embed")
    def embed(self, tokens: Array, mask: Array | None) -> Float[Array, "... H"]:
        """The first stage: the residual stream. Like the others, it sees one device's share."""
        tokens = tokens if mask is None else jnp.where(mask, tokens, 0)
        head, own = self.head.kernel.get_value(), tokens
        if self.vocab_axes:
            own = tokens - lax.axis_index(self.vocab_axes) * head.shape[-1]
        if self.embedding is None and isinstance(head, QArray):
            rows = dequantize_columns(head, own)
        else:
            table = head.T if self.embedding is None else self.embedding[...]
            rows = table.at[own].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        rows = rows.astype(jnp.float32) * self.config.embedding_multiplier
        if self.vocab_axes:
            rows = lax.psum(rows, self.vocab_axes)
        is_known = (tokens >= 0) & (tokens < self.config.vocab_size)
        # It ends in a sum. LLVM would fuse a product with the first layer's sum, for some shapes.
        return rows + jnp.where(is_known[..., None], 0, jnp.nan)

    def logits(self, x: Float[Array, "... H"]) -> Float[Array, "... vocab"]:
        """The last stage."""
        return self.project(self.norm(x))

    @jax.named_scope("head")
    def project(self, hidden: Float[Array, "... H"]) -> Float[Array, "... vocab"]:
        """The logits of a state that is normed already."""
        return self._to_logits(self.head(hidden, jnp.float32))

    @jax.named_scope("head")
    def cross_entropy(
        self, hidden: Float[Array, "B T H"], targets: Int[Array, "B T"], mask: Bool[Array, "B T"]
    ) -> Float[Array, "B T"]:
        """Of `project(hidden)`, without holding all of that. Zero where `mask` is false."""
        head = self.head.kernel.get_value()
        return cross_entropy_in_chunks(hidden, head, targets, mask, to_logits=self._to_logits)

    def _to_logits(self, product: Array) -> Array:
        logits = product / self.config.logits_divisor
        if not self.vocab_axes:
            return logits
        last = logits.ndim - 1
        logits = lax.all_gather(logits, self.vocab_axes, axis=last, tiled=True, to="invarying")
        return logits[..., : self.config.vocab_size]
