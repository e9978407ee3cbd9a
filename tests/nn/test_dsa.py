"""MLA with an indexer, against a float64 statement that masks dense attention."""

import functools
import re

import chex
import jax
import numpy as np
import pytest
from flax import nnx
from jax import P
from jax.sharding import AxisType

import moe_jax as mj
from moe_jax.nn.basic import Frozen
from moe_jax.ops.core.choice import interpreting
from tests.models.helpers import loaded
from tests.nn.helpers import normal, numpy_init

HIDDEN, HEADS, Q_RANK, LATENT, NOPE, ROPE, VALUE = 16, 3, 8, 7, 5, 4, 6
TOP_K, INDEX_HEADS, INDEX_DIM = 6, 4, 10
INDEXER = mj.nn.Indexer(TOP_K, INDEX_HEADS, INDEX_DIM)
LENGTH = 67  # Two tiles of the loss, the second not full.
X = normal(2, LENGTH, HIDDEN)
COUNTING, ONE_SEGMENT = np.tile(np.arange(LENGTH), (2, 1)), np.zeros((2, LENGTH), int)
SEGMENTS = np.random.default_rng(1).choice(
    [-(2**31), -1, 0, 9], (2, LENGTH), p=[0.05, 0.15, 0.5, 0.3]
)
CLOSE = {"atol": 2e-5, "rtol": 2e-5}


def new_layer(indexer=INDEXER, **options):
    sizes = {"q_rank": Q_RANK, "kv_rank": LATENT, "nope_dim": NOPE, "rope_dim": ROPE}
    options = {"kernel_init": numpy_init, "v_dim": VALUE, **sizes, **options}
    return mj.nn.MLA(HIDDEN, HEADS, indexer=indexer, rngs=nnx.Rngs(0), **options)


@functools.cache
def make_layer(indexer=INDEXER, **options):
    """Every weight is random, and the same with and without the indexer."""

    def random(path, leaf):
        seed = sum(jax.tree_util.keystr(path).encode())
        values = normal(*leaf.shape, seed=seed)
        values = 1 + values / 3 if leaf.ndim == 1 else values / leaf.shape[-2] ** 0.5
        return values.astype(leaf.dtype)

    return jax.tree.map_with_path(random, jax.eval_shape(lambda: new_layer(indexer, **options)))


def rotated(x, positions, is_interleaved):
    pairs = np.arange(ROPE // 2)
    first, second = (2 * pairs, 2 * pairs + 1) if is_interleaved else (pairs, pairs + ROPE // 2)
    turns = np.exp(1j * positions[:, None, None] * 1e4 ** (-2 * pairs / ROPE))
    x, turned = x.copy(), (x[..., first] + 1j * x[..., second]) * turns
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def normed(x, scale):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * scale


def softmax(logits, is_read):
    weights = np.where(is_read, np.exp(logits - logits.max(-1, keepdims=True)), 0)
    return weights / weights.sum(-1, keepdims=True)


def statement(layer, x, positions=None, indices=None, top_k=TOP_K):
    """One document's output, indices and loss."""

    def weight(path):
        return np.asarray(functools.reduce(getattr, path.split("."), layer)[...], np.float64)

    x, tokens = np.float64(x), np.arange(len(x))
    positions, is_past = tokens if positions is None else positions, tokens <= tokens[:, None]
    c, latent, k_rope = np.split(x @ weight("q_kv.kernel"), [Q_RANK, Q_RANK + LATENT], axis=1)
    c, latent = normed(c, weight("q_norm.scale")), normed(latent, weight("kv_norm.scale"))

    index_q = (c @ weight("indexer.q.kernel")).reshape(len(x), INDEX_HEADS, INDEX_DIM)
    index_k = (x @ weight("indexer.k.kernel"))[:, None]
    index_k = normed(index_k - index_k.mean(-1, keepdims=True), weight("indexer.k_norm.scale"))
    pairing = layer.indexer.settings.rope_interleaved
    index_k = rotated(index_k + weight("indexer.k_bias"), positions, pairing)[:, 0]
    dots = np.maximum(rotated(index_q, positions, pairing) @ index_k.T, 0)
    scores = np.einsum("tj,tjs->ts", x @ weight("indexer.head_weights.kernel"), dots)
    scores /= (INDEX_HEADS * INDEX_DIM) ** 0.5
    if indices is None:
        indices = np.full((len(x), top_k), -1)
        for t in tokens:
            best = np.sort(np.argsort(-scores[t, : t + 1], kind="stable")[:top_k])
            indices[t, : len(best)] = best
    is_read = is_past & (indices[:, :, None] == tokens).any(axis=1)

    q_nope, q_rope = np.split((c @ weight("q_up.kernel")).reshape(len(x), HEADS, -1), [NOPE], -1)
    q_rope, k_rope = rotated(q_rope, positions, True), rotated(k_rope[:, None], positions, True)
    logits = q_nope.swapaxes(0, 1) @ weight("w_uk") @ latent.T
    logits += q_rope.swapaxes(0, 1) @ k_rope[:, 0].T
    attention = softmax(logits / (NOPE + ROPE) ** 0.5, is_read)
    y = np.hstack(attention @ latent @ weight("w_uv")) @ weight("out.kernel")
    p, given = (np.where(is_read, a, 1) for a in (attention.mean(0), softmax(scores, is_read)))
    return y, indices, (p * np.log(p / given)).sum(-1)


def attend_with_gradients(layer, x, positions, segment_ids, dense=False):
    """Also the gradients, by the layer and by x, of a loss on the output and of the indexer's."""

    def run(layer, x):
        given = {"positions": positions, "segment_ids": segment_ids, "dense": dense}
        attended = layer.attend(x, with_loss=True, **given)
        return (attended.out, attended.indexer_loss), attended

    (out, loss), pull_back, attended = jax.vjp(run, layer, x, has_aux=True)
    return attended, pull_back((x, 0 * loss)), pull_back((0 * out, 0 * loss + x[..., 0]))


trained = jax.jit(attend_with_gradients, static_argnames="dense")
attend = jax.jit(mj.nn.MLA.attend, static_argnames=["dense", "with_loss"])


@functools.cache
def plain():
    return jax.device_get(trained(make_layer(), X, COUNTING, ONE_SEGMENT))


def assert_documents_equal_the_statement(attended, layer, x, positions, segment_ids, top_k=TOP_K):
    y, indices, loss = jax.device_get(attended)
    for row, ids in enumerate(segment_ids):
        for own in (np.flatnonzero(ids == id) for id in np.unique(ids)):
            wanted = statement(layer, x[row, own], positions[row, own], top_k=top_k)
            np.testing.assert_allclose(y[row, own], wanted[0], **CLOSE)
            np.testing.assert_allclose(loss[row, own], wanted[2], **CLOSE)
            if indices is not None:
                in_row = np.where(wanted[1] < 0, -1, own[wanted[1]])
                np.testing.assert_array_equal(indices[row, own], in_row)


@pytest.mark.parametrize(
    ("positions", "segment_ids"),
    [(COUNTING, ONE_SEGMENT), (COUNTING * 7 % 40, ONE_SEGMENT), (COUNTING, SEGMENTS)],
    ids=["plain", "positions", "segments"],
)
def test_the_plain_call_equals_the_statement(positions, segment_ids):
    given = (make_layer(), X, positions, segment_ids)
    attended, *gradients = trained(*given)
    assert attended.indices.shape == (2, LENGTH, TOP_K)
    assert_documents_equal_the_statement(attended, *given)
    chex.assert_tree_all_finite(jax.device_get(gradients))


def assert_gradients_equal_differences(gradients, of_statement, layer, is_indexers):
    """Those of one part of the layer; the rest must be zero."""
    leaves, tree = jax.tree.flatten(layer)
    for i, (path, gradient) in enumerate(jax.tree.leaves_with_path(jax.device_get(gradients))):
        if ("indexer" in jax.tree_util.keystr(path)) != is_indexers:
            assert not gradient.any(), path
            continue
        step = 1e-7 * np.float64(normal(*gradient.shape))
        ahead, behind = (
            of_statement(tree.unflatten([*leaves[:i], leaves[i] + d, *leaves[i + 1 :]]))
            for d in (step, -step)
        )
        assert np.vdot(gradient, step) == pytest.approx((ahead - behind) / 2, rel=1e-3), path


def test_each_loss_trains_only_its_own_part():
    attended, (of_output, _), (of_kl, of_x) = plain()

    def total(layer, result, weights):
        rows = (statement(layer, x, indices=i) for x, i in zip(X, attended.indices, strict=True))
        return np.vdot([row[result] for row in rows], weights)

    assert_gradients_equal_differences(of_output, lambda m: total(m, 0, X), make_layer(), False)
    assert_gradients_equal_differences(of_kl, lambda m: total(m, 2, X[..., 0]), make_layer(), True)
    assert not of_x.any()


def test_the_warm_up_is_dense_and_its_loss_covers_every_token_seen():
    """Two bands of tiles, boolean ids, and the other pairing of the rotated features."""
    layer = make_layer(mj.nn.Indexer(TOP_K, INDEX_HEADS, INDEX_DIM, rope_interleaved=True))
    x, positions = normal(1, 259, HIDDEN), np.arange(259)[None]
    ids = positions % 5 < 3

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def gradients(layer):
        attended = layer.attend(x, segment_ids=ids, dense=True, with_loss=True)
        return attended.indexer_loss.sum(where=ids), attended

    of_kl, attended = gradients(layer)
    assert attended.indices is None
    assert_documents_equal_the_statement(attended, layer, x, positions, ids, top_k=259)

    def total(layer):
        return statement(layer, x[ids], positions[ids], top_k=ids.sum())[2].sum()

    assert_gradients_equal_differences(of_kl, total, layer, True)


def test_up_to_top_k_it_is_exactly_the_dense_layer():
    both = jax.jit(lambda *layers: [layer(X[:, :TOP_K]) for layer in layers])
    np.testing.assert_array_equal(*both(make_layer(), make_layer(None)))


def test_a_layer_without_an_indexer_reads_only_the_given_tokens_that_it_may_see():
    indices = np.random.default_rng(2).integers(-3, LENGTH + 3, size=(2, LENGTH, 9))
    indices[..., 4] = COUNTING
    y, _, loss = attend(make_layer(None), X, segment_ids=SEGMENTS, indices=indices, with_loss=True)
    assert loss is None
    for row, id in [(0, 0), (1, 9), (1, -1)]:
        own = np.flatnonzero(SEGMENTS[row] == id)
        in_document = np.where(
            np.isin(indices[row, own], own), own.searchsorted(indices[row, own]), -1
        )
        wanted = statement(make_layer(), X[row, own], own, in_document)[0]
        np.testing.assert_allclose(np.asarray(y)[row, own], wanted, **CLOSE)


def test_nan_stays_in_its_document():
    clean, (_, clean_gradient), _ = jax.device_get(trained(make_layer(), X, COUNTING, SEGMENTS))
    x, is_near = X.copy(), SEGMENTS[:, :1] == SEGMENTS
    x[0, 0], x[1, 40] = np.nan, np.inf
    is_near[1] = SEGMENTS[1] == SEGMENTS[1, 40]
    is_spoiled = is_near & (COUNTING >= [[0], [40]])
    attended, (_, gradient), _ = jax.device_get(trained(make_layer(), x, COUNTING, SEGMENTS))
    np.testing.assert_array_equal(attended.out, np.where(is_spoiled[..., None], np.nan, clean.out))
    np.testing.assert_array_equal(attended[2], np.where(is_spoiled, np.nan, clean.indexer_loss))
    np.testing.assert_array_equal(gradient[~is_near], clean_gradient[~is_near])


PAGE = 5
TABLE = np.random.default_rng(3).permutation(42).reshape(3, 14)


@jax.jit
def step(layer, x, cache, kv_lens, q_lens):
    return layer.step(x, cache, TABLE, kv_lens, q_lens=q_lens)


def stepped(layer, cache, chunks, x=X):
    """Two sequences with an empty one between them: first the chunks, then token by token."""
    y, lens = np.zeros(x.shape, np.float32), np.zeros(3, np.int32)
    for counts in [*chunks, *[None] * (LENGTH - sum(chunk[0] for chunk in chunks))]:
        is_new = (lens[::2, None] <= COUNTING) & ((lens[::2] + (counts or 1))[:, None] > COUNTING)
        lens[::2] += counts or 1
        rows = np.arange(is_new.sum()) if counts else [0, 2]
        packed = np.full((80 if counts else 3, HIDDEN), np.nan, np.float32)
        packed[rows] = x[is_new]
        q_lens = np.array([counts[0], 0, counts[1]]) if counts else None
        out, cache = step(layer, packed, cache, lens.copy(), q_lens)
        y[is_new] = np.asarray(out)[rows]
    return y


def cache_of_nan(layer, **options):
    shapes = jax.eval_shape(lambda: layer.init_cache(42, PAGE, **options))
    return jax.tree.map(lambda a: np.full(a.shape, a.dtype == "int8" or np.nan, a.dtype), shapes)


CHUNKS = [(3, 31), (40, 1), (17, 28)]


@pytest.mark.optimized
def test_steps_equal_the_plain_call_and_have_the_same_bits_however_they_are_cut():
    layer = make_layer()
    chunked, decoded = (stepped(layer, cache_of_nan(layer), chunks) for chunks in (CHUNKS, []))
    np.testing.assert_allclose(chunked, plain()[0].out, **CLOSE)
    if jax.default_backend() == "cpu":
        np.testing.assert_array_equal(chunked, decoded)


def test_nan_stays_in_its_sequence_and_a_damaged_indexer_shows():
    layer, x = nnx.clone(make_layer()), X.copy()
    x[0, 20] = np.nan
    is_nan = np.isnan(stepped(layer, cache_of_nan(layer), CHUNKS, x)).any(axis=-1)
    np.testing.assert_array_equal(is_nan, COUNTING >= [[20], [LENGTH]])
    layer.indexer.k_bias.set_value(np.full(INDEX_DIM, np.nan, np.float32))
    assert np.isnan(stepped(layer, cache_of_nan(layer), CHUNKS)).all()
    assert np.isnan(trained(layer, X, COUNTING, ONE_SEGMENT)[0].out).all()


def relative_error(actual, wanted):
    return np.linalg.norm(np.float64(actual) - wanted) / np.linalg.norm(wanted)


def test_an_int8_cache_with_a_tpus_padding_changes_no_choice():
    layer, chip = make_layer(), jax.sharding.AbstractDevice("TPU v6 lite", 1, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        cache = cache_of_nan(layer, quantize="int8")
    assert (cache.index_keys.shape, cache.index_keys.dtype) == ((42, PAGE, 128), np.float32)
    y = stepped(layer, cache, [(30, 30), (37, 37)])
    np.testing.assert_allclose(y, plain()[0].out, atol=0.03)


@pytest.mark.lengthy
@pytest.mark.parametrize("kind", ["bfloat16", "float16", "int8"])
def test_narrow_weights_stay_close(kind):
    """Rounding may break near ties, so the statement reads what the layer chose."""
    layer = exact = make_layer(param_dtype="float32" if kind == "int8" else kind)
    if kind == "int8":
        layer, quantized = nnx.clone(exact), jax.jit(lambda w: mj.quantize(w, kind, axis=0))
        for linear in (layer.q_kv, layer.q_up, layer.out, layer.indexer.q, layer.indexer.k):
            linear.kernel = Frozen(quantized(linear.kernel[...]))
    y, indices, loss = jax.device_get(attend(layer, X, with_loss=True))
    assert (y.dtype, loss.dtype) == (layer.dtype, np.float32)
    wanted, _, wanted_loss = statement(exact, X[0], indices=indices[0])
    assert max(relative_error(y[0], wanted), relative_error(loss[0], wanted_loss)) < 0.03
    assert (indices[0] == statement(exact, X[0])[1]).all(axis=-1).mean() > 0.8
    errors = np.abs(stepped(layer, cache_of_nan(layer), [(30, 30), (37, 37)]) - np.float32(y))
    assert (errors.max(axis=-1) < 0.05).mean() > 0.95


@pytest.mark.lengthy
@pytest.mark.parametrize("dense", [pytest.param(True, marks=pytest.mark.slow), False])
def test_memory_is_linear_in_the_length(dense):
    """Under 16 KB a token, where one score for each query and key would take 64 KB."""

    def total(layer, x):
        attended = layer.attend(x, dense=dense, with_loss=True)
        return attended.out.sum() + attended.indexer_loss.sum()

    x = jax.ShapeDtypeStruct((1, 2**14, HIDDEN), np.float32)
    memory = jax.jit(jax.value_and_grad(total)).lower(make_layer(), x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**14 * x.shape[1]


def mesh_of(kind):
    return jax.make_mesh((2,), ("devices",), (kind,), devices=jax.devices("cpu"))


@pytest.mark.lengthy
def test_a_batch_on_explicit_axes():
    x = jax.device_put(X, jax.NamedSharding(mesh_of(AxisType.Explicit), P("devices")))
    results = trained(make_layer(), x, COUNTING, ONE_SEGMENT)
    assert {result.sharding.spec[0] for result in results[0]} == {"devices"}
    chex.assert_trees_all_close(jax.device_get(results), plain(), atol=1e-4, rtol=1e-4)
    decode = jax.jit(lambda x, cache: make_layer().step(x[:, 0], cache, TABLE[:2], [3, 9])[0])
    assert decode.trace(x, cache_of_nan(make_layer())).out_info.shape == (2, HIDDEN)


@pytest.mark.slow
def test_a_batch_on_automatic_axes():
    x = jax.device_put(X, jax.NamedSharding(mesh_of(AxisType.Auto), P("devices")))
    attended = attend(make_layer(), x, with_loss=True)
    chex.assert_trees_all_close(jax.device_get(attended), plain()[0], **CLOSE)


@pytest.mark.slow
def test_with_partitioning():
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        init = nnx.with_partitioning(numpy_init, (None, "devices"))
        layer = jax.jit(lambda: new_layer(kv_rank=8, nope_dim=4, kernel_init=init))()
        assert layer.indexer.q.kernel[...].sharding.spec == P(None, "devices")
        actual = jax.device_get(attend(layer, X, segment_ids=SEGMENTS, with_loss=True))
        whole = jax.device_get(layer)
    wanted = attend(whole, X, segment_ids=SEGMENTS, with_loss=True)
    chex.assert_trees_all_close(actual, jax.device_get(wanted), **CLOSE)


def test_the_loss_of_a_model_whose_heads_are_split_unevenly():
    tokens = np.arange(24).reshape(2, 12)
    loss = jax.jit(lambda model: model.losses(tokens).indexer)
    whole = loaded("deepseek_v32", num_layers=1)
    split = loaded("deepseek_v32", num_layers=1, mesh=mesh_of(AxisType.Explicit))
    assert [model.blocks[0].attention.num_heads for model in (whole, split)] == [3, 2]
    assert float(loss(split)) == pytest.approx(float(loss(whole)), rel=1e-5)


def test_every_op_takes_the_layers_implementation_and_64_bit_mode_changes_no_dtype():
    layer, lens = make_layer(implementation="xla"), np.ones(3, np.int32)

    def both(layer, cache):
        attended = layer.attend(X, segment_ids=SEGMENTS, with_loss=True)
        return attended, layer.step(X[0, :3], cache, TABLE, lens)

    with jax.enable_x64(True):
        choices = mj.explain(both, layer, cache_of_nan(layer))
        results = jax.eval_shape(both, layer, cache_of_nan(layer))
    assert {choice.implementation for choice in choices} == {"xla"}
    assert {"choose_tokens", "mla_selected_attention"} < {choice.op for choice in choices}
    assert {leaf.dtype.name for leaf in jax.tree.leaves(results)} == {"float32", "int32"}


@pytest.mark.pallas
def test_hoppers_kernels_are_not_asked_for_the_float32_products():
    options = {"q_rank": 128, "param_dtype": "bfloat16", "implementation": "pallas"}
    layer = jax.eval_shape(
        lambda: mj.nn.MLA(128, 1, indexer=mj.nn.Indexer(4, 2), rngs=nnx.Rngs(0), **options)
    )
    x = np.zeros((8, 128), layer.dtype)
    with interpreting("hopper"):
        choices = mj.explain(lambda indexer: indexer(x, x, np.arange(8)), layer.indexer)
    assert "pallas" in {choice.implementation for choice in choices}


def test_the_indexer_gets_no_adapters():
    def adapted():
        mj.nn.add_adapters(layer := new_layer(), 2, dense=True, rngs=nnx.Rngs(0))
        return nnx.state(layer, nnx.LoRAParam)

    assert set(jax.eval_shape(adapted)) == {"q_kv", "q_up", "out"}


def with_cache_of(layer, other):
    return layer.step(X[0, :1], other.init_cache(1, PAGE), [[0]], [1])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: mj.nn.Indexer(top_k=0), "top_k must be a positive integer, got 0"),
        (lambda: new_layer(indexer=True), "indexer must be an Indexer, got bool"),
        (lambda: new_layer(q_rank=None), "needs q_rank"),
        (lambda: new_layer(mj.nn.Indexer(head_dim=2)), "head_dim=2 is less than rope_dim=4"),
        (lambda: make_layer(None).attend(X, indices=X), "indices must be integers, got float32"),
        (lambda: make_layer(None).attend(X, indices=COUNTING), "indices must have shape [B, T, K]"),
        (lambda: make_layer().attend(X, segment_ids=X[..., 0]), "segment_ids must be integers"),
        (lambda: with_cache_of(make_layer(), make_layer(None)), "made for a layer without one"),
        (lambda: with_cache_of(make_layer(None), make_layer()), "this layer has no indexer"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jax.eval_shape(mistake)
