"""`call_workers` on CPU devices: its results, the bytes that it sends, and the engine's turn."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import moe_jax as mj
from moe_jax import parallel
from moe_jax.parallel import Inbox, Placement, ragged
from tests.parallel import stand_in
from tests.parallel.turns import compile_turn, schedule

A, W, BS, K, E, F = 2, 3, 8, 2, 6, 4
H = 8192  # A row of float32 is then one piece on a CPU.
# Expert 0 has a replica for each session, and the shared expert, 6, has three.
PLACEMENT = Placement.from_table([[0, 1, 2, 6], [3, 4, 6, -1], [6, 5, 0, -1]], E + 1)
SPLIT = jax.P("devices")

rng = np.random.default_rng(0)
X, MIX = rng.standard_normal((A, BS, H), np.float32), rng.random((A, BS, K), np.float32)
ROUTINGS = {
    "spread": np.argsort(rng.random((A, BS, E)))[..., :K],
    "all to one worker": np.broadcast_to([3, 4], (A, BS, K)),
    "a replica each": np.broadcast_to([0, -1], (A, BS, K)),
    "one token": np.where(np.arange(A * BS).reshape(A, BS, 1) == 11, [1, 5], -1),
    "none": np.full((A, BS, K), -1),
}


def on_devices(function, devices=A + W):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:devices], ("devices",))
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=SPLIT, out_specs=SPLIT))


def of_sessions(array, fill):
    """What a worker has in its place must not matter."""
    whole = np.concatenate([array, np.full((W, *array.shape[1:]), fill, array.dtype)])
    return whole.reshape(-1, array.shape[-1])


def scaled_by_expert(messages, weights):
    """Experts that multiply a token by their id plus one."""
    factors = jnp.where(
        messages.workers >= 0, PLACEMENT.table[messages.workers, messages.expert_ids] + 1, 0
    )
    return (factors * weights).sum(-1, keepdims=True) * messages.tokens


def call(x, experts, mix, answer=scaled_by_expert, shared=False, num_sessions=A, **options):
    message = parallel.send(x, experts, PLACEMENT, lax.axis_index("devices"), shared=shared)
    return parallel.call_workers(
        message, mix, answer, axis="devices", num_sessions=num_sessions, **options
    )


def assert_gives_the_sums(run, experts):
    y, _ = run(of_sessions(X, np.nan), of_sessions(experts, 0), of_sessions(MIX, np.nan))
    wanted = of_sessions(((experts + 1) * MIX).sum(-1, keepdims=True) * X, 0)
    np.testing.assert_allclose(y, wanted, rtol=1e-5, equal_nan=False)


def rows_needed(experts):
    """[session, worker]: the tokens that have any expert there."""
    holders, _ = PLACEMENT.locate(experts, np.arange(A)[:, None, None])
    return (np.asarray(holders)[..., None] == np.arange(W)).any(axis=2).sum(axis=1)


def both_ways(rows):
    pairs = {(a, A + w): int(n) * 4 * H for (a, w), n in np.ndenumerate(rows) if n}
    return pairs | {pair[::-1]: size for pair, size in pairs.items()}


class Traffic:
    """The bytes that running programs send from each device to each other."""

    def __init__(self):
        self._sent = []

    def record(self, sizes):
        jax.debug.callback(lambda *sent: self._sent.append(sent), lax.axis_index("devices"), sizes)

    def take(self):
        jax.effects_barrier()
        totals, sent, self._sent = collections.Counter(), self._sent, []
        for source, sizes in sent:
            totals += {(int(source), to): size for to, size in enumerate(sizes.tolist())}
        return totals


def test_the_ragged_collective_carries_a_row_to_each_holder_and_back(monkeypatch):
    """It does not run on a CPU, so a stand-in follows its documentation, in a GPU's schedule."""
    traffic = Traffic()

    def ragged_all_to_all(rows, out, starts, sizes, *rest, axis_name):
        traffic.record(sizes * rows[0].nbytes)
        return stand_in.ragged_all_to_all(rows, out, starts, sizes, *rest, axis_name=axis_name)

    monkeypatch.setattr(lax, "ragged_all_to_all", ragged_all_to_all)
    monkeypatch.setattr(lax, "platform_dependent", lambda *args, default, **_: default(*args))
    run = on_devices(functools.partial(call))  # A new function, so that it is traced again.
    for experts in ROUTINGS.values():
        assert_gives_the_sums(run, experts)
        assert traffic.take() == both_ways(rows_needed(experts))


@pytest.mark.slow
def test_cpus_send_as_much_as_the_busiest_pair_needs_and_only_between_the_sides(monkeypatch):
    traffic, ppermute = Traffic(), lax.ppermute

    def counted(rows, axes, pairs):
        sizes = np.zeros((A + W, A + W), np.int32)
        sizes[tuple(zip(*pairs, strict=True))] = rows.nbytes
        traffic.record(jnp.asarray(sizes)[lax.axis_index(axes)])
        return ppermute(rows, axes, pairs)

    monkeypatch.setattr(lax, "ppermute", counted)
    run = on_devices(functools.partial(call))  # A new function, so that it is traced again.
    for experts in ROUTINGS.values():
        assert_gives_the_sums(run, experts)
        assert traffic.take() == both_ways(np.full((A, W), rows_needed(experts).max()))


def test_pieces_between_all_devices_keep_every_bit():
    """As expert parallelism sends them. The last piece of 3 rows is not full."""
    counts, most = np.array([[0, 17, 2], [4, 0, 0], [17, 1, 3]], np.int32), 17
    rows = rng.integers(-(2**14), 2**14, (3, 21, H), np.int16)

    def trade(rows):
        return ragged.all_to_all(rows, jnp.asarray(counts), ("devices",), most, 21, 3 * most)

    arrived = on_devices(trade, 3)(rows.view(jnp.bfloat16).reshape(-1, H))
    parts = [np.split(own, np.cumsum(sizes)) for own, sizes in zip(rows, counts, strict=True)]
    for device, actual in enumerate(np.asarray(arrived).view(np.int16).reshape(3, -1, H)):
        wanted = np.concatenate([part[device] for part in parts])
        assert np.array_equal(actual, np.pad(wanted, ((0, 3 * most - len(wanted)), (0, 0))))


@pytest.mark.slow
def test_an_inbox_can_answer_and_the_sessions_alone_work_meanwhile():
    shapes = ((E + 1, H, F), (E + 1, H, F), (E + 1, F, H))
    stacks = [rng.standard_normal(shape, np.float32) / shape[1] ** 0.5 for shape in shapes]

    def answer(messages, weights):
        worker = lax.axis_index("devices") - A
        inbox = Inbox.empty(A, 1, BS, K + 1, H, jnp.float32)
        for session in range(A):
            message = jax.tree.map(lambda leaf, session=session: leaf[session], messages)
            inbox = parallel.deliver(inbox, message, worker=worker, session=session)
        batch, _ = parallel.batch_polled(inbox, 4)
        y = parallel.run_experts(batch, *(jnp.asarray(w)[PLACEMENT.table[worker]] for w in stacks))
        slots = parallel.return_rows(jnp.full(inbox.tokens.shape, jnp.nan), batch, y)
        return jax.vmap(parallel.combine_slots)(slots[:, 0], messages, weights)

    work = {"state": jnp.ones(1), "during_send": lambda s: s + 1, "during_return": lambda s: s * 5}
    run = on_devices(functools.partial(call, answer=answer, shared=True, **work))
    experts = ROUTINGS["spread"]
    y, state = run(of_sessions(X, 0), of_sessions(experts, 0), of_sessions(MIX, 0))
    ids = np.pad(experts.reshape(-1, K), ((0, 0), (0, 1)), constant_values=E)
    mix = np.pad(MIX.reshape(-1, K), ((0, 0), (0, 1)), constant_values=1)
    wanted = mj.moe_ffn(X.reshape(-1, H), mj.Routing(ids, mix), *stacks)
    np.testing.assert_allclose(np.asarray(y)[: A * BS], wanted, atol=1e-5, equal_nan=False)
    assert state.tolist() == [10] * A + [1] * W


@pytest.mark.slow
def test_gradients_come_back_the_same_way():
    experts, run = ROUTINGS["spread"], on_devices(call)
    gradient = jax.grad(lambda x, mix: run(x, of_sessions(experts, 0), mix)[0].sum(), (0, 1))
    d_x, d_mix = gradient(of_sessions(X, 0), of_sessions(MIX, 0))
    factors = ((experts + 1) * MIX).sum(-1, keepdims=True)
    np.testing.assert_allclose(d_x, of_sessions(factors * np.ones(H), 0), rtol=1e-5)
    wanted = of_sessions((experts + 1) * X.sum(-1, keepdims=True), 0)
    np.testing.assert_allclose(d_mix, wanted, rtol=1e-3)


@pytest.mark.slow
def test_a_token_for_a_worker_that_is_not_there_is_nan():
    experts = np.tile([[1, 3], [1, 5]], (A + 2, 1))  # Expert 5 is on the third worker.
    y, _ = on_devices(call, A + 2)(np.ones((len(experts), 4)), experts, np.ones(experts.shape))
    np.testing.assert_array_equal(np.asarray(y)[:, 0], [6, np.nan] * A + [0] * 4)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"num_sessions": 0}, "num_sessions must be"),
        ({"num_sessions": A + W}, "leaves no worker among the 5 devices"),
        ({"answer": lambda messages, _: messages.tokens[0]}, "answer's result must have shape"),
    ],
)
def test_misuse_is_named(options, error):
    operands = (of_sessions(a, 0) for a in (X, ROUTINGS["none"], MIX))
    with pytest.raises(ValueError, match=error):
        on_devices(functools.partial(call, **options)).eval_shape(*operands)


@pytest.mark.slow
def test_on_cpus_both_sides_work_at_once_and_the_cache_stays_in_place():
    compiled, cache = compile_turn(jax.devices("cpu")[:2], 1, 8, "tiny")
    order = [kind for kind, _ in schedule(compiled) if kind != "all-gather"]
    assert order == ["collective-permute", "conditional", "collective-permute"]
    sizes = [leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(cache)]
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == sum(sizes) and memory.temp_size_in_bytes < min(sizes)
