import dataclasses
import doctest
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.parallel import (
    Inbox,
    Schedule,
    batch_async,
    batch_polled,
    batch_scheduled,
    batching,
)
from tests.ops.harness import Runner

A, M, BS, S, H, E = 3, 4, 2, 5, 12, 6
INT32_MAX = 2**31 - 1
MASKS = [-1, E, 1_000_000, INT32_MAX, -INT32_MAX - 1]
ORIGIN = ("session_ids", "micro_batch_ids", "token_ids", "expert_offsets")
# Signalling and quiet NaNs with payloads, infinity, -0 and subnormals, in each float format.
ODD_BITS = {
    "float16": [0x7C01, 0xFE55, 0x7C00, 0x8000, 0x0001, 0x83FF],
    "bfloat16": [0x7F81, 0xFFD5, 0x7F80, 0x8000, 0x0001, 0x807F],
    "float32": [0x7F800001, 0xFFC12345, 0x7F800000, 0x80000000, 0x00000001, 0x807FFFFF],
}
BATCHERS = {"polled": batch_polled, "async": batch_async, "scheduled": batch_scheduled}


def bits(x):
    x = np.asarray(x)
    return x.view(f"u{x.itemsize}")


def random_bits(rng, shape, dtype):
    size = jnp.dtype(dtype).itemsize
    values = rng.integers(0, 256**size, shape, f"u{size}")
    if odd := ODD_BITS.get(dtype):
        values = np.where(rng.random(shape) < 0.5, rng.choice(odd, shape), values)
    return values.astype(f"u{size}").view(jnp.dtype(dtype))


def random_ids(rng, shape, limit):
    ids = rng.integers(0, limit, shape)
    return np.int32(np.where(rng.random(shape) < 0.2, rng.choice(MASKS, shape), ids))


def random_inbox(rng, dtype="float32", group_size=None, **fields):
    tokens = random_bits(rng, (A, M, BS, S, H), dtype)
    if dtype == "int8":
        scales = random_bits(rng, (A, M, BS, S, -(-H // (group_size or H))), "float32")
        tokens = mj.QArray(tokens, scales, "int8", -1, group_size)
    inbox = Inbox(
        tokens,
        ready=rng.random((A, M)) < rng.choice([0.1, 0.5, 0.9, 1]),
        layer_ids=random_ids(rng, (A, M), 2),
        expert_ids=random_ids(rng, (A, M, BS, S), rng.integers(1, E + 1)),
        polling_index=np.int32(rng.integers(M)),
    )
    return dataclasses.replace(inbox, **fields)


def random_schedule(rng):
    return Schedule(
        random_ids(rng, A, A),
        random_ids(rng, A, M),
        random_ids(rng, A, 2),
        random_ids(rng, (A, BS, S), E),
        np.int32(rng.integers(A + 1)),
    )


def model(mode, inbox, schedule=None):
    """The (session, micro-batch, layer, ids) that are taken, and the inbox afterwards."""
    if mode == "scheduled":
        *columns, out_num = vars(schedule).values()
        rows = list(zip(*columns, strict=True))[:out_num]
        return [row for row in rows if 0 <= row[0] < A and 0 <= row[1] < M], inbox
    turns = [(int(inbox.polling_index) + step) % M for step in range(M)]
    if mode == "polled":
        found = [m for m in turns[:1] if inbox.ready[:, m].all()]
    else:
        found = [m for m in turns if inbox.ready[:, m].any()]
    if not found:
        return [], inbox
    m = found[0]
    sessions = np.flatnonzero(inbox.ready[:, m])
    ready, ids = inbox.ready.copy(), inbox.expert_ids.copy()
    ready[sessions, m], ids[sessions, m] = 0, INT32_MAX
    taken = [(a, m, inbox.layer_ids[a, m], inbox.expert_ids[a, m]) for a in sessions]
    return taken, Inbox(inbox.tokens, ready, inbox.layer_ids, ids, np.int32((m + 1) % M))


def assert_batch(batch, tokens, taken, num_layers):
    per_layer, slots = E // num_layers, []
    for (a, m, layer, ids), token, slot in itertools.product(taken, range(BS), range(S)):
        layer = layer if num_layers > 1 else 0
        if 0 <= layer < num_layers and 0 <= ids[token, slot] < per_layer:
            slots.append((layer * per_layer + ids[token, slot], a, m, token, slot))
    experts, *origin = np.int32(sorted(slots, key=lambda slot: slot[0])).reshape(-1, 5).T

    def assert_padded(actual, expected, length=A * BS * S):
        padding = np.zeros((length - len(expected), *expected.shape[1:]), expected.dtype)
        assert actual.dtype == expected.dtype
        np.testing.assert_array_equal(bits(actual), bits(np.concatenate([expected, padding])))

    jax.tree.map(lambda rows, x: assert_padded(rows, x[tuple(origin)]), batch.rows, tokens)
    for name, expected in zip(ORIGIN, origin, strict=True):
        assert_padded(getattr(batch, name), expected)
    assert_padded(batch.group_list, np.int32(np.unique(experts, return_counts=True)).T, E)
    np.testing.assert_array_equal(batch.group_sizes, np.bincount(experts, minlength=E))
    assert (batch.actual_token_num, batch.ready) == (len(experts), bool(taken))


@functools.cache
def jitted(mode, num_layers, implementation):
    options = {"num_experts": E, "num_layers": num_layers, "implementation": implementation}
    return jax.jit(functools.partial(BATCHERS[mode], **options))


def check(mode, inbox, schedule=None, num_layers=1, implementation=None):
    arguments = (inbox, schedule) if mode == "scheduled" else (inbox,)
    batch, after = jax.device_get(jitted(mode, num_layers, implementation)(*arguments))
    taken, expected = model(mode, inbox, schedule)
    assert_batch(batch, inbox.tokens, taken, num_layers)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(bits(a), bits(b)), after, expected)
    return batch, after


@pytest.mark.parametrize(
    ("mode", "dtype", "group_size", "num_layers", "implementation"),
    [
        ("polled", "float32", None, 1, None),
        pytest.param("polled", "bfloat16", None, 1, "xla", marks=pytest.mark.optimized),
        ("polled", "int8", None, 2, "reference"),
        ("async", "float32", None, 2, None),
        ("async", "float16", None, 1, "native"),
        ("scheduled", "int8", 5, 1, "native"),
        ("scheduled", "bfloat16", None, 2, "reference"),
    ],
)
def test_random_inboxes_match_the_model_bit_for_bit_in_one_compilation(
    mode, dtype, group_size, num_layers, implementation
):
    rng, counts = np.random.default_rng(0), set()
    for _ in range(20):
        inbox = random_inbox(rng, dtype, group_size)
        batch, _ = check(mode, inbox, random_schedule(rng), num_layers, implementation)
        counts.add(int(batch.actual_token_num))
    assert len(counts) > 5
    assert jitted(mode, num_layers, implementation)._cache_size() == 1
    if dtype == "int8":
        assert batch.dynamic_scale.shape == (A * BS * S, *([3] if group_size else []))
    else:
        assert batch.dynamic_scale is None


def test_polling_wraps_around_until_the_inbox_is_drained():
    full = {"ready": np.ones((A, M), bool), "polling_index": np.int32(2)}
    inbox, seen = random_inbox(np.random.default_rng(1), **full), []
    for _ in range(M + 1):
        batch, inbox = check("polled", inbox)
        seen.append((bool(batch.ready), int(inbox.polling_index)))
    assert seen == [(True, 3), (True, 0), (True, 1), (True, 2), (False, 2)]
    assert (inbox.expert_ids == INT32_MAX).all()


def test_a_late_session_holds_up_polling_but_not_the_asynchronous_mode():
    ready = np.zeros((A, M), bool)
    ready[:2, 1] = ready[:, 2] = True
    inbox = random_inbox(np.random.default_rng(2), ready=ready, polling_index=np.int32(1))
    assert not check("polled", inbox)[0].ready
    inbox = dataclasses.replace(inbox, polling_index=np.int32(3))
    batch, after = check("async", inbox, num_layers=2)
    assert batch.ready and after.polling_index == 2 and after.ready.sum() == A


@pytest.mark.parametrize(("expert", "count"), [(1_000_000, 0), (E - 1, A * BS * S)])
def test_a_micro_batch_is_consumed_when_no_slot_or_every_slot_counts(expert, count):
    fields = {"ready": np.ones((A, M), bool), "expert_ids": np.full((A, M, BS, S), expert, "i4")}
    batch, _ = check("polled", random_inbox(np.random.default_rng(3), **fields))
    assert batch.ready and batch.actual_token_num == count


@pytest.mark.parametrize("polling_index", [-1, M, INT32_MAX])
def test_the_polling_index_counts_modulo_the_micro_batches(polling_index):
    fields = {"ready": np.ones((A, M), bool), "polling_index": np.int32(polling_index)}
    inbox = random_inbox(np.random.default_rng(4), **fields)
    assert check("polled", inbox)[1].polling_index == (polling_index + 1) % M
    assert check("async", inbox, num_layers=2)[1].polling_index == (polling_index + 1) % M


@pytest.mark.pallas
def test_the_hopper_kernel_sorts_alike():
    inbox = random_inbox(np.random.default_rng(5), "bfloat16", ready=np.ones((A, M), bool))
    batch, _ = Runner("pallas", "hopper")(batch_polled, inbox, E)
    assert_batch(batch, inbox.tokens, model("polled", inbox)[0], 1)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_a_donated_inbox_keeps_its_tokens_and_rows_move_once(dtype):
    inbox = jax.eval_shape(lambda: Inbox.empty(4, 3, 54, 9, 7168, dtype))
    step = jax.jit(lambda inbox: batch_async(inbox, E), donate_argnums=0)
    memory = step.lower(inbox).compile().memory_analysis()
    rows = 4 * 54 * 9 * 7168 * jnp.dtype(dtype).itemsize
    assert memory.alias_size_in_bytes >= 3 * rows
    assert memory.temp_size_in_bytes < rows / 100


def test_workers_batch_under_shard_map_and_vmap():
    rng = np.random.default_rng(6)
    inboxes = [random_inbox(rng, "int8") for _ in range(4)]
    mesh = jax.sharding.Mesh(jax.devices()[:2], "worker")
    each = jax.vmap(lambda inbox: batch_async(inbox, E)[0])
    workers = jax.shard_map(each, mesh=mesh, in_specs=jax.P("worker"), out_specs=jax.P("worker"))
    batches = jax.device_get(jax.jit(workers)(jax.tree.map(lambda *x: np.stack(x), *inboxes)))
    for index, inbox in enumerate(inboxes):
        batch = jax.tree.map(lambda x, index=index: x[index], batches)
        assert_batch(batch, inbox.tokens, model("async", inbox)[0], 1)


def test_the_gradient_goes_to_the_rows_that_were_taken():
    inbox = random_inbox(np.random.default_rng(7), ready=np.ones((A, M), bool))
    weights = np.arange(1, A * BS * S * H + 1, dtype=np.float32).reshape(-1, H)

    def loss(tokens):
        return (batch_polled(dataclasses.replace(inbox, tokens=tokens), E)[0].y * weights).sum()

    batch, _ = check("polled", inbox)
    count, expected = batch.actual_token_num, np.zeros_like(inbox.tokens)
    expected[tuple(getattr(batch, name)[:count] for name in ORIGIN)] = weights[:count]
    np.testing.assert_array_equal(jax.jit(jax.grad(loss))(inbox.tokens), expected)


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"ready": np.ones((A, 1), bool)}, {}, "ready must have shape"),
        ({"expert_ids": np.zeros((A, M, BS, S))}, {}, "expert_ids must be integers"),
        ({"polling_index": np.zeros(1, int)}, {}, "polling_index must have shape"),
        ({"tokens": np.zeros((A, M, BS, S, H), "i1")}, {}, "tokens must be float32"),
        ({"tokens": mj.QArray(np.zeros(1), np.zeros(1), "fp8", -1)}, {}, "floats or unpacked int8"),
        ({}, {"num_layers": 4}, "num_layers=4 must divide num_experts=6"),
        ({}, {"implementation": "fast"}, "implementation must be one of"),
    ],
)
def test_bad_arguments_are_named(fields, options, message):
    inbox = random_inbox(np.random.default_rng(8), **fields)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: batch_polled(inbox, E, **options))


def test_bad_schedules_and_empty_inboxes_are_named():
    rng = np.random.default_rng(9)
    schedule = dataclasses.replace(random_schedule(rng), session_ids=np.int32([0]))
    with pytest.raises(ValueError, match="session_ids must have shape"):
        batch_scheduled(random_inbox(rng), schedule, E)
    with pytest.raises(ValueError, match="num_micro_batches must be a positive"):
        Inbox.empty(A, 0, BS, S, H, "float32")
    with pytest.raises(ValueError, match="group_size=4 needs dtype int8"):
        Inbox.empty(A, M, BS, S, H, "float32", group_size=4)


def test_docstring_examples():
    results = doctest.testmod(batching)
    assert results.attempted and not results.failed
