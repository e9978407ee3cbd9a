"""The losses of a language model with experts."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax import ops
from moe_jax.nn.basic import activation_group
from moe_jax.nn.own_rows import on_own_rows, varying_like
from moe_jax.ops import Implementation, Routing, checks
from moe_jax.quant import QArray, Weight

CHUNK_SIZE = 512
_CHUNK_MULTIPLE = 64  # So that a chunk divides evenly among the devices of automatic axes.


def cross_entropy(
    x: Float[Array, "... H"],
    head: Weight,
    labels: Int[Array, "..."],
    *,
    mask: Bool[Array, "..."] | None = None,
    chunk_size: int = CHUNK_SIZE,
    implementation: Implementation = None,
) -> Float[Array, "..."]:
    """Each token's `-log softmax(x @ head)[label]` in float32, without holding all the logits.

    >>> cross_entropy(jnp.ones((1, 2, 8)), jnp.ones((8, 1)), jnp.array([[0, 5]])).tolist()
    [[0.0, nan]]

    The logits exist for one chunk of tokens at a time, and the backward pass computes them again.
    A label outside the vocabulary gives NaN.

    Args:
        head: `[H, vocabulary]`, a float array or a QArray. The product is in `x`'s dtype.
        mask: where it is false, the loss is zero, whatever `x` and the label hold.
        chunk_size: the most tokens in a chunk.
        implementation: of the products.
    """
    x, head = checks.floats("x", x), checks.weight("head", head)
    labels = checks.integers("labels", labels)
    mask = None if mask is None else checks.array("mask", mask)
    checks.shapes(head=(head, "H V"))
    if x.shape[-1:] != head.shape[:1]:
        raise ValueError(f"x must have shape [..., {head.shape[0]}] as in head, got {x.shape}")
    for name, given in {"labels": labels, "mask": mask}.items():
        if given is not None and given.shape != x.shape[:-1]:
            raise ValueError(f"{name} must have shape {x.shape[:-1]}, got {given.shape}")
    size = checks.positive("chunk_size", chunk_size)

    def losses(head: Weight, _: Array, x: Array, labels: Array, mask: Array | None) -> Array:
        return cross_entropy_in_chunks(x, head, labels, mask, size, implementation)

    # The losses are split as the tokens of x are, even if the labels are not.
    return on_own_rows(losses, head, x.sum(axis=-1), x, labels, mask)


def cross_entropy_in_chunks(
    x: Array,
    head: Weight,
    labels: Array,
    mask: Array | None,
    chunk_size: int = CHUNK_SIZE,
    implementation: Implementation = None,
    to_logits: Callable[[Array], Array] = lambda product: product,
) -> Array:
    """`cross_entropy` on checked arguments, for a head whose product is not yet the logits."""
    if (count := labels.size) == 0:
        return jnp.zeros(labels.shape, jnp.float32)
    if mask is not None:
        x, labels = jnp.where(mask[..., None], x, 0), jnp.where(mask, labels, 0)
    operand = _operand_in_loop(varying_like(x, head), x.dtype)
    group = activation_group(head)
    product = functools.partial(ops.matmul, activation_group=group, implementation=implementation)

    @functools.partial(jax.checkpoint, prevent_cse=False)  # The loop already prevents it.
    def losses_of(chunk: tuple[Array, Array]) -> Array:
        rows, wanted = chunk
        logits = to_logits(product(rows, operand(), out_dtype=jnp.float32))
        is_wanted = wanted[:, None] == jnp.arange(logits.shape[-1])
        losses = jax.nn.logsumexp(logits, axis=-1) - logits.sum(axis=-1, where=is_wanted)
        # A factor, so that the gradient is NaN too.
        return losses * jnp.where((wanted >= 0) & (wanted < logits.shape[-1]), 1, jnp.nan)

    chunks = -(-count // chunk_size)
    size = -(-count // chunks)
    size = min(size + -size % _CHUNK_MULTIPLE, chunk_size, count)

    def interleaved(rows: Array) -> Array:
        """A chunk takes tokens from all over the batch, so every device has a part in it."""
        padding = [(0, chunks * size - count)] + [(0, 0)] * (rows.ndim - 1)
        return jnp.pad(rows, padding).reshape(size, chunks, *rows.shape[1:]).swapaxes(0, 1)

    losses = lax.map(losses_of, (interleaved(x.reshape(count, -1)), interleaved(labels.ravel())))
    losses = losses.T.ravel()[:count].reshape(labels.shape)
    return losses if mask is None else jnp.where(mask, losses, 0)


def _operand_in_loop(head: Weight, dtype: jnp.dtype) -> Callable[[], Weight]:
    """The head is cast once, before the loop, while its gradient adds up in float32."""
    if isinstance(head, QArray):
        return lambda: head
    narrow, wide = lax.stop_gradient(head).astype(dtype), head.astype(jnp.float32)
    return lambda: _with_tangent_of(wide, narrow)


@jax.custom_jvp
def _with_tangent_of(wide: Array, narrow: Array) -> Array:
    return narrow


_with_tangent_of.defjvps(lambda tangent, result, *_: tangent.astype(result.dtype), None)


def balance_loss(
    routings: Routing | Sequence[Routing], *, segment_ids: Int[Array, "B T"] | None = None
) -> Float[Array, ""]:
    """DeepSeek-V3's sequence-wise balance loss (arXiv 2412.19437, equations 17 to 20), unscaled.

    >>> scores = jnp.array([[[0.9, 0.1], [0.1, 0.9]]])
    >>> routing = Routing(jnp.array([[[0], [1]]]), jnp.ones((1, 2, 1)), scores)
    >>> print(f"{balance_loss(routing):.1f} {balance_loss(routing, segment_ids=[[0, 1]]):.1f}")
    1.0 1.8

    It is 1 for a layer in which every sequence uses the experts evenly. Layers add up, and
    sequences are averaged by their lengths. Padding, whose experts are -1, does not count.

    Args:
        routings: one layer's or each layer's, with leading axes [B, T].
        segment_ids: the tokens of a row that have the same id are one sequence.
    """
    layers = routings if isinstance(routings, Sequence) else [routings]
    if segment_ids is not None:
        segment_ids = checks.integers("segment_ids", segment_ids)
    total = jnp.zeros((), jnp.float32)
    for routing in layers:
        checks.instance("routing", routing, Routing)
        if routing.scores is None:
            raise ValueError("the routing has no scores; take it from a Router or from `route`")
        arrays = {"experts": (routing.experts, "B T K"), "scores": (routing.scores, "B T E")}
        checks.shapes(**arrays, segment_ids=(segment_ids, "B T"))
        is_token = (routing.experts >= 0).any(axis=-1)
        of_row = functools.partial(_imbalance, top_k=routing.experts.shape[-1])
        terms = on_own_rows(jax.vmap(of_row), None, is_token, routing.scores, segment_ids)
        total += terms.sum() / jnp.maximum(is_token.sum(), 1)
    return total


def _imbalance(
    _: None, is_token: Array, scores: Array, segment_ids: Array | None, *, top_k: int
) -> Float[Array, " T"]:
    """Each token's term: its normalized scores, times the experts' loads in its sequence."""
    length, experts = scores.shape
    scores = jnp.where(is_token[:, None], scores, 0)
    # As in the paper, this choice knows neither the bias nor the groups.
    best = jnp.argsort(lax.stop_gradient(scores), descending=True)[:, :top_k]
    picks = jax.nn.one_hot(best, experts, dtype=jnp.float32).sum(axis=1) * is_token[:, None]
    if segment_ids is None:
        loads = picks.sum(axis=0)
    else:
        sequence = jnp.searchsorted(jnp.sort(segment_ids), segment_ids)  # Renumbered below T.
        loads = jax.ops.segment_sum(picks, sequence, length)[sequence]
    loads *= experts / jnp.maximum(loads.sum(axis=-1, keepdims=True), 1)
    totals = scores.sum(axis=-1)
    return (loads * scores).sum(axis=-1) / jnp.where(totals > 0, totals, 1)
