"""The NSA layer, against a dense and masked computation in float64."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from tests.nn.helpers import normal, numpy_init

HIDDEN, HEADS, GROUPS, KEY, VALUE = 12, 4, 2, 6, 5
SIZES = {"block": 4, "stride": 2, "select_block": 6, "num_selected": 5, "window": 7}
LENGTH = 141  # Both tokens and entries take more than one of the plain call's pages.
CLOSE = {"rtol": 0, "atol": 2e-5}

call = jax.jit(lambda layer, x, **options: layer(x, return_blocks=True, **options))


@functools.cache
def make_layer(**changes):
    options = {"num_kv_heads": GROUPS, "head_dim": KEY, "v_dim": VALUE, "max_segments": 4}
    options |= SIZES | changes
    layer = mj.nn.NSA(HIDDEN, HEADS, rngs=nnx.Rngs(0), kernel_init=numpy_init, **options)
    layer.compress_keys.set_value(jnp.asarray(normal(layer.block, GROUPS, seed=1) / 2))
    layer.compress_values.set_value(jnp.asarray(normal(layer.block, GROUPS, seed=2) / 2))
    return layer


def weights_of(layer):
    params = (layer.qkv_gates.kernel, layer.compress_keys, layer.compress_values, layer.out.kernel)
    return [np.asarray(param.get_value(), np.float64) for param in params]


def rotate(x, positions):
    turn = np.exp(1j * positions[:, None, None] * 1e4 ** (-np.arange(0, KEY, 2) / KEY))
    turned = (x[..., : KEY // 2] + 1j * x[..., KEY // 2 :]) * turn
    return np.concatenate([turned.real, turned.imag], axis=-1)


def masked_attention(q, k, v, is_seen):
    """The result and the probabilities. The mask is [T, G or 1, keys]."""
    k, v = k.repeat(HEADS // GROUPS, axis=1), v.repeat(HEADS // GROUPS, axis=1)
    weights = np.exp(np.einsum("tnd,snd->tns", q, k) / KEY**0.5)
    weights *= is_seen.repeat(HEADS // is_seen.shape[1], axis=1)
    weights /= np.maximum(weights.sum(axis=-1, keepdims=True), 1e-300)
    return np.einsum("tns,snv->tnv", weights, v), weights


def select(probabilities, layer):
    """The paper's sum over a block's strides and over the entries that cover each."""
    length, _, entries = probabilities.shape
    by_group = probabilities.reshape(length, GROUPS, HEADS // GROUPS, entries).sum(axis=2)
    a, b = layer.select_block // layer.stride, layer.block // layer.stride
    scores = np.zeros((length, GROUPS, length // layer.select_block + 1))
    for j, m, u in np.ndindex(scores.shape[-1], a, b):
        if 0 <= (entry := a * j + a - 1 - m - u) < entries:
            scores[..., j] += by_group[..., entry]
    blocks = np.full((length, GROUPS, layer.num_selected), -1)
    for t, g in np.ndindex(length, GROUPS):
        own = t // layer.select_block
        others = 1 + np.argsort(-scores[t, g, 1 : max(own - 1, 1)], kind="stable")
        chosen = sorted({0, max(own - 1, 0), own, *others[: layer.num_selected - 3]})
        blocks[t, g, : len(chosen)] = chosen
    return blocks


def dense(layer, x, *, weights=None, positions=None, blocks=None):
    """One sequence's output and blocks. Given `blocks` replace the chosen ones."""
    fused, key_weight, value_weight, out = weights or weights_of(layer)
    t = np.arange(len(x))
    positions = t if positions is None else positions
    ends = np.cumsum([HEADS * KEY, 3 * GROUPS * KEY, 3 * GROUPS * VALUE])
    q, k, v, gates = np.split(x @ fused, ends, axis=1)
    q, k = (rotate(a.reshape(len(x), -1, KEY), positions) for a in (q, k))
    k, v = np.split(k, 3, axis=1), np.split(v.reshape(len(x), -1, VALUE), 3, axis=1)

    spans = np.arange(0, len(x) - layer.block + 1, layer.stride)[:, None] + np.arange(layer.block)
    k[0] = np.einsum("cjgd,jg->cgd", k[0][spans], key_weight)
    v[0] = np.einsum("cjgd,jg->cgd", v[0][spans], value_weight)
    compressed, probabilities = masked_attention(q, k[0], v[0], spans[:, -1] <= t[:, None, None])
    blocks = select(probabilities, layer) if blocks is None else blocks
    age = t[:, None, None] - t
    is_chosen = (blocks[..., None] == t // layer.select_block).any(axis=2)
    branches = {
        "compressed": compressed,
        "selected": masked_attention(q, k[1], v[1], is_chosen & (age >= 0))[0],
        "window": masked_attention(q, k[2], v[2], (age >= 0) & (age < layer.window))[0],
    }
    gates = np.split(1 / (1 + np.exp(-gates[..., None])), 3, axis=1)
    gates = dict(zip(branches, gates, strict=True))
    mixed = sum(gates[name] * branches[name] for name in layer.branches)
    return mixed.reshape(len(x), -1) @ out, blocks


X = normal(2, LENGTH, HIDDEN, seed=3)
COTANGENT = normal(*X.shape, seed=4)


@jax.jit
def with_gradients(layer, x):
    y, pull_back, blocks = jax.vjp(
        lambda layer, x: layer(x, return_blocks=True), layer, x, has_aux=True
    )
    return y, blocks, pull_back(jnp.resize(COTANGENT, y.shape))


@pytest.mark.essential
def test_the_plain_call_equals_the_dense_computation():
    y, blocks, _ = with_gradients(make_layer(), X)
    for row, x in enumerate(X):
        wanted, wanted_blocks = dense(make_layer(), x)
        np.testing.assert_array_equal(blocks[row], wanted_blocks)
        np.testing.assert_allclose(y[row], wanted, **CLOSE)


def test_gradients_equal_finite_differences():
    layer = make_layer()
    _, blocks, (d_layer, d_x) = with_gradients(layer, X)
    blocks, inputs = np.asarray(blocks), [X.astype(np.float64), *weights_of(layer)]

    def loss(which, change):
        x, *weights = (a + change if i == which else a for i, a in enumerate(inputs))
        y = [dense(layer, x[row], weights=weights, blocks=blocks[row])[0] for row in range(len(x))]
        return np.vdot(y, COTANGENT)

    assert len(jax.tree.leaves(nnx.state(layer, nnx.Param))) == len(inputs) - 1
    for which, gradient in enumerate([d_x, *weights_of(d_layer)]):
        change = 1e-6 * normal(*gradient.shape, seed=5).astype(np.float64)
        wanted = (loss(which, change) - loss(which, -change)) / 2
        assert np.vdot(gradient, change) == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize("at", [1, 63, 64, 127, LENGTH - 1])
def test_changing_a_token_never_changes_an_earlier_output(at):
    changed = X.copy()
    changed[0, at] += 10
    before, after = (np.asarray(with_gradients(make_layer(), x)[0]) for x in (X, changed))
    np.testing.assert_array_equal(after[0, :at], before[0, :at])
    np.testing.assert_array_equal(after[1], before[1])
    assert (after[0, at] != before[0, at]).all()


def test_with_enough_blocks_the_selected_branch_is_full_attention():
    layer = make_layer(branches=("selected",), num_selected=24, v_dim=KEY)
    fused, *_, out = weights_of(layer)
    q, kv, _ = np.split(fused, [HEADS * KEY, (HEADS + 6 * GROUPS) * KEY], axis=1)
    kv = kv.reshape(HIDDEN, 2, 3, -1)[:, :, 1].reshape(HIDDEN, -1)
    full = mj.nn.Attention(
        HIDDEN, HEADS, num_kv_heads=GROUPS, head_dim=KEY, rngs=nnx.Rngs(0), kernel_init=numpy_init
    )
    full.qkv.kernel.set_value(np.hstack([q, kv], dtype=np.float32))
    full.out.kernel.set_value(out.astype(np.float32) / 2)
    fused[:, -3 * HEADS :] = 0  # Every gate is a half.
    layer = nnx.clone(layer)
    layer.qkv_gates.kernel.set_value(fused.astype(np.float32))
    y, wanted = jax.jit(lambda layer, full: (layer(X), full(X)))(layer, full)
    np.testing.assert_allclose(y, wanted, **CLOSE)


POSITIONS = np.random.default_rng(6).integers(50, size=X.shape[:2])


def segmented(*rows):
    """Ids alternate, so they come back."""
    ids = np.stack([np.repeat(np.arange(len(lens)) % 2, lens) for lens in rows])
    return call(make_layer(), X, segment_ids=ids, positions=POSITIONS)


@pytest.mark.parametrize(
    "rows", [([1, 65, 3, 72], [133, 8]), ([141], [4, 4, 4, 129]), ([65, 1, 65, 10],) * 2]
)
def test_each_segment_equals_its_own_run(rows):
    y, blocks = map(np.asarray, segmented(*rows))
    for row, lens in enumerate(rows):
        for part in np.split(np.arange(LENGTH), np.cumsum(lens[:-1], dtype=int)):
            wanted = dense(make_layer(), X[row, part], positions=POSITIONS[row, part])
            np.testing.assert_allclose(y[row, part], wanted[0], **CLOSE)
            np.testing.assert_array_equal(blocks[row, part], wanted[1])


def test_too_many_segments_are_refused_or_give_nan():
    y = np.asarray(segmented([1, 1, 1, 1, 137], [141])[0])
    assert np.isnan(y[0]).all()
    np.testing.assert_allclose(y[1], dense(make_layer(), X[1], positions=POSITIONS[1])[0], **CLOSE)
    with pytest.raises(ValueError, match=r"141 runs .* max_segments=4"):
        jax.eval_shape(lambda: make_layer()(X, segment_ids=np.arange(LENGTH)))


PAGE = 9  # Neither block size nor the stride divides it.
TABLE = np.random.default_rng(7).permutation(48).reshape(3, 16).astype(np.int32)


@functools.partial(jax.jit, donate_argnums=2)
def step(layer, x, cache, kv_lens, q_lens):
    return layer.step(x, cache, TABLE, kv_lens, q_lens=q_lens, return_blocks=True)


@pytest.mark.parametrize(
    "chunks",
    [
        pytest.param([(50, 0, 3), (1, 0, 70), (0, 0, 1), (61, 0, 17)], id="chunked prefill"),
        pytest.param([(100, 0, 50)], id="prefill"),
        pytest.param([], id="decode only"),
    ],
)
def test_steps_equal_the_plain_call(chunks):
    """Two sequences and an empty one between them: first the chunks, then token by token."""
    layer, sequences = make_layer(), (X[0], X[0, :0], X[1])
    cache = jax.tree.map(
        lambda a: jnp.asarray(np.full(a.shape, np.nan, a.dtype)), layer.init_cache(50, PAGE)
    )
    wanted, wanted_blocks = map(np.asarray, with_gradients(layer, X)[:2])
    lens = np.zeros(3, np.int32)

    def advance(cache, counts, size=None):
        first, last = (slice(lens[i], lens[i] + counts[i]) for i in (0, 2))
        lens[:] += counts
        rows = np.arange(sum(counts)) if size else [0, 2]
        x = np.full((size or len(sequences), HIDDEN), np.nan, np.float32)
        x[rows] = np.concatenate([X[0, first], X[1, last]])
        y, cache, blocks = step(layer, x, cache, lens.copy(), np.array(counts) if size else None)
        np.testing.assert_allclose(
            np.asarray(y)[rows], np.concatenate([wanted[0, first], wanted[1, last]]), **CLOSE
        )
        np.testing.assert_array_equal(
            np.asarray(blocks)[rows],
            np.concatenate([wanted_blocks[0, first], wanted_blocks[1, last]]),
        )
        return cache

    for counts in chunks:
        cache = advance(cache, counts, size=150)
    while lens.max() < LENGTH:
        cache = advance(cache, (1, 0, 1))


def test_bfloat16_stays_close():
    layer = make_layer(dtype=jnp.bfloat16)
    y, blocks = call(layer, X[:1])
    assert y.dtype == jnp.bfloat16
    wanted = dense(layer, X[0], blocks=np.asarray(blocks)[0])[0]  # Rounding may break near ties.
    assert np.linalg.norm(np.asarray(y, np.float64)[0] - wanted) < 0.02 * np.linalg.norm(wanted)


def test_a_tpus_padded_cache_gives_the_same_and_is_not_copied():
    layer = make_layer(dtype=jnp.bfloat16)
    chip = jax.sharding.AbstractDevice("TPU v6 lite", 1, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        shapes = jax.eval_shape(lambda: layer.init_cache(512, 12))
    assert shapes.compressed.keys.shape == shapes.compressed.values.shape == (1024, 6, GROUPS, 128)
    cache = jax.tree.map(lambda a: jax.device_put(np.zeros(a.shape, a.dtype)), shapes)
    sizes = [leaf.nbytes for leaf in jax.tree.leaves(cache)]
    lens = np.array([1, 0, 0], np.int32)
    compiled = step.lower(layer, X[0, :3], cache, lens, None).compile()
    assert compiled.memory_analysis().alias_size_in_bytes == sum(sizes)
    assert compiled.memory_analysis().temp_size_in_bytes < min(sizes)

    y = np.zeros((30, HIDDEN))  # Every block is selected, so rounding cannot change the choice.
    for t in range(len(y)):
        out, cache, _ = compiled(layer, X[0, t : t + 3], cache, lens * (t + 1), None)
        y[t] = np.asarray(out)[0]
    wanted = dense(layer, X[0, : len(y)])[0]
    assert np.linalg.norm(y - wanted) < 0.02 * np.linalg.norm(wanted)


@pytest.mark.lengthy
def test_memory_is_linear_in_the_length():
    """Forward and backward take under 4 KB a token, where one score per block would take 11 KB."""
    x = jax.ShapeDtypeStruct((1, 2**14, HIDDEN), np.float32)
    gradient = jax.jit(jax.grad(lambda layer, x: jnp.square(layer(x)).sum(), argnums=(0, 1)))
    memory = gradient.lower(make_layer(), x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4096 * x.shape[1]


def test_rows_may_be_split_along_explicit_axes():
    layer, ids = make_layer(), np.arange(LENGTH) // np.array([[50], [200]])
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu"))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))
    y, blocks = call(layer, x, segment_ids=ids)
    assert y.sharding.spec[0] == blocks.sharding.spec[0] == "data"
    np.testing.assert_allclose(np.asarray(y)[0, :50], dense(layer, X[0, :50])[0], **CLOSE)
    np.testing.assert_allclose(np.asarray(y)[1], dense(layer, X[1])[0], **CLOSE)

    decode = jax.jit(lambda x: layer.step(x[:, 0], layer.init_cache(50, PAGE), TABLE[:2], [3, 9]))
    assert decode.trace(x).out_info[0].shape == (2, HIDDEN)


def test_a_step_may_have_no_tokens():
    layer, lens = make_layer(), np.zeros(3, np.int32)
    y, _, blocks = jax.eval_shape(step, layer, X[0, :0], layer.init_cache(50, PAGE), lens, lens)
    assert (y.shape, blocks.shape) == ((0, HIDDEN), (0, GROUPS, 5))


@pytest.mark.parametrize("shape", [(1, 1), (0, 3), (2, 0)])
def test_inputs_too_short_to_compress(shape):
    x = normal(*shape, HIDDEN)
    y, blocks = call(make_layer(), x)
    assert (y.shape, blocks.shape) == (x.shape, (*shape, GROUPS, 5))
    if x.size:
        np.testing.assert_allclose(y[0], dense(make_layer(), x[0])[0], **CLOSE)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stride": 8}, "stride=8 must divide block=4"),
        ({"select_block": 7}, "stride=2 must divide select_block=7"),
        ({"num_selected": 2}, "num_selected must be at least 3"),
        ({"window": 0}, "window must be a positive integer"),
        ({"block": 4.0}, "block must be a positive integer"),
        ({"v_dim": 0}, "v_dim must be a positive integer"),
        ({"max_segments": 0}, "max_segments must be a positive integer"),
        ({"num_kv_heads": 3}, "num_kv_heads=3 must divide num_heads=4"),
        ({"head_dim": 5}, "rotary width must be even"),
        ({"branches": ()}, "branches must hold one or more of"),
        ({"branches": "window"}, "branches must hold one or more of"),
    ],
)
def test_bad_sizes_are_refused(changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        make_layer(**changes)


def test_bad_inputs_are_refused():
    layer = make_layer()
    with pytest.raises(ValueError, match=re.escape("x must have shape [B, T, 12]")):
        layer(X[0])
    with pytest.raises(ValueError, match=re.escape("segment_ids must have shape (2, 141)")):
        jax.eval_shape(lambda: layer(X, segment_ids=np.zeros(5, int)))
    with pytest.raises(ValueError, match="each sequence takes one token"):
        layer.step(X[0], layer.init_cache(50, PAGE), TABLE, np.ones(3, int))


def test_its_ops_take_the_layers_implementation():
    layer, lens = make_layer(implementation="reference"), np.ones(3, np.int32)
    cache = jax.eval_shape(lambda: layer.init_cache(50, PAGE))
    choices = mj.explain(call, layer, X) + mj.explain(step, layer, X[0, :3], cache, lens, None)
    taken = {(c.op, c.implementation) for c in choices if "nsa" in c.op or "paged" in c.op}
    assert len(taken) == 4 and {implementation for _, implementation in taken} == {"reference"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_partitioned_initializer_splits_the_matrices(kind):
    sizes = {"num_kv_heads": GROUPS, "head_dim": KEY, "v_dim": VALUE, **SIZES}
    init, x = nnx.with_partitioning(numpy_init, (None, "model")), X[:, :30]
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (kind,), devices=jax.devices("cpu")[:2])):
        make = functools.partial(mj.nn.NSA, HIDDEN, HEADS, **sizes, kernel_init=init)
        layer = jax.jit(lambda: make(rngs=nnx.Rngs(0)))()
        assert layer.qkv_gates.kernel[...].sharding.spec == jax.P(None, "model")
        assert layer.compress_keys[...].sharding.is_fully_replicated
        y, _ = call(layer, x)
    np.testing.assert_allclose(np.asarray(y)[0], dense(layer, x[0])[0], **CLOSE)
