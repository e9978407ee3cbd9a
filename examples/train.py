"""Trains a small MLA + MoE language model, with and without the routing-bias update.

Each sequence is a, a + d, a + 2d, ... modulo the vocabulary, so predicting a token takes attention
to the two before it. Left alone, some experts get far more tokens than others. The update evens
the load with no auxiliary loss. Both runs together take under a minute on a CPU.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure

import moe_jax as mj

VOCAB, HIDDEN, EXPERTS, STEPS = 16, 64, 8, 300
BIAS_RATE = 0.01  # DeepSeek-V3 took 0.001, over far more steps.
ADAM = optax.adam(optax.cosine_decay_schedule(1e-2, STEPS))


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.embed = nnx.Embed(VOCAB, HIDDEN, rngs=rngs)
        self.attention_norm = nnx.RMSNorm(HIDDEN, rngs=rngs)
        self.attention = mj.nn.MLA(
            HIDDEN, 4, kv_rank=32, nope_dim=8, rope_dim=8, v_dim=16, rngs=rngs
        )
        self.moe_norm = nnx.RMSNorm(HIDDEN, rngs=rngs)
        self.moe = mj.nn.MoE(HIDDEN, 32, EXPERTS, top_k=2, num_shared=1, rngs=rngs)
        self.head = nnx.Linear(HIDDEN, VOCAB, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> tuple[jax.Array, mj.Routing]:
        x = self.embed(tokens)
        x += self.attention(self.attention_norm(x))
        y, routing = self.moe(self.moe_norm(x), return_routing=True)
        return self.head(x + y), routing


@nnx.jit
def train_step(
    model: Model, optimizer: nnx.Optimizer, tokens: jax.Array, bias_rate: float
) -> tuple[jax.Array, jax.Array]:
    def loss(model: Model) -> tuple[jax.Array, tuple[jax.Array, mj.Routing]]:
        logits, routing = model(tokens[:, :-1])
        logits, targets = logits[:, 1:], tokens[:, 2:]  # The first token does not reveal the step.
        error = optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()
        return error, (jnp.mean(logits.argmax(-1) == targets), routing)

    grads, (accuracy, routing) = nnx.grad(loss, has_aux=True)(model)
    optimizer.update(model, grads)
    model.moe.router.update_bias(routing, rate=bias_rate)
    return accuracy, jnp.bincount(routing.experts.ravel(), length=EXPERTS)


def train(bias_rate: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each step's accuracy, and its experts' loads as multiples of the mean."""
    model = Model(nnx.Rngs(seed))
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    rng, history = np.random.default_rng(seed), []
    for _ in range(STEPS):
        start, stride = rng.integers(VOCAB, size=(2, 32, 1))
        tokens = (start + stride * np.arange(8)) % VOCAB
        history.append(train_step(model, optimizer, tokens, bias_rate))
    accuracy, loads = map(np.array, zip(*history, strict=True))
    return accuracy, loads / loads.mean(axis=1, keepdims=True)


def plot(runs: dict[str, np.ndarray], path: str) -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    panels = figure.subplots(1, len(runs), sharey=True)
    for axes, (title, loads) in zip(panels, runs.items(), strict=True):
        axes.plot(np.arange(5, STEPS, 10), loads.reshape(-1, 10, EXPERTS).mean(axis=1))
        axes.set(title=title, xlabel="step")
    panels[0].set(ylabel="each expert's load / mean load", ylim=(0, None))
    figure.savefig(path)


def main(seed: int = 0, path: str = "expert_load.png") -> list[tuple[float, float]]:
    """Returns each run's accuracy and its busiest expert's load, over the last 50 steps."""
    runs, results = {}, []
    for title, bias_rate in {"without the bias update": 0.0, "with it": BIAS_RATE}.items():
        accuracy, runs[title] = train(bias_rate, seed)
        right, loads = accuracy[-50:].mean(), runs[title][-50:].mean(axis=0)
        print(f"{title}: {right:.1%} right, loads {loads.min():.2f}-{loads.max():.2f} of the mean")
        results.append((right, loads.max()))
    plot(runs, path)
    print(f"see {path}")
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", dest="path", default="expert_load.png")
    main(**vars(parser.parse_args()))
