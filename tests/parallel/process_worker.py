"""One of the two processes of test_processes.py. It prints its results as a line of JSON.

Arguments: rank, port, heartbeat timeout, then checkpoint folders. After its results it generates
on and on, until it or the other process is killed.
"""

import functools
import json
import re
import resource
import sys

import jax
import numpy as np
from jax._src.lib import _jax

import moe_jax as mj
from moe_jax.checkpoints.checkpoint import Checkpoint
from moe_jax.parallel.sides import Sides, interleave

DEVICES_EACH = 2
PROMPTS = [[5], [7], [11], [20]]  # Of one token, so that only decoding is compiled.
GREEDY = {"max_tokens": 6, "stop_at_eos": False}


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


def run_deep_schedule(devices):
    """Counts through as many layers as DeepSeek-V3 has, which is more than a device can queue."""
    sides, block = Sides(devices[:1], devices[2:]), jax.ShapeDtypeStruct((1,), np.float32)
    attend, ffn = jax.jit(lambda x: x / 2 + 1), jax.jit(lambda x: x + 0)

    def micro_batch():
        x = sides.attention.put([np.zeros(1, np.float32) for _ in sides.attention.ranks])
        for _ in range(61):
            x = yield None if x is None else attend(x)
        yield x

    layers = [lambda x: None if x is None else ffn(x)] * 61
    exchange = functools.partial(sides.exchange, message=block, reply=block)
    results = interleave([micro_batch(), micro_batch()], layers, exchange)
    return [sides.gather(result, block).item() for result in results]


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
        "sampled": [c.tokens for c in engine.generate(PROMPTS, temperature=100.0, **GREEDY)],
    }


def main(rank, port, heartbeat, *folders):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # JAX ends the survivor by aborting it.
    join(int(rank), int(port), int(heartbeat))
    devices = jax.devices()
    mesh = jax.make_mesh((len(devices),), ("expert",))
    results = {"layer": list(run_layer(mesh)), "sharded": [], "disaggregated": []}
    results["deep"] = run_deep_schedule(devices)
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
