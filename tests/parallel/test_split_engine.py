"""`Engine` on a mesh with the axis "data", where each device has its own requests and pages."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import moe_jax as mj
from moe_jax.parallel.exchange import Experts
from moe_jax.serving import sizing
from tests.models.helpers import CHECKPOINTS, loaded, relative_error
from tests.parallel.test_sharded_model import mesh_of
from tests.serving.helpers import assert_every_page_is_back, finish

FREE = {"stop_at_eos": False}
BOTH = ("data", "expert")
SMALL = {"max_batch": 1, "page_size": 4, "num_pages": 3}


def tokens_of(engine, prompts, **options):
    return [completion.tokens for completion in engine.generate(prompts, **options, **FREE)]


def prompts_of(*lengths):
    rng = np.random.default_rng(0)
    return [rng.integers(64, size=length).tolist() for length in lengths]


def engine_on(mesh, name="deepseek_v3", **sizes):
    return mj.Engine(loaded(name, num_layers=2, mesh=mesh), **SMALL | sizes)


def test_eight_devices_give_one_devices_tokens_with_uneven_and_idle_shards():
    split, single = engine_on(mesh_of((8,), ("data",))), engine_on(None)
    # Three requests leave five devices idle. Of eleven, three join while the others decode.
    for prompts in (prompts_of(4, 1, 3), prompts_of(3, 4, 2, 1, 4, 4, 2, 3, 1, 4, 2)):
        count = range(len(prompts))
        options = {"max_tokens": [2 + 3 * i % 7 for i in count], "seed": 0, "top_k": 9}
        options |= {"temperature": [i % 2 * 2.0 for i in count], "top_p": 0.9}
        assert tokens_of(split, prompts, **options) == tokens_of(single, prompts, **options)
    assert_every_page_is_back(split)


def test_capacity_grows_with_the_devices():
    """Each request fills a device's pages, so only more devices can run more of them at once."""
    steps, bytes_each = {}, set()
    for devices, mesh in {1: None, 8: mesh_of((8,), ("data",))}.items():
        engine = engine_on(mesh)
        for prompt in prompts_of(*[4] * 8):
            engine.add(prompt, max_tokens=9, **FREE)
        steps[devices] = sum(1 for _ in iter(engine.step, []))
        shards = [pages.addressable_shards for pages in engine._loop.runner.cache]
        assert {len({shard.index[0].start for shard in each}) for each in shards} == {devices}
        bytes_each.add(sum(each[0].data.nbytes for each in shards))
    assert steps == {1: 8 * 9, 8: 9}
    assert len(bytes_each) == 1
    with pytest.raises(ValueError, match="needs 4 pages of 4, but num_pages=3, and one device"):
        engine.add([1] * 4, max_tokens=10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mesh", "cache"),
    [
        ("deepseek_v3", ((2, 4), BOTH, AxisType.Explicit), "int8"),
        ("version_2_nsa", ((3,), ("data",), AxisType.Explicit), None),
        ("olmoe", ((1, 2), ("expert", "data")), None),  # No token travels.
    ],
)
def test_other_meshes_and_caches_keep_their_pages_as_they_grow(name, mesh, cache, monkeypatch):
    monkeypatch.setattr(sizing, "SMALLEST_CACHE_TOKENS", 16)
    sizes = {"page_size": 16, "quantize_cache": cache}
    split = engine_on(mesh_of(*mesh), name, num_pages=None, **sizes)
    prompts, options = prompts_of(1, 1, 1), {"max_tokens": [30, 20, 5]}
    wanted = tokens_of(engine_on(None, name, **sizes), prompts, **options)
    with jax.set_mesh(mesh_of(*mesh)):
        assert tokens_of(split, prompts, **options) == wanted
    assert split._loop.runner.num_pages == 2


@pytest.mark.slow
def test_after_a_warm_up_nothing_compiles():
    sizes = {"max_batch": 2, "page_size": 2, "num_pages": 6}
    split, single = engine_on(mesh_of((2, 2), BOTH), **sizes), engine_on(None, **sizes)
    split._loop._step_tokens = single._loop._step_tokens = 4
    prompts, compiled = prompts_of(6, 1, 5, 3, 6, 2, 4, 5, 6, 3), []
    wanted = tokens_of(single, prompts, max_tokens=7)
    split.warm_up()

    def listen(event, *_, **__):
        compiled.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:  # Prompts go in chunks, and no two requests can end on one device without preemption.
        assert tokens_of(split, prompts, max_tokens=7) == wanted
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert compiled == []


@pytest.mark.slow
def test_a_loop_over_step_still_names_any_page():
    def decode(model):
        step, table = jax.jit(type(model).step, donate_argnames="cache"), np.array([[3, 0], [1, 2]])
        cache, lens = model.init_cache(4, 2), np.array([3, 1])
        logits, cache = step(model, np.array([5, 6, 7, 8]), cache, table, lens, q_lens=lens)
        return step(model, logits.argmax(-1), cache, table, lens + 1)[0]

    meshes = (mesh_of((3,), ("data",), AxisType.Explicit), None)
    split, single = (decode(loaded("deepseek_v3", num_layers=2, mesh=mesh)) for mesh in meshes)
    assert relative_error(split, single) < 1e-5


@pytest.mark.slow
def test_padding_reaches_no_expert_and_replicas_share_the_rest(monkeypatch):
    rows, run = [], Experts.__call__

    def counting(self, x, routing, occupancy):
        used, device = (routing.experts >= 0).sum(), jax.lax.axis_index("data")
        jax.debug.callback(lambda *counts: rows.append(tuple(map(int, counts))), device, used)
        return run(self, x, routing, occupancy)

    monkeypatch.setattr(Experts, "__call__", counting)
    everywhere = mj.parallel.Placement.from_table(np.tile(np.arange(8), (4, 1)), 8)
    options = {"num_layers": 2, "mesh": mesh_of((4,), ("data",)), "placements": [everywhere]}
    model = mj.load(CHECKPOINTS / "deepseek_v3", **options)
    tokens_of(mj.Engine(model, **SMALL | {"max_batch": 4}), prompts_of(3, 2, 1), max_tokens=1)
    jax.effects_barrier()
    # The last layer's experts get only each prompt's last token.
    top_k = model.config.moes[0].top_k
    assert sorted(rows) == [(0, top_k), (1, top_k), (2, top_k), (3, 0)]


@pytest.mark.slow
def test_a_request_that_meets_nan_fails_alone():
    model = nnx.clone(loaded("deepseek_v3", num_layers=2, mesh=mesh_of((8,), ("data",))))
    wanted = tokens_of(engine := mj.Engine(model, **SMALL), [[5], [7]], max_tokens=3)
    table = np.array(model.embedding[...])
    table[damaged := min({*range(8, 64)} - {*wanted[0], *wanted[1]})] = np.nan
    model.embedding.set_value(jax.device_put(table, model.embedding[...].sharding))
    for token in (5, damaged, 7):
        engine.add([token], max_tokens=3, **FREE)
    failed, *others = [update.completion for update in finish(engine) if update.completion]
    assert (failed.finish_reason, [other.tokens for other in others]) == ("error", wanted)
