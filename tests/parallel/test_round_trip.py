"""Send, deliver, batch, experts, return and combine, against `moe_ffn` on one device."""

import doctest
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from moe_jax import parallel
from moe_jax.parallel import Inbox, Placement, round_trip

A, M, BS, K, H, F, E = 3, 2, 5, 2, 64, 32, 6
GROUP = 32
# Expert 0 has two replicas and the shared expert, 6, has three.
PLACEMENT = Placement.from_table([[0, 1, 2, 6], [3, 4, 6, -1], [6, 5, 0, -1]], E + 1)

ROUTINGS = {
    "spread": lambda rng: np.argsort(rng.random((A, M, BS, E)))[..., :K],
    "all to one worker": lambda rng: np.broadcast_to([3, 4], (A, M, BS, K)),
    "ids of no routed expert": lambda rng: rng.choice([-1, 1, E, 1_000_000], (A, M, BS, K)),
}


@functools.cache
def weights(kind):
    rng = np.random.default_rng(0)
    shapes = ((E + 1, H, F), (E + 1, H, F), (E + 1, F, H))
    floats = [rng.standard_normal(shape, np.float32) / 8 for shape in shapes]
    if kind == "bfloat16":
        return [jnp.asarray(w, kind) for w in floats]
    quantize = jax.jit(lambda w: mj.pack(mj.quantize(w, kind, axis=-2, group_size=GROUP)))
    return floats if kind == "float32" else [quantize(w) for w in floats]


@functools.partial(jax.jit, static_argnames="int8")
def there_and_back(x, experts, gates, mask, matrices, int8):
    wire = {"quantize": "int8", "group_size": GROUP} if int8 else {}
    sessions, micro_batches = np.indices((A, M)).reshape(2, -1)
    x, experts, gates, mask = (a.reshape(A * M, *a.shape[2:]) for a in (x, experts, gates, mask))
    messages = jax.vmap(lambda x, e, s, m: parallel.send(x, e, PLACEMENT, s, mask=m, **wire))(
        x, experts, sessions, mask
    )

    def work(slots, worker):
        def deliver(inbox, sent):
            place = {"session": sent[1], "micro_batch": sent[2]}
            return parallel.deliver(inbox, sent[0], worker=worker, **place), None

        def serve(state, _):
            batch, inbox = parallel.batch_polled(state[1], 4)
            y = parallel.run_experts(batch, *held, activation_group=GROUP)
            return (parallel.return_rows(state[0], batch, y), inbox), None

        held = jax.tree.map(lambda leaf: leaf[PLACEMENT.table[worker]], matrices)
        dtype = jnp.int8 if int8 else x.dtype
        inbox = Inbox.empty(A, M, BS, K + 1, H, dtype, group_size=wire.get("group_size"))
        inbox, _ = jax.lax.scan(deliver, inbox, (messages, sessions, micro_batches))
        return jax.lax.scan(serve, (slots, inbox), length=M)[0][0], None

    slots, _ = jax.lax.scan(work, jnp.full((A, M, BS, K + 1, H), jnp.nan), jnp.arange(3))
    slots = slots.reshape(A * M, BS, K + 1, H)
    return jax.vmap(parallel.combine_slots)(slots, messages, gates).reshape(-1, H)


@jax.jit
def on_one_device(x, experts, gates, mask, matrices):
    x, experts, gates, mask = (a.reshape(A * M * BS, -1) for a in (x, experts, gates, mask))
    experts = jnp.pad(jnp.where(experts < E, experts, -1), ((0, 0), (0, 1)), constant_values=E)
    gates = jnp.pad(gates, ((0, 0), (0, 1)), constant_values=1)
    routing = mj.Routing(jnp.where(mask, experts, -1), gates)
    return mj.moe_ffn(
        x.astype(jnp.float32),
        routing,
        *matrices,
        activation_group=GROUP,
        implementation="reference",
    )


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize(("kind", "int8"), [("int8", True), ("bfloat16", False), ("int4", False)])
def test_the_round_trip_equals_moe_ffn_and_the_shared_expert(kind, int8, routing):
    rng = np.random.default_rng(1)
    x = rng.standard_normal((A, M, BS, H), np.float32)
    gates, mask = rng.random((A, M, BS, K), np.float32), rng.random((A, M, BS)) < 0.8
    x[~mask], gates[~mask] = np.nan, np.nan
    x = x.astype(jnp.bfloat16) if kind == "bfloat16" else x
    arguments = (x, ROUTINGS[routing](rng), gates, mask, weights(kind))
    actual = np.asarray(there_and_back(*arguments, int8=int8))
    np.testing.assert_allclose(actual, on_one_device(*arguments), atol=1e-5, equal_nan=False)
    assert np.array_equal(actual.any(axis=1), mask.ravel())


def test_a_session_takes_the_replica_of_its_number():
    send = jax.vmap(lambda s: parallel.send(jnp.ones((1, H)), np.array([[0, 4]]), PLACEMENT, s))
    message = jax.jit(send)(np.arange(4))
    assert message.workers[:, 0].tolist() == [[0, 1, 0], [2, 1, 1], [0, 1, 2], [2, 1, 0]]
    assert message.expert_ids[:, 0].tolist() == [[0, 1, 3], [2, 1, 2], [0, 1, 0], [2, 1, 3]]


def test_a_delivery_fills_one_place_and_none_outside_the_inbox():
    @jax.jit
    def deliver(session):
        message = parallel.send(jnp.ones((1, 2)), np.array([[0, 4]]), PLACEMENT, 0, shared=False)
        inbox = Inbox.empty(2, 2, 1, 2, 2, jnp.float32)
        return parallel.deliver(inbox, message, worker=1, session=session, micro_batch=1, layer=7)

    inbox = jax.device_get(deliver(0))
    assert inbox.ready.tolist() == [[False, True], [False, False]]
    assert inbox.layer_ids.tolist() == [[0, 7], [0, 0]]
    assert inbox.expert_ids[0, 1].tolist() == [[2**31 - 1, 1]]
    assert not np.any(deliver(-1).ready) and not np.any(deliver(2).ready)


def misuse(step, **changes):
    x, experts = jnp.ones((BS, H)), jnp.zeros((BS, K), int)
    message = parallel.send(x, experts, PLACEMENT, 0)
    inbox = Inbox.empty(A, M, BS, K + 1, H, changes.pop("inbox_dtype", jnp.float32))
    batch, _ = parallel.batch_polled(inbox, 4)
    arguments = {
        "send": {"x": x, "experts": experts, "placement": PLACEMENT, "session": 0},
        "deliver": {"inbox": inbox, "message": message, "worker": 0, "session": 0},
        "run_experts": dict(zip(("gate", "up", "down"), weights("float32"), strict=True)),
        "return_rows": {"slots": jnp.zeros((1, M, BS, K + 1, H)), "y": batch.y},
        "combine_slots": {"slots": jnp.zeros((BS, K + 1, H)), "message": message},
    }[step]
    if step in ("run_experts", "return_rows"):
        arguments["batch"] = batch
    return getattr(parallel, step)(**arguments | changes)


@pytest.mark.parametrize(
    ("step", "changes", "error"),
    [
        ("send", {"placement": [[0]]}, "placement must be a Placement"),
        ("send", {"mask": np.ones(2, bool)}, r"mask must have shape \[BS\]"),
        ("send", {"quantize": "int4"}, "quantize must be one of"),
        ("send", {"group_size": 8}, "needs quantize='int8'"),
        ("deliver", {"session": A}, "session must be from 0 to 2"),
        ("deliver", {"micro_batch": jnp.int32(-1)}, "micro_batch must be from 0 to 1"),
        ("deliver", {"inbox_dtype": jnp.int8}, "holds int8 .* but the message has float32"),
        ("run_experts", {}, "gate must have shape .* with E=4"),
        ("return_rows", {}, "slots must have the inbox's shape"),
        ("combine_slots", {"weights": np.ones((BS, 1), np.float32)}, "each of 3 slots"),
    ],
)
def test_misuse_is_named(step, changes, error):
    with pytest.raises(ValueError, match=error):
        jax.eval_shape(lambda: misuse(step, **changes))


def test_docstring_examples():
    failed, attempted = doctest.testmod(round_trip)
    assert attempted and not failed
