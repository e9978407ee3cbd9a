"""Trains a small language model made of MLA and MoE layers to count in steps.

Each sequence is a, a + d, a + 2d, ... modulo the vocabulary, so predicting a token takes attention
to the two before it. Runs in under a minute on a CPU.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import moe_jax as mj

VOCAB, HIDDEN, EXPERTS, STEPS = 16, 64, 8, 300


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


def balance_loss(routing: mj.Routing) -> jax.Array:
    """About 1 when the experts share the load evenly, and more when a few take it."""
    load = jax.nn.one_hot(routing.experts, EXPERTS).mean(axis=(0, 1, 2))
    shares = routing.scores / routing.scores.sum(axis=-1, keepdims=True)
    return EXPERTS * load @ shares.mean(axis=(0, 1))


@nnx.jit
def train_step(model: Model, optimizer: nnx.Optimizer, tokens: jax.Array) -> jax.Array:
    def loss(model: Model) -> tuple[jax.Array, jax.Array]:
        logits, routing = model(tokens[:, :-1])
        logits, targets = logits[:, 1:], tokens[:, 2:]  # The first token does not reveal the step.
        error = optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()
        return error + 0.01 * balance_loss(routing), jnp.mean(logits.argmax(-1) == targets)

    grads, accuracy = nnx.grad(loss, has_aux=True)(model)
    optimizer.update(model, grads)
    return accuracy


def main() -> float:
    model = Model(nnx.Rngs(0))
    optimizer = nnx.Optimizer(
        model, optax.adam(optax.cosine_decay_schedule(1e-2, STEPS)), wrt=nnx.Param
    )
    rng = np.random.default_rng(0)
    for step in range(STEPS + 1):
        start, stride = rng.integers(VOCAB, size=(2, 32, 1))
        accuracy = float(train_step(model, optimizer, (start + stride * np.arange(8)) % VOCAB))
        if step % 50 == 0:
            print(f"step {step}: accuracy {accuracy:.0%}")
    return accuracy


if __name__ == "__main__":
    main()
