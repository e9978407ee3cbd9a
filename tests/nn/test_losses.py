import doctest
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import moe_jax as mj
from moe_jax.nn import losses
from tests.models.helpers import relative_error

RNG = np.random.default_rng(0)
X, HEAD = RNG.standard_normal((4, 11, 32), np.float32), RNG.standard_normal((32, 50), np.float32)
LABELS, MASK = RNG.integers(50, size=(4, 11), dtype=np.int32), RNG.random((4, 11)) < 0.7
SCALES = RNG.standard_normal((4, 11), np.float32)
KINDS = [AxisType.Auto, AxisType.Explicit]


def split(tree, kind):
    mesh = jax.make_mesh((4,), ("data",), (kind,), devices=jax.devices("cpu")[:4])
    return jax.device_put(tree, jax.NamedSharding(mesh, jax.P("data")))


def plain(x, head, labels, mask):
    group = getattr(head, "group_size", None)
    logits = mj.matmul(x, head, activation_group=group, out_dtype=jnp.float32)
    return mask * optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def chunked(x, head, labels, mask):
    return mj.nn.cross_entropy(x, head, labels, mask=mask, chunk_size=8)


def with_gradients(loss, *args, argnums=(0, 1)):
    def total(*args):
        values = loss(*args)
        return (values * SCALES).sum(), values

    return jax.tree.leaves(jax.jit(jax.grad(total, argnums, has_aux=True))(*args))


@pytest.mark.parametrize("kind", [None, *KINDS])
def test_cross_entropy_equals_optax_whatever_padding_holds(kind):
    batch = np.where(MASK[..., None], X, np.nan), np.where(MASK, LABELS, -100), MASK
    x, labels, mask = batch if kind is None else split(batch, kind)
    wanted = with_gradients(plain, X, HEAD, LABELS, MASK)
    assert max(map(relative_error, with_gradients(chunked, x, HEAD, labels, mask), wanted)) < 1e-5


def test_a_quantized_head():
    arguments = X, mj.pack(mj.quantize(HEAD, "int8", axis=-2, group_size=16)), LABELS, MASK
    actual, wanted = (with_gradients(loss, *arguments, argnums=0) for loss in (chunked, plain))
    assert max(map(relative_error, actual, wanted)) < 1e-5


def test_a_bfloat16_heads_gradient_adds_up_in_float32():
    """In bfloat16, a sum of equal terms stops growing at 256 of them."""
    x, head = jnp.ones((1024, 4), jnp.bfloat16), jnp.zeros((4, 2), jnp.bfloat16)
    total = lambda head: mj.nn.cross_entropy(x, head, np.zeros(1024, int), chunk_size=1).sum()  # noqa: E731
    assert jax.jit(jax.grad(total))(head).tolist() == [[-512, 512]] * 4


@pytest.mark.parametrize("kind", [None, *KINDS])
def test_neither_pass_holds_all_the_logits(kind):
    tokens, vocab = 2**15, 4096
    batch = np.zeros((8, tokens // 8, 8), np.float32), np.zeros((8, tokens // 8), np.int32)
    gradient = jax.grad(lambda head, x, labels: mj.nn.cross_entropy(x, head, labels).sum(), (0, 1))
    batch = batch if kind is None else split(batch, kind)
    compiled = jax.jit(gradient).lower(np.zeros((8, vocab), np.float32), *batch).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * tokens * vocab / 12


@pytest.mark.parametrize(("argnums", "products"), [(0, 3), ((0, 1), 4)])
def test_the_logits_are_computed_twice_and_a_frozen_head_gets_no_gradient(argnums, products):
    def total(x, head):
        return mj.nn.cross_entropy(x, head, LABELS, chunk_size=8, implementation="xla").sum()

    program = jax.jit(jax.value_and_grad(total, argnums)).lower(X, HEAD).compile().as_text()
    assert len(re.findall(r" dot\(", program)) == products


def test_unknown_labels_give_nan_and_no_tokens_no_losses():
    values = mj.nn.cross_entropy(X[0, :3], HEAD, np.array([-1, 49, 50]))
    assert np.isnan(values).tolist() == [True, False, True]
    assert mj.nn.cross_entropy(X[:0], HEAD, LABELS[:0]).shape == (0, 11)


def papers_loss(scores, top_k):
    length, experts = scores.shape
    picks = np.bincount(np.argsort(-scores)[:, :top_k].ravel(), minlength=experts)
    shares = (scores / scores.sum(axis=1, keepdims=True)).mean(axis=0)
    return (experts / (top_k * length) * picks * shares).sum()


def routing_of(scores, mask):
    """Its ids are not the best scores', as a bias may make them."""
    experts = jnp.where(mask[..., None], jnp.arange(2), -1)
    return mj.Routing(experts, jnp.ones_like(experts, jnp.float32), scores)


SCORES = RNG.random((4, 11, 6), np.float32)
SEGMENTS = RNG.choice(np.int32([-7, 0, 10**6]), (4, 11))


@pytest.mark.parametrize(("kind", "is_packed"), [(None, False), *((k, True) for k in KINDS)])
def test_the_balance_loss_is_the_papers_for_each_sequence(kind, is_packed):
    mask, segments = MASK & (np.arange(4) > 0)[:, None], SEGMENTS * is_packed
    sequences = [mask[b] & (segments[b] == s) for b in range(4) for s in np.unique(segments)]
    rows = np.repeat(SCORES, len(np.unique(segments)), axis=0)

    def wanted(rows):
        pairs = [(row[own], own.sum()) for row, own in zip(rows, sequences, strict=True)]
        return sum(n * papers_loss(scores, 2) for scores, n in pairs if n) / mask.sum()

    def twice(scores, mask, segments):
        routings = [routing_of(scores, mask)] * 2
        return mj.nn.balance_loss(routings, segment_ids=segments if is_packed else None)

    batch = np.where(mask[..., None], SCORES, np.nan), mask, segments
    value, gradient = jax.jit(jax.value_and_grad(twice))(*(split(batch, kind) if kind else batch))
    np.testing.assert_allclose(value, 2 * wanted(rows), rtol=1e-5)
    direction = np.random.default_rng(1).standard_normal(SCORES.shape)
    step = 1e-7 * np.repeat(direction, len(rows) // 4, axis=0)
    slope = (wanted(rows + step) - wanted(rows - step)) / 1e-7
    np.testing.assert_allclose((np.asarray(gradient) * direction).sum(), slope, rtol=1e-4)


def test_bad_arguments_are_named():
    routing = routing_of(SCORES, MASK)
    for call, message in [
        (lambda: mj.nn.cross_entropy(X, HEAD.T, LABELS), "x must have shape [..., 50]"),
        (lambda: mj.nn.cross_entropy(X, HEAD, LABELS[0]), "labels must have shape (4, 11)"),
        (lambda: mj.nn.cross_entropy(X, HEAD, SCALES), "labels must be integers"),
        (lambda: mj.nn.cross_entropy(X, HEAD, LABELS, mask=MASK.T), "mask must have shape"),
        (lambda: mj.nn.cross_entropy(X, HEAD, LABELS, chunk_size=0), "chunk_size must be"),
        (lambda: mj.nn.balance_loss(SCORES), "must be a Routing"),
        (lambda: mj.nn.balance_loss(routing_of(None, MASK)), "has no scores"),
        (lambda: mj.nn.balance_loss(routing_of(SCORES[0], MASK[0])), "shape [B, T, K]"),
        (lambda: mj.nn.balance_loss(routing, segment_ids=SEGMENTS.T), "segment_ids must have"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            call()


@pytest.mark.slow
def test_docstring_examples():
    failed, attempted = doctest.testmod(losses)
    assert attempted and not failed
