"""One decoder for every supported model type."""

import functools
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int

from moe_jax.models.block import Block, Context, traced_once
from moe_jax.models.config import Config
from moe_jax.models.distributed.sharding import Sharding, share
from moe_jax.models.mtp import MTP
from moe_jax.nn import MoE
from moe_jax.nn.basic import DEFAULT_INIT, Linear, RMSNorm
from moe_jax.nn.causal import per_token
from moe_jax.nn.losses import cross_entropy_in_chunks
from moe_jax.nn.moe import count_loads
from moe_jax.nn.own_rows import is_split, on_own_rows
from moe_jax.nn.paging import LayerCache, StepPlan, integers, plan_step
from moe_jax.ops import Routing
from moe_jax.ops.float16 import activation_dtype
from moe_jax.quant import QArray, dequantize_columns

Cache = tuple[LayerCache, ...]

_PADDING = -(2**31)  # Its segment id.


class Losses(NamedTuple):
    """Each is a mean over tokens, and zero if the model lacks the part.

    Attributes:
        next_token: the cross-entropy that `loss` gives.
        mtp: the multi-token-prediction layer's cross-entropy on the token after next.
        indexer: the indexers' KL losses, summed over the layers. It trains nothing else.
        routings: of each layer that has experts, the multi-token-prediction layer last.
    """

    next_token: Float[Array, ""]
    mtp: Float[Array, ""]
    indexer: Float[Array, ""]
    routings: tuple[Routing, ...]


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
        pairs = [*zip(self.blocks, self.config.layers, strict=True)]
        pairs += [(self.mtp.block, self.config.mtp)] if self.mtp else []
        return [block.ffn for block, spec in pairs if spec and spec.moe]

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
        batch = _checked_batch(tokens, positions, segment_ids, mask=mask)
        return self._run_batch(Decoder._forward, *batch, return_routing=return_routing)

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

        Args:
            loss_mask: false for tokens that are read but not predicted, such as a prompt's.
            positions, segment_ids, mask, return_routing: as in a call.
        """
        batch = _checked_batch(tokens, positions, segment_ids, mask=mask, loss_mask=loss_mask)
        losses = _means(*self._run_batch(Decoder._losses, *batch, is_all=False, dense=False))
        return (losses.next_token, losses.routings) if return_routing else losses.next_token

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

        Args:
            dense: attend to all tokens, whatever the indexers would choose, as while they learn.
        """
        batch = _checked_batch(tokens, positions, segment_ids, mask=mask, loss_mask=loss_mask)
        return _means(*self._run_batch(Decoder._losses, *batch, is_all=True, dense=bool(dense)))

    def mtp_logits(self, tokens: Int[Array, "B T"]) -> Float[Array, "B T-1 vocab"]:
        """Row i is the guess at token i + 2, from the tokens up to i + 1."""
        return self._run_batch(Decoder._mtp_forward, *_checked_batch(tokens, mask=None))

    def update_bias(
        self,
        routings: Sequence[Routing],
        *,
        rate: ArrayLike = 1e-3,
        axis_name: Hashable | None = None,
    ) -> None:
        """`Router.update_bias` in every layer that has experts, from a call's `routings`."""
        routers = [layer.router for layer in self.moe_layers]
        without_mtp = sum(bool(spec.moe) for spec in self.config.layers)
        if isinstance(routings, Sequence) and len(routings) == without_mtp:
            routers = routers[:without_mtp]
        is_complete = isinstance(routings, Sequence) and len(routings) == len(routers)
        if not is_complete or not all(isinstance(routing, Routing) for routing in routings):
            raise ValueError(
                f"routings must list a Routing for each of {len(routers)} layers with experts, "
                "as a call with return_routing=True gives them"
            )
        for router, routing in zip(routers, routings, strict=True):
            router.update_bias(routing, rate=rate, axis_name=axis_name)

    def expert_loads(self, tokens: Int[Array, "B T"]) -> Int[Array, "layers E"]:
        """How many of these tokens pick each expert, in each layer that has experts."""
        routings = self._run_batch(Decoder._routings, *_checked_batch(tokens, mask=None))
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
        blocks = self._stack(mtp)

        def empty() -> Cache:
            return tuple(block.init_cache(num_pages, page_size, quantize) for block in blocks)

        return empty() if self.sharding is None else self.sharding.new_cache(empty)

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
    ) -> Any:
        """Appends packed tokens to their sequences; returns the logits after each one's last.

        `logits_at` asks for those after other tokens, by their indices in `tokens`; -1 is padding.

        `kv_lens` counts the new tokens too. Tokens past `sum(q_lens)` and sequences of length zero
        are padding, and a sequence that got no token has zero logits. A sequence whose lengths or
        pages are impossible writes nothing and has NaN logits. Jit this with the model as an
        argument and the cache donated.

        It returns (logits, cache). With `return_hidden`, the normed state `[T, H]` at every token
        comes third, for `mtp_step`.
        """
        sequences = (block_table, kv_lens, q_lens, max_q_len, logits_at)
        (logits, hidden), cache = self._run_step(tokens, None, cache, sequences, return_hidden)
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
        sequences = (block_table, kv_lens, q_lens, max_q_len, logits_at)
        (logits, hidden), cache = self._run_step(next_tokens, hidden, cache, sequences, False)
        return logits, cache, hidden

    def _stack(self, is_mtp: bool) -> Sequence[Block]:
        if not is_mtp:
            return list(self.blocks)
        if self.mtp is None:
            raise ValueError("the model has no multi-token-prediction layer: pass mtp=True to load")
        return [self.mtp.block]

    def _run_step(
        self, tokens: Any, hidden: Any, cache: Cache, sequences: tuple[Any, ...], every_token: bool
    ) -> Any:
        tokens, blocks = integers("tokens", tokens, ("T",)), self._stack(hidden is not None)
        if len(cache) != len(blocks):
            raise ValueError(f"cache has {len(cache)} layers but the model has {len(blocks)}")
        if len(pages := {layer.pages for layer in cache}) > 1:
            raise ValueError(f"the cache's layers differ in (pages, page size): {sorted(pages)}")
        plan = plan_step(len(tokens), pages.pop(), *sequences)
        run = self._step if self.sharding is None else self._step_on_mesh
        return run(tuple(cache), tokens, hidden, plan, every_token=bool(every_token))

    @traced_once
    def _step_on_mesh(self, *args: Any, every_token: bool) -> Any:
        assert self.sharding is not None
        step = functools.partial(Decoder._step, every_token=every_token)
        return self.sharding.run_step(step, self, *args)

    def _run_batch(self, method: Callable[..., Any], *batch: Any, **static: Any) -> Any:
        if self.sharding is None and not is_split(batch[0]):
            return method(self, *batch, **static)
        return self._run_batch_on_mesh(*batch, method=method, **static)

    @traced_once
    def _run_batch_on_mesh(self, *batch: Any, method: Callable[..., Any], **static: Any) -> Any:
        run = self.sharding.run_batch if self.sharding else on_own_rows
        return run(functools.partial(method, **static), self, *batch)

    def _forward(self, tokens: Array, *given: Any, return_routing: bool) -> Any:
        x, routings, _ = self._through(self.blocks, tokens, None, _context(tokens, *given))
        return (self.logits(x), routings) if return_routing else self.logits(x)

    def _mtp_forward(self, tokens: Array, *given: Any) -> Array:
        blocks, context = self._stack(True), _context(tokens, *given)
        x, *_ = self._through(self.blocks, tokens, None, context)
        x, *_ = self._through(blocks, _following(tokens), self.norm(x), context)
        assert self.mtp is not None
        return self._head(self.mtp.norm(x))[:, :-1]

    def _routings(self, tokens: Array, *given: Any) -> tuple[Routing, ...]:
        return self._losses(tokens, *given, None, is_all=True, dense=False)[1]

    def _losses(self, tokens: Array, *given: Any, is_all: bool, dense: bool) -> Any:
        """For each of `Losses`, its value at every token and whether that counts; and routings."""
        *given, loss_mask = given  # type: ignore[assignment]
        context, how = _context(tokens, *given), {"dense": dense, "with_loss": is_all}
        x, routings, kl = self._through(self.blocks, tokens, None, context, **how)
        has_next = jnp.ones_like(tokens, bool).at[:, -1].set(False)
        if context.segment_ids is not None:
            has_next &= context.segment_ids == _following(context.segment_ids)
        is_token = jnp.ones_like(has_next) if context.mask is None else context.mask
        has_next &= is_token
        is_counted = has_next if loss_mask is None else has_next & _following(loss_mask)
        hidden, targets = self.norm(x), _following(tokens)
        next_token = self._cross_entropy(hidden, targets, is_counted)
        mtp = jnp.zeros_like(kl), is_counted
        if is_all and self.mtp is not None:
            context = _context(tokens, *given[:2], has_next)
            x, own, own_kl = self._through([self.mtp.block], targets, hidden, context, **how)
            is_counted = has_next & _following(is_counted)
            mtp = self._cross_entropy(self.mtp.norm(x), _following(targets), is_counted)
            routings, kl = routings + own, kl + own_kl
        return (next_token, mtp, (kl, is_token)), routings

    @jax.named_scope("head")
    def _cross_entropy(self, hidden: Array, targets: Array, is_counted: Array) -> Any:
        operands = (hidden, self.head.kernel.get_value(), targets, is_counted)
        return cross_entropy_in_chunks(*operands, to_logits=self._to_logits), is_counted

    def _through(
        self, blocks: Any, tokens: Array, hidden: Array | None, context: Context, **how: bool
    ) -> tuple[Array, tuple[Routing, ...], Float[Array, "B T"]]:
        """The stream after these blocks, their routings, and their indexers' loss."""
        x, routings, indices = self._stream(tokens, hidden, context.mask), [], None
        kl = jnp.zeros_like(tokens, jnp.float32)
        for block in blocks:
            (x, indices, loss), routing = block(x, context, indices, remat=self.remat, **how)
            routings += [] if routing is None else [routing]
            kl = kl if loss is None else kl + loss
        if (mask := context.mask) is not None:
            x, kl = jnp.where(mask[..., None], x, 0), jnp.where(mask, kl, 0)
        return x, tuple(routings), kl

    def _step(
        self,
        cache: Cache,
        tokens: Array,
        hidden: Array | None,
        plan: StepPlan,
        *,
        every_token: bool,
    ) -> tuple[tuple[Array, Array], Cache]:
        """With `hidden`, of the multi-token-prediction layer."""
        is_token, new_cache = plan.is_token, []
        x = self._stream(tokens, hidden, is_token)
        for block, pages in zip(self._stack(hidden is not None), cache, strict=True):
            x, pages, plan = block.attend_cached(pages, x, plan)
            new_cache.append(pages)
            if len(new_cache) == len(cache) and not every_token:
                # Nothing after the last attention looks at other tokens.
                x, is_token = plan.output_rows(x), plan.is_output
            x, _ = block.feed_forward(x, is_token)
        norm = self.mtp.norm if self.mtp and hidden is not None else self.norm
        outputs = norm(plan.blank_other_outputs(plan.output_rows(x) if every_token else x))
        return (self._head(outputs), norm(x) if every_token else outputs), tuple(new_cache)

    def _stream(self, tokens: Array, hidden: Array | None, mask: Array | None) -> Array:
        x = self.embed(tokens, mask)
        return self.mtp.stream(x, hidden) if self.mtp and hidden is not None else x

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
        return self._head(self.norm(x))

    @jax.named_scope("head")
    def _head(self, hidden: Array) -> Array:
        return self._to_logits(self.head(hidden, jnp.float32))

    def _to_logits(self, product: Array) -> Array:
        logits = product / self.config.logits_divisor
        if not self.vocab_axes:
            return logits
        last = logits.ndim - 1
        logits = lax.all_gather(logits, self.vocab_axes, axis=last, tiled=True, to="invarying")
        return logits[..., : self.config.vocab_size]


def _context(tokens: Array, positions: Any, segment_ids: Any, mask: Any) -> Context:
    """Padding is a segment of its own."""
    if mask is not None:
        segments = jnp.zeros_like(tokens) if segment_ids is None else segment_ids
        segment_ids = jnp.where(mask, segments.astype(jnp.int32), _PADDING)
    return Context(positions, segment_ids, mask)


def _following(values: Array) -> Array:
    return jnp.roll(values, -1, axis=1)


def _means(terms: Sequence[tuple[Array, Array]], routings: tuple[Routing, ...]) -> Losses:
    next_token, mtp, indexer = (loss.sum() / jnp.maximum(counts.sum(), 1) for loss, counts in terms)
    return Losses(next_token, mtp, indexer, routings)


def _checked_batch(
    tokens: Any, positions: Any = None, segment_ids: Any = None, **masks: Any
) -> tuple[Any, ...]:
    """The arguments in order, each None or [B, T], so that all can be split by rows."""
    tokens = integers("tokens", tokens, ("B", "T"))
    batch: list[Array | None] = [tokens]
    for name, given in {"positions": positions, "segment_ids": segment_ids}.items():
        batch.append(None if given is None else per_token(name, given, given, tokens))
    for name, given in masks.items():
        batch.append(mask := None if given is None else jnp.asarray(given).astype(bool))
        if mask is not None and mask.shape != tokens.shape:
            raise ValueError(f"{name} must have shape {tokens.shape}, got {mask.shape}")
    return tuple(batch)
