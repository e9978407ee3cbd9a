"""The task and the one-layer model that nsa_retrieval.py and dsa_retrieval.py train.

A sequence is a list of records in random order, and then questions. A record is a block of tokens
that each hold its name, a field and a random value. A question holds a name and a field, and its
answer is that value.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

RECORDS, FIELDS, VALUES, QUESTIONS = 16, 8, 16, 64
CONTEXT = RECORDS * FIELDS
HIDDEN, WINDOW, BATCH = 64, 16, 8
ROPE_THETA = 1e8  # Most features barely turn, so they can match at any distance.


def sample(rng: np.random.Generator, batch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Tokens as (name, field, value), the answers, and the positions that hold them."""
    names = rng.permuted(np.tile(np.arange(RECORDS), (batch, 1)), axis=1).repeat(FIELDS, axis=1)
    fields = rng.permuted(np.tile(np.arange(FIELDS), (batch, RECORDS, 1)), axis=2)
    values = rng.integers(VALUES, size=(batch, CONTEXT))
    facts = np.stack([names, fields.reshape(batch, CONTEXT), values], axis=-1)
    # Never the first block or the last ones, which NSA reads without having to find them.
    sources = rng.integers(FIELDS, CONTEXT - WINDOW, size=(batch, QUESTIONS))
    asked = np.take_along_axis(facts, sources[..., None], axis=1)
    questions = asked + np.array([RECORDS, FIELDS, 0])  # Questions have words of their own.
    questions[..., 2] = VALUES
    return np.concatenate([facts, questions], axis=1), asked[..., 2], sources


def held_out(seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sequences that are never trained on."""
    return sample(np.random.default_rng([seed, 1]), 64)


class Model(nnx.Module):
    def __init__(self, new_attention: Callable[..., Any], rngs: nnx.Rngs):
        words, init = 2 * (RECORDS + FIELDS) + VALUES + 1, nnx.initializers.normal(3**-0.5)
        self.embedding = nnx.Embed(words, HIDDEN, embedding_init=init, rngs=rngs)
        self.attention = new_attention(rngs=rngs)
        self.head = nnx.Linear(HIDDEN, VALUES, rngs=rngs)

    def embed(self, tokens: jax.Array) -> jax.Array:
        return self.embedding(tokens + jnp.array([0, 2 * RECORDS, 2 * (RECORDS + FIELDS)])).sum(-2)

    def logits(self, x: jax.Array) -> jax.Array:
        """Of each question."""
        return self.head(x)[:, CONTEXT:]


def cross_entropy(logits: jax.Array, answers: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, answers).mean()


def train(
    name: str,
    model: Model,
    loss: Callable[[Model, jax.Array, jax.Array], jax.Array],
    steps: int,
    rng: np.random.Generator,
    rate: float = 3e-3,
    trained: nnx.filterlib.Filter = nnx.Param,
) -> None:
    """Lowers `loss(model, tokens, answers)` by changing the `trained` weights."""
    schedule = optax.linear_schedule(rate, 0, steps // 4, transition_begin=steps - steps // 4)
    optimizer = nnx.Optimizer(model, optax.adam(schedule, b2=0.99), wrt=trained)

    @nnx.jit
    def train_step(model: Model, optimizer: nnx.Optimizer, *batch: Any) -> jax.Array:
        value, grads = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, trained))(model, *batch)
        optimizer.update(model, grads)
        return value

    for step in range(1, steps + 1):
        value = train_step(model, optimizer, *sample(rng, BATCH)[:2])
        if step % 100 == 0:
            print(f"{name}, step {step}: loss {value:.3f}")
