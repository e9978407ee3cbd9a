"""Trains one NSA layer to look facts up far outside its window, and plots the blocks it selects.

A sequence is a list of records in random order, and then questions. A record is a block of tokens
that each hold its name, a field and a random value. A question holds a name and a field, and its
answer is that value. Compression blurs a record's values, so the compressed branch can only find
the record; the selected branch has to read the field. Needs the `examples` extra.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure

import moe_jax as mj

RECORDS, FIELDS, VALUES, QUESTIONS = 16, 8, 16, 64
CONTEXT = RECORDS * FIELDS
HIDDEN, WINDOW, BATCH, STEPS = 64, 16, 8, 600
ALL_BRANCHES = ("compressed", "selected", "window")


def sample(rng: np.random.Generator, batch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Tokens as (name, field, value), the answers, and the positions that hold them."""
    names = rng.permuted(np.tile(np.arange(RECORDS), (batch, 1)), axis=1).repeat(FIELDS, axis=1)
    fields = rng.permuted(np.tile(np.arange(FIELDS), (batch, RECORDS, 1)), axis=2)
    values = rng.integers(VALUES, size=(batch, CONTEXT))
    facts = np.stack([names, fields.reshape(batch, CONTEXT), values], axis=-1)
    # Never the first block or the last ones, which a query reads without having to find them.
    sources = rng.integers(FIELDS, CONTEXT - WINDOW, size=(batch, QUESTIONS))
    asked = np.take_along_axis(facts, sources[..., None], axis=1)
    questions = asked + np.array([RECORDS, FIELDS, 0])  # Questions have words of their own.
    questions[..., 2] = VALUES
    return np.concatenate([facts, questions], axis=1), asked[..., 2], sources


class Model(nnx.Module):
    def __init__(self, branches: tuple[str, ...], rngs: nnx.Rngs):
        init = nnx.initializers.normal(3**-0.5)
        self.embed = nnx.Embed(
            2 * (RECORDS + FIELDS) + VALUES + 1, HIDDEN, embedding_init=init, rngs=rngs
        )
        self.attention = mj.nn.NSA(
            HIDDEN,
            2,
            num_kv_heads=1,
            block=FIELDS,
            stride=FIELDS // 2,
            select_block=FIELDS,
            num_selected=4,  # Three are fixed, which leaves one to choose.
            window=WINDOW,
            branches=branches,
            rope_theta=1e8,  # Most features barely turn, so they can match at any distance.
            rngs=rngs,
        )
        self.head = nnx.Linear(HIDDEN, VALUES, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each question's logits and selected blocks."""
        x = self.embed(tokens + jnp.array([0, 2 * RECORDS, 2 * (RECORDS + FIELDS)])).sum(axis=-2)
        y, blocks = self.attention(x, return_blocks=True)
        return self.head(x + y)[:, CONTEXT:], blocks[:, CONTEXT:, 0]


@nnx.jit
def train_step(
    model: Model, optimizer: nnx.Optimizer, tokens: jax.Array, answers: jax.Array
) -> jax.Array:
    def loss(model: Model) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(tokens)[0], answers).mean()

    value, grads = nnx.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    return value


def train(branches: tuple[str, ...], steps: int, seed: int) -> Model:
    model, rng = Model(branches, nnx.Rngs(seed)), np.random.default_rng(seed)
    schedule = optax.linear_schedule(3e-3, 0, steps // 4, transition_begin=steps - steps // 4)
    optimizer = nnx.Optimizer(model, optax.adam(schedule, b2=0.99), wrt=nnx.Param)
    for step in range(1, steps + 1):
        loss = train_step(model, optimizer, *sample(rng, BATCH)[:2])
        if step % 100 == 0:
            print(f"{' + '.join(branches)}, step {step}: loss {loss:.3f}")
    return model


def plot(blocks: np.ndarray, sources: np.ndarray, path: str) -> None:
    """One sequence's questions, each with the blocks that it read and the one it needed."""
    questions = np.arange(QUESTIONS)
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(questions.repeat(blocks.shape[1]), blocks.ravel(), "s", c="skyblue", label="selected")
    axes.plot(questions, sources // FIELDS, ".", c="black", ms=4, label="holds the answer")
    oldest = (CONTEXT + questions - WINDOW + 1) // FIELDS
    axes.step(questions, oldest - 0.5, c="firebrick", where="mid", label="start of the window")
    axes.set(xlabel="question", ylabel=f"block of {FIELDS} tokens")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path)


def main(steps: int = STEPS, seed: int = 0, path: str = "nsa_blocks.png") -> tuple[float, ...]:
    """Returns the accuracy of NSA and of the window alone, and how often the block was found."""
    predict = nnx.jit(Model.__call__)
    tokens, answers, sources = sample(np.random.default_rng([seed, 1]), 64)  # Never trained on.
    logits, blocks = jax.device_get(predict(train(ALL_BRANCHES, steps, seed), tokens))
    window_logits, _ = jax.device_get(predict(train(("window",), steps, seed), tokens))
    is_found = (blocks == sources[..., None] // FIELDS).any(axis=-1)
    right, window_right = (np.mean(each.argmax(-1) == answers) for each in (logits, window_logits))
    print(f"NSA: {right:.1%} right")
    print(f"the window alone: {window_right:.1%} right")
    print(f"chance: {1 / VALUES:.1%}")
    print(f"the answer's block was selected for {is_found.mean():.1%}; see {path}")
    plot(blocks[0], sources[0], path)
    return right, window_right, is_found.mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", dest="path", default="nsa_blocks.png")
    main(**vars(parser.parse_args()))
