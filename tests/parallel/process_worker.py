"""One of the two processes of test_processes.py. It prints its results as a line of JSON.

Arguments: rank, port, heartbeat timeout, then checkpoint folders. After its results it generates
on and on, until it or the other process is killed.
"""

import functools
import json
import re
import resource
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax._src.lib import _jax

import moe_jax as mj
from moe_jax.checkpoints.checkpoint import Checkpoint
from moe_jax.checkpoints.locate import shipped_configs
from moe_jax.models import memory

DEVICES_EACH = 2
PROMPTS = [[5], [7], [11], [20]]  # Of one token, so that only decoding is compiled.
GREEDY = {"max_tokens": 6, "stop_at_eos": False}
# One device is idle throughout, and the second process has no request for the last steps.
UNEVEN = {"prompts": [[5, 3, 9, 2], [7], [11, 4]], "max_tokens": [7, 4, 2], "stop_at_eos": False}
SCORED = {"logprobs": 1, "frequency_penalty": 1.0, "logit_bias": {9: 3.0}, **GREEDY}


def scored(engine):
    made = engine.generate(PROMPTS, **SCORED)
    return [[(each.token, each.logprob) for each in c.logprobs] for c in made]


def join(rank, port, heartbeat):
    jax.config.update("jax_num_cpu_devices", DEVICES_EACH)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.config.update("jax_disable_most_optimizations", True)
    # Gloo would listen on the address of the host's name, and JAX has no option to choose another.
    make = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(make, hostname="127.0.0.1")
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        num_processes=2,
        process_id=rank,
        coordinator_bind_address=f"127.0.0.1:{port}",
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=heartbeat,
    )


def layer_cases():
    """`moe_ffn`'s arguments: with tokens for all experts, then for one device's alone."""
    rng = np.random.default_rng(0)
    x, gates = rng.standard_normal((10, 16), np.float32), rng.random((10, 2), np.float32)
    matrices = rng.standard_normal((3, 8, 16, 16), np.float32) / 4
    for experts in (np.argsort(rng.random((10, 8)))[:, :2], np.tile([6, 7], (10, 1))):
        yield x, mj.Routing(experts.astype(np.int32), gates), *matrices


def run_layer(mesh):
    split, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("expert"), jax.P()))
    layer = jax.jit(
        functools.partial(mj.parallel.expert_parallel_ffn, mesh=mesh), out_shardings=whole
    )

    def put(sharding, array):
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    for x, routing, *matrices in layer_cases():
        tokens = jax.tree.map(functools.partial(put, whole), (x, routing))
        yield np.asarray(layer(*tokens, *(put(split, w) for w in matrices))).tolist()


def run_deep_model(devices):
    """With as many layers as DeepSeek-V3 has, which is more than a device can queue."""
    config = json.loads(shipped_configs()["tiny"].read_text()) | {"num_hidden_layers": 61}
    (path := Path(f"deep-{jax.process_index()}.json")).write_text(json.dumps(config))
    engine = mj.DisaggregatedEngine(path, devices[:1], devices[2:], random_weights=True)
    with mock.patch.object(memory, "free_bytes", lambda _: 2**30 >> 10 * jax.process_index()):
        assert engine._loop.runner.free_bytes() == 2**30  # Only the first has a cache.
    return engine.generate(PROMPTS[:1], max_tokens=2, stop_at_eos=False)[0].tokens


def run_model(make_engine):
    """Returns the engine, and what it read and generated."""
    names, read = [], Checkpoint.read
    Checkpoint.read = lambda self, name, *rest: names.append(name) or read(self, name, *rest)
    engine = make_engine()
    Checkpoint.read = read
    return engine, {
        "experts": sorted(
            {int(n) for name in names for n in re.findall(r"\.experts\.(\d+)", name)}
        ),
        "read_attention": any("self_attn" in name for name in names),
        "greedy": [c.tokens for c in engine.generate(PROMPTS, **GREEDY)],
        "scored": scored(engine),
        "sampled": [c.tokens for c in engine.generate(PROMPTS, temperature=100.0, **GREEDY)],
    }


def run_split(folder, rank):
    """Each device has its own requests. The second process has memory for fewer pages."""
    model = mj.load(folder, mesh=jax.make_mesh((jax.device_count(),), ("data",)))
    engine, room, free_bytes = mj.Engine(model), memory.cache_bytes(model, 2048), memory.free_bytes
    memory.free_bytes = lambda _: room // 2 if rank else room
    tokens = [completion.tokens for completion in engine.generate(**UNEVEN)]
    memory.free_bytes, runner = free_bytes, engine._loop.runner
    held = [len(shard.data) for shard in runner.cache[0].addressable_shards]
    return {
        "tokens": tokens,
        "scored": scored(engine),
        "pages": held,
        "all_pages": len(runner.cache[0]),
    }


def main(rank, port, heartbeat, *folders):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # JAX ends the survivor by aborting it.
    join(int(rank), int(port), int(heartbeat))
    devices = jax.devices()
    mesh = jax.make_mesh((len(devices),), ("expert",))
    results = {"layer": list(run_layer(mesh)), "sharded": [], "disaggregated": []}
    results["deep"] = run_deep_model(devices)
    results["split"] = [run_split(folder, int(rank)) for folder in folders]
    schemes = {
        "sharded": lambda folder: mj.Engine(mj.load(folder, mesh=mesh)),
        "disaggregated": lambda folder: mj.DisaggregatedEngine(folder, devices[:1], devices[2:]),
    }
    for scheme, make_engine in schemes.items():
        for folder in folders:
            engine, result = run_model(functools.partial(make_engine, folder))
            results[scheme].append(result)
    print("results", json.dumps(results), flush=True)
    while True:
        engine.generate(PROMPTS, **GREEDY)


if __name__ == "__main__":
    main(*sys.argv[1:])
