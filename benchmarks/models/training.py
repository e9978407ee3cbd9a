"""What packing documents, splitting a batch and adapters cost or save."""

import argparse
import functools
import statistics
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import moe_jax as mj
from moe_jax.cli.arguments import positive
from moe_jax.cli.model_options import DEFAULT_MODEL
from moe_jax.measure.timing import Timer, peak_memory, seconds_of
from moe_jax.models.memory import weight_bytes

# Real text, because random tokens would spread over the experts unlike any real prompt.
TEXT = Path(__file__).parents[2] / "LICENSE"
TOKENS, HIDDEN, RANK = 2048, 1024, 8


def packing(args: argparse.Namespace) -> None:
    """`attention` with 16 heads of 64, forward and backward, on one document and on 16."""

    @jax.jit
    def gradients(qkv: jax.Array, ids: jax.Array) -> jax.Array:
        return jax.grad(lambda x: mj.attention(*x, scale=0.125, segment_ids=ids).sum())(qkv)

    qkv = jax.random.normal(jax.random.key(0), (3, 1, TOKENS, 16, 64))
    ids = {count: jnp.arange(TOKENS)[None] * count // TOKENS for count in (1, 16)}
    runs = {count: functools.partial(gradients, qkv, each) for count, each in ids.items()}
    jax.block_until_ready(runs[1]())
    one, many = (1e3 * each.median for each in Timer().in_turns(runs, args.rounds).values())
    print(f"one document {one:.0f} ms, 16 documents {many:.0f} ms: {many / one:.2f} of the time")


def devices(args: argparse.Namespace) -> None:
    """The gradients of `nn.MoE` with the batch on one CPU device, and split over four."""
    jax.config.update("jax_num_cpu_devices", 4)
    layer = mj.nn.MoE(HIDDEN, 512, 32, 8, use_bias=False, rngs=nnx.Rngs(0))
    x = jax.random.normal(jax.random.key(1), (4, args.tokens // 4, HIDDEN))
    gradients = jax.jit(jax.grad(lambda layer, x: (layer(x) ** 2).sum()))
    operands = {"one device": (layer, x)}
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("data",), (kind,), devices=jax.devices("cpu"))
        shardings = tuple(jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("data")))
        operands[f"four, {kind.name.lower()} axis"] = jax.device_put((layer, x), shardings)
    programs = {name: gradients.lower(*each).compile() for name, each in operands.items()}

    def cpu_seconds(name: str) -> float:
        start = time.process_time()
        jax.block_until_ready(programs[name](*operands[name]))
        return time.process_time() - start

    rounds = [{name: cpu_seconds(name) for name in programs} for _ in range(args.rounds + 1)][1:]
    for name, program in programs.items():
        seconds = statistics.median(each[name] for each in rounds)
        temporaries = program.memory_analysis().temp_size_in_bytes / 1e6
        print(f"{name}: {seconds:.2f} s of CPU time, {temporaries:.0f} MB of temporaries on each")


def lora(args: argparse.Namespace) -> None:
    """A step of Adam on 512 tokens for all adapters of Granite in int8, and the forward pass."""
    base = mj.load(DEFAULT_MODEL, quantize="int8")
    tokens = jnp.array([mj.Engine(base).encode(TEXT.read_text(encoding="utf-8"))[:512]])
    model = with_adapters(base, dense=True)
    optimizer = optax.adam(1e-4)
    graph, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)

    def loss(adapters: Any, frozen: Any, tokens: jax.Array) -> jax.Array:
        return nnx.merge(graph, adapters, frozen).loss(tokens)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(adapters: Any, state: Any, frozen: Any, tokens: jax.Array) -> Any:
        updates, state = optimizer.update(jax.grad(loss)(adapters, frozen, tokens), state)
        return optax.apply_updates(adapters, updates), state

    held = [(adapters, optimizer.init(adapters))]

    def train() -> Any:
        held.append(step(*held.pop(), frozen, tokens))
        return held[0]

    peak = peak_memory(lambda: [jax.block_until_ready(train()) for _ in range(2)])
    forward = functools.partial(jax.jit(lambda model, tokens: model(tokens)), base, tokens)
    jax.block_until_ready(forward())
    times = Timer().in_turns({"forward": forward, "step": train}, args.rounds)
    (plain, whole), weights = (each.median for each in times.values()), weight_bytes(base)
    print(f"forward without adapters {plain:.2f} s, step {whole:.2f} s: {whole / plain:.2f} times")
    print(f"peak memory {peak / 1e9:.2f} GB, {(peak - weights) / 1e9:.2f} GB beyond the weights")


def decode(args: argparse.Namespace) -> None:
    """A decode step of Granite in int8 after 512 tokens, with adapters and without."""
    base = mj.load(DEFAULT_MODEL, quantize="int8")
    models = {"none": base, "experts": with_adapters(base, False), "all": with_adapters(base, True)}
    engines = {name: mj.Engine(model) for name, model in models.items()}
    for engine in engines.values():
        prompt = engine.encode(TEXT.read_text(encoding="utf-8"))[:512]
        engine.add(prompt, max_tokens=16 * (args.rounds + 2), stop_at_eos=False)

    def seconds(engine: mj.Engine) -> float:
        return seconds_of(lambda: [engine.step() for _ in range(16)]) / 16

    rounds = [{name: seconds(e) for name, e in engines.items()} for _ in range(args.rounds + 1)][1:]
    medians = {name: statistics.median(each[name] for each in rounds) for name in engines}
    for name, median in medians.items():
        print(f"adapters on {name}: {1e3 * median:.1f} ms, {median / medians['none']:.2f} times")


def with_adapters(base: Any, dense: bool) -> Any:
    model = nnx.clone(base)
    mj.nn.add_adapters(model, RANK, dense=dense, rngs=nnx.Rngs(0))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for run in (packing, devices, lora, decode):
        command = commands.add_parser(run.__name__, help=run.__doc__)
        command.set_defaults(run=run)
        command.add_argument("--rounds", type=positive, default=9 if run is decode else 3)
        if run is devices:
            command.add_argument("--tokens", type=positive, default=4 * TOKENS, help="in all")
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
