"""Trains a small model with a multi-token-prediction layer, and measures speculate="mtp" on it.

A token of the task has six bits. Three are random, and three repeat one each of those from 1, 2 and
3 tokens before. So the text does not repeat itself, and a guess needs the token just drawn as well
as earlier ones, which may reach it through the model's state or its own attention. Answers are
sampled, and a guess at random bits is right only if it has the real draw's noise.

A layer that takes all it needs from the state does as well with "no attention". Its acceptance then
says nothing about its cache, which tests/serving/test_mtp.py checks guess by guess.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from draft_costs import forced
from flax import nnx
from speculation import race

import moe_jax as mj

CONFIG = {
    "model_type": "deepseek_v3",
    "dtype": "float32",
    "vocab_size": 64,
    "hidden_size": 256,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": None,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
    "rope_theta": 10,
    "first_k_dense_replace": 0,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
    "n_routed_experts": 4,
    "n_shared_experts": 2,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "initializer_range": 0.04,
}
LAGS = (1, 2, 3)
SHORTEST, LENGTH = 8, 32
PROMPT = 4


def texts(rng: np.random.Generator, count: int, length: int) -> np.ndarray:
    fresh = rng.integers(8, size=(count, length + max(LAGS)), dtype=np.int32)
    repeated = sum(np.roll(fresh, lag, axis=1) & 1 << bit for bit, lag in enumerate(LAGS))
    return (fresh + 8 * repeated)[:, max(LAGS) :]


def train(config: Mapping[str, Any], folder: Path, steps: int, batch: int, rate: float) -> None:
    with tempfile.TemporaryDirectory() as parent:
        Path(parent, "config.json").write_text(json.dumps(config))
        model = mj.init(parent, mtp=True)

    def schedule(step: jax.Array) -> jax.Array:
        return rate * jnp.minimum(10 * step / steps, 3 - 3 * step / steps).clip(max=1)

    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.95))
    optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def train_step(model: nnx.Module, optimizer: nnx.Optimizer, tokens: Any, segments: Any) -> Any:
        def objective(model: nnx.Module) -> Any:
            losses = model.losses(tokens, segment_ids=segments)
            return losses.next_token + losses.mtp, losses

        grads, losses = nnx.grad(objective, has_aux=True)(model)
        optimizer.update(model, grads)
        model.update_bias(losses.routings)
        return losses.next_token, losses.mtp

    rng = np.random.default_rng(0)
    for step in range(1, steps + 1):
        # Attention learns where to look far sooner in short texts, so they come first.
        length = int(np.interp(step / steps, [0.5, 0.7], [SHORTEST, LENGTH]))
        segments = np.tile(np.arange(LENGTH, dtype=np.int32) // length, (batch, 1))
        next_token, mtp = train_step(model, optimizer, texts(rng, batch, LENGTH), segments)
        if step % 25 == 0:
            print(f"step {step}: next token {next_token:.3f}, the one after {mtp:.3f}", flush=True)
    mj.save(model, folder)


def acceptance(model: nnx.Module, drafts: int = 1, requests: int = 16) -> mj.EngineStats:
    """Every step has so many drafts. Left to itself, an engine drafts less where it fares badly."""
    engine = mj.Engine(model, max_batch=1, num_pages=2, speculate="mtp")
    prompts = texts(np.random.default_rng(1), requests, PROMPT).tolist()
    options = {"temperature": 1.0, "stop_at_eos": False, "seed": 0}
    with forced(drafts, drafts):
        engine.generate(prompts, max_tokens=LENGTH - PROMPT, **options)
    return engine.stats()


def first_guesses_right(model: nnx.Module) -> float:
    """How often the likeliest guess has the right repeated bits. It needs no engine."""
    tokens = texts(np.random.default_rng(2), 16, LENGTH)
    guesses = jax.jit(type(model).mtp_logits)(model, tokens).argmax(-1)[:, PROMPT - 2 : -1]
    return float(np.mean(guesses // 8 == tokens[:, PROMPT:] // 8))


# Each changes the matrix whose input is the next token's embedding and then the model's state.
MISWIRINGS: dict[str, Callable[[jax.Array, jax.Array], list[jax.Array]]] = {
    "inputs swapped": lambda embedding, state: [state, embedding],
    "no embedding": lambda embedding, state: [0 * embedding, state],
    "no state": lambda embedding, state: [embedding, 0 * state],
}


def miswired(model: nnx.Module) -> dict[str, nnx.Module]:
    copies = {name: nnx.clone(model) for name in [*MISWIRINGS, "no attention"]}
    halves = jnp.split(model.mtp.joined.kernel[...], 2)
    for name, change in MISWIRINGS.items():
        copies[name].mtp.joined.kernel.set_value(jnp.concatenate(change(*halves)))
    out = copies["no attention"].mtp.block.attention.out.kernel
    out.set_value(0 * out[...])
    return copies


def counts(stats: mj.EngineStats) -> str:
    accepted, drafted = stats.accepted_tokens, stats.drafted_tokens
    return f"{accepted} of {drafted} drafts accepted in {stats.generated_tokens} tokens"


def report_acceptance(model: nnx.Module) -> None:
    for name, each in ({"as trained": model} | miswired(model)).items():
        print(f"{name}, 1 draft a step: {counts(acceptance(each))}; ", end="")
        print(f"repeated bits right in {first_guesses_right(each):.1%} of first guesses")
    for drafts in (2, 3):
        print(f"as trained, {drafts} drafts a step: {counts(acceptance(model, drafts))}")


def report_speed(model: nnx.Module, rounds: int) -> None:
    kinds = (None, "ngram", "mtp")
    engines = [mj.Engine(model, max_batch=1, num_pages=2, speculate=kind) for kind in kinds]
    rates = []
    for seed, prompt in enumerate(texts(np.random.default_rng(3), rounds + 2, PROMPT).tolist()):
        options = {"temperature": 1.0, "stop_at_eos": False, "seed": seed}
        answers, seconds = race(engines, prompt, max_tokens=LENGTH - PROMPT, **options)
        if any(answer != answers[0] for answer in answers):
            raise SystemExit("the tokens differ")
        rates.append([(len(answers[0]) - 1) / each for each in seconds])
    # The first rounds compile.
    for kind, engine, own in zip(kinds, engines, zip(*rates[2:], strict=True), strict=True):
        print(f"speculate={kind}: {statistics.median(own):.0f} tokens/s; {counts(engine.stats())}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of the model, which is trained if it is absent")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=20, help="answers to time")
    args = parser.parse_args()
    if not args.folder.exists():
        started = time.perf_counter()
        train(CONFIG, args.folder, args.steps, batch=16, rate=2e-3)
        print(f"trained in {time.perf_counter() - started:.0f} s")
    model = mj.load(args.folder, mtp=True)
    report_acceptance(model)
    if args.rounds:
        report_speed(model, args.rounds)


if __name__ == "__main__":
    main()
