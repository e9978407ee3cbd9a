"""Training with a multi-token-prediction layer, against plain statements from its logits."""

import functools
import re
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import moe_jax as mj
from moe_jax.models import memory
from tests.models.helpers import copy_of, loaded, relative_error
from tests.parallel.test_sharded_model import mesh_of

LENGTH = 9
# Each text's row, start and end. Some have no token after next, or no next one.
TEXTS = [(0, 0, 9), (1, 0, 4), (1, 4, 6), (1, 6, 9), (2, 2, 7), (3, 0, 1)]
SEGMENTS, MASK = np.zeros((4, LENGTH), np.int32), np.zeros((4, LENGTH), bool)
for _row, _start, _end in TEXTS:
    SEGMENTS[_row, _start:], MASK[_row, _start:_end] = _start * (_row == 1), True
TOKENS = np.where(MASK, np.random.default_rng(0).integers(67, size=MASK.shape), -5).astype(np.int32)
LOSS_MASK = np.broadcast_to(~np.isin(np.arange(LENGTH), [1, 3]), MASK.shape)
PACKED = {"segment_ids": SEGMENTS, "mask": MASK, "loss_mask": LOSS_MASK}


@functools.cache
def new_model(**options):
    """One dense layer, and the extra one with experts."""
    with tempfile.TemporaryDirectory() as parent:
        folder = copy_of("deepseek_v3", Path(parent), num_hidden_layers=1, initializer_range=0.2)
        return mj.init(folder, mtp=True, **options)


@functools.partial(jax.jit, static_argnames="wrt")
def gradients(model, tokens, wrt=nnx.Param, **given):
    def objective(model):
        losses = model.losses(tokens, **given)
        return losses.next_token + 0.3 * losses.mtp, losses

    return nnx.grad(objective, argnums=nnx.DiffState(0, wrt), has_aux=True)(model)


@functools.cache
def one_devices_gradients():
    return gradients(new_model(), TOKENS, **PACKED)


def plain_losses(model):
    """Each text goes in a row of its own."""
    rows = np.array([np.resize(TOKENS[row, start:end], LENGTH) for row, start, end in TEXTS])

    def mean(logits, ahead):
        places = [
            (text, i, TOKENS[row, start + i + ahead])
            for text, (row, start, end) in enumerate(TEXTS)
            for i in range(end - start - ahead)
            if LOSS_MASK[row, start + i + ahead]
        ]
        return -jax.nn.log_softmax(logits)[*np.transpose(places)].mean()

    return mean(model(rows), 1), mean(model.mtp_logits(rows), 2)


def assert_close(actual, wanted):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(wanted), strict=True):
        assert relative_error(ours, theirs) < 1e-4


def test_losses_of_packed_and_padded_texts():
    grads, losses = one_devices_gradients()
    np.testing.assert_allclose(losses[:2], jax.jit(plain_losses)(new_model()), rtol=1e-6)
    assert losses.indexer == 0
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(grads))
    # The layer sees each token that has a successor.
    is_routed = np.asarray(losses.routings[-1].experts >= 0).any(axis=-1)
    assert is_routed.sum(axis=1).tolist() == [8, 6, 4, 0]


def test_texts_too_short_for_a_target_give_zero():
    grads, losses = gradients(new_model(), TOKENS, **PACKED | {"mask": MASK & (np.arange(9) < 2)})
    assert losses.next_token == losses.mtp == 0  # The second token is not to be predicted.
    assert not any(leaf.any() for leaf in jax.tree.leaves(grads))
    one = np.ones((2, 1), np.int32)
    assert jax.eval_shape(new_model().losses, one).mtp.shape == ()


def test_the_layers_bias_moves_only_with_its_routing():
    model = loaded("deepseek_v3", num_layers=2, random_weights=True, mtp=True)
    (routing,) = one_devices_gradients()[1].routings

    def moved(count):
        updated = nnx.clone(model)
        updated.update_bias([routing] * count)
        pairs = zip(model.moe_layers, updated.moe_layers, strict=True)
        return [not np.array_equal(a.router.bias[...], b.router.bias[...]) for a, b in pairs]

    assert (moved(1), moved(2)) == ([True, False], [True, True])
    with pytest.raises(ValueError, match="a Routing for each of 2 layers"):
        moved(3)


def test_loss_alone_leaves_the_layer_out():
    model = new_model()
    assert jax.eval_shape(lambda: model.loss(TOKENS, return_routing=True))[1] == ()
    assert jax.eval_shape(model.expert_loads, TOKENS).shape == (1, 8)


def test_wrong_arguments_are_named():
    model, plain, lens = new_model(), loaded("deepseek_v3"), np.ones(2, int)
    cache, hidden, table = model.init_cache(2, 4, mtp=True), np.ones((2, 24)), lens[:, None]
    for call, message in [
        (lambda: plain.init_cache(2, 4, mtp=True), "no multi-token-prediction layer"),
        (lambda: plain.mtp_step(lens, hidden, cache, table, lens), "pass mtp=True"),
        (lambda: jax.eval_shape(plain.mtp_logits, table), "pass mtp=True"),
        (lambda: model.mtp_step(lens, hidden[:1], cache, table, lens), "shape (2, 24), got (1,"),
        (lambda: model.mtp_step(lens, hidden, cache * 2, table, lens), "cache has 2 layers"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            call()


@pytest.mark.parametrize("page_size", [1, 64])
def test_a_caches_bytes_count_the_padding_of_small_pages(page_size):
    model = loaded("version_2_nsa")
    held = memory.weight_bytes(jax.eval_shape(lambda: model.init_cache(5, page_size)))
    assert memory.cache_bytes(model, 5 * page_size, page_size=page_size) == held


@pytest.mark.slow
def test_remat_and_a_split_batch_change_no_gradient():
    mesh = mesh_of((2, 2), ("data", "expert"), AxisType.Explicit)
    tokens, given = jax.device_put((TOKENS, PACKED), jax.NamedSharding(mesh, jax.P("data")))
    grads, losses = gradients(new_model(mesh=mesh, remat=True), tokens, **given)
    wanted_grads, wanted = one_devices_gradients()
    assert_close((grads, losses[:2]), (wanted_grads, wanted[:2]))


@pytest.mark.slow
def test_a_mesh_that_splits_heads_and_vocabulary():
    model = new_model(mesh=mesh_of((2,), ("expert",), AxisType.Auto))
    (grads, losses), (wanted_grads, wanted) = (
        gradients(model, TOKENS, **PACKED),
        one_devices_gradients(),
    )
    assert_close((grads.mtp.joined, losses[:2]), (wanted_grads.mtp.joined, wanted[:2]))


@pytest.mark.slow
def test_adapters_learn_from_the_layers_loss():
    model = nnx.clone(new_model())
    mj.nn.add_adapters(model, 2, rngs=nnx.Rngs(0))
    grads, _ = gradients(model, TOKENS, wrt=nnx.LoRAParam, **PACKED)
    # With b at zero, its gradient is that of the matrix, seen through a.
    a, whole = model.mtp.block.ffn.up_adapter.a[...], one_devices_gradients()[0].mtp.block.ffn.up
    assert_close(grads.mtp.block.ffn.up_adapter.b, jnp.einsum("eir,eio->ero", a, whole[...]))
