"""Trains one NSA layer to look facts up far outside its window, and plots the blocks it selects.

retrieval.py has the task. Compression blurs a record's values, so the compressed branch can only
find the record; the selected branch has to read the field. Needs the `examples` extra.
"""

import argparse
import functools

import jax
import numpy as np
from flax import nnx
from matplotlib.figure import Figure
from retrieval import (
    CONTEXT,
    FIELDS,
    HIDDEN,
    QUESTIONS,
    ROPE_THETA,
    VALUES,
    WINDOW,
    Model,
    cross_entropy,
    held_out,
    train,
)

import moe_jax as mj

STEPS = 600
ALL_BRANCHES = ("compressed", "selected", "window")


def new_attention(branches: tuple[str, ...], rngs: nnx.Rngs) -> mj.nn.NSA:
    return mj.nn.NSA(
        HIDDEN,
        2,
        num_kv_heads=1,
        block=FIELDS,
        stride=FIELDS // 2,
        select_block=FIELDS,
        num_selected=4,  # Three are fixed, which leaves one to choose.
        window=WINDOW,
        branches=branches,
        rope_theta=ROPE_THETA,
        rngs=rngs,
    )


@jax.jit
def predict(model: Model, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each question's logits and selected blocks."""
    x = model.embed(tokens)
    y, blocks = model.attention(x, return_blocks=True)
    return model.logits(x + y), blocks[:, CONTEXT:, 0]


def loss(model: Model, tokens: jax.Array, answers: jax.Array) -> jax.Array:
    return cross_entropy(predict(model, tokens)[0], answers)


def trained(branches: tuple[str, ...], steps: int, seed: int) -> Model:
    model = Model(functools.partial(new_attention, branches), nnx.Rngs(seed))
    train(" + ".join(branches), model, loss, steps, np.random.default_rng(seed))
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
    tokens, answers, sources = held_out(seed)
    logits, blocks = jax.device_get(predict(trained(ALL_BRANCHES, steps, seed), tokens))
    window_logits, _ = jax.device_get(predict(trained(("window",), steps, seed), tokens))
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
