"""DeepSeek-V3 from shapes alone, on meshes of devices that are not there."""

import collections
import functools
import json
import math
import re
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import moe_jax as mj
from moe_jax.checkpoints.loading import abstract_model
from moe_jax.models.memory import weight_bytes
from moe_jax.serving.inputs import Shape
from moe_jax.serving.runner import WholeModelRunner, _jitted_step
from tests.models.helpers import deepseek_v3_in_two_layers

BATCH, PAGES_EACH, PAGE_SIZE, HIDDEN = 32, 64, 64, 7168


def on(mesh, spec, tree):
    sharding = jax.NamedSharding(mesh, spec)
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), tree)


def collectives(compiled):
    """How often each collective has each result shape."""
    names = "ragged-all-to-all|all-to-all|all-gather|all-reduce|reduce-scatter|collective-permute"
    found = re.findall(rf"= \(?(\w+\[[\d,]*\]).*? ({names})(?:-done)?\(", compiled.as_text())
    return collections.Counter((name, shape) for shape, name in found)


def values_in(moved):
    return sum(n * math.prod(json.loads(s[s.index("[") :])) for (_, s), n in moved.items())


def compile_decode_step(mesh):
    """In int8, for 32 sequences of 4,096 tokens. Prints the memory per device.

    It compiles a dense layer and a layer of experts, and counts the bytes of all 61.
    """
    options = {"quantize": "int8", "device_kind": mesh.devices.flat[0].device_kind, "mesh": mesh}
    whole = abstract_model("deepseek-v3", **options)
    with tempfile.TemporaryDirectory() as folder:
        model = deepseek_v3_in_two_layers(Path(folder), **options)
    assert (len(whole.blocks), len(model.blocks), len(model.moe_layers)) == (61, 2, 1)
    lower = _engines_step if model.sharding.splits_batch else _models_step
    lowered, cache = lower(model, mesh)
    compiled = lowered.compile()

    memory, cache_bytes = compiled.memory_analysis(), weight_bytes(cache)
    assert memory.alias_size_in_bytes == cache_bytes
    parts = {
        "weights": weight_bytes(whole),
        "cache": cache_bytes // 2 * 61,
        "the rest": memory.temp_size_in_bytes + memory.output_size_in_bytes - cache_bytes,
    }
    print(dict(mesh.shape), {name: f"{size / 1e9:.2f} GB" for name, size in parts.items()})
    return compiled, parts


def _models_step(model, mesh):
    cache = jax.eval_shape(lambda: model.init_cache(BATCH * PAGES_EACH, PAGE_SIZE))
    ids, table = (jax.ShapeDtypeStruct(s, jnp.int32) for s in [(BATCH,), (BATCH, PAGES_EACH)])
    step = jax.jit(lambda model, *args: model.step(*args), donate_argnums=2)
    arguments = on(mesh, jax.P(), (ids, cache, table, ids))
    return step.lower(model, *arguments), arguments[1]


def _engines_step(model, mesh):
    rows, runner = BATCH // mesh.size, WholeModelRunner(model, PAGE_SIZE, None)
    runner.num_pages, shape = rows * PAGES_EACH, Shape(rows, rows, rows, True, PAGES_EACH)
    arguments = jax.eval_shape(runner._new_cache), np.tile(shape.pack([]), runner.lanes)
    cache, packed = on(mesh, jax.P(mesh.axis_names), arguments)
    weights, tree = jax.tree.flatten(model)
    step = _jitted_step(tree, runner._cache_tree, mj.tuning.snapshot())
    return step.lower(weights, cache, packed, shape), cache


def assert_only_sums_and_logits_move(compiled):
    moved = collectives(compiled)
    assert moved.pop(("all-reduce", f"f32[{BATCH},{HIDDEN}]")) == 1 + 2 * 2, moved
    assert values_in(moved) < 2 * BATCH * 129280, moved  # The logits, which a TPU pads.


def ragged_exchanges(mesh):
    """The dtypes that travel in one int8 layer of `expert_parallel_ffn`."""
    kind, tokens = mesh.devices.flat[0].device_kind, 32 * mesh.size

    def weight(*shape):
        w = mj.quantize(jnp.zeros((256, *shape)), "int8", axis=-2, group_size=128)
        return mj.pack(w, device_kind=kind)

    def arguments():
        routing = mj.Routing(jnp.zeros((tokens, 8), jnp.int32), jnp.zeros((tokens, 8)))
        weights = weight(HIDDEN, 2048), weight(HIDDEN, 2048), weight(2048, HIDDEN)
        return jnp.zeros((tokens, HIDDEN), jnp.bfloat16), routing, *weights

    options = {"mesh": mesh, "quantize": "int8", "activation_group": 128}
    run = jax.jit(functools.partial(mj.parallel.expert_parallel_ffn, **options))
    found = collectives(run.lower(*on(mesh, jax.P("expert"), jax.eval_shape(arguments))).compile())
    ragged = {key: found.pop(key) for key in list(found) if key[0] == "ragged-all-to-all"}
    assert values_in(found) < tokens * HIDDEN / 16, found  # Only the routing is gathered.
    return sorted(shape.partition("[")[0] for _, shape in ragged)
