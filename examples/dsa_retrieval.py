"""Trains a dense MLA layer to look facts up, then teaches an indexer which tokens it needs.

retrieval.py has the task. The stages are DeepSeek-V3.2's: the indexer first learns alone, under
dense attention, and then everything trains on the chosen tokens. Needs the `examples` extra.
"""

import argparse
import functools

import jax
import numpy as np
from flax import nnx
from retrieval import (
    CONTEXT,
    HIDDEN,
    QUESTIONS,
    ROPE_THETA,
    VALUES,
    Model,
    cross_entropy,
    held_out,
    train,
)

import moe_jax as mj

TOP_K = 8
INDEXER_WEIGHTS = nnx.All(nnx.Param, nnx.PathContains("indexer"))


def new_attention(rngs: nnx.Rngs) -> mj.nn.MLA:
    return mj.nn.MLA(
        HIDDEN,
        2,
        q_rank=32,
        kv_rank=48,
        nope_dim=32,
        rope_dim=4,
        v_dim=16,
        rope_theta=ROPE_THETA,
        indexer=mj.nn.Indexer(top_k=TOP_K, num_heads=2, head_dim=32),
        rngs=rngs,
    )


@functools.partial(jax.jit, static_argnames="dense")
def predict(model: Model, tokens: jax.Array, *, dense: bool) -> jax.Array:
    x = model.embed(tokens)
    return model.logits(x + model.attention.attend(x, dense=dense).out)


def dense_loss(model: Model, tokens: jax.Array, answers: jax.Array) -> jax.Array:
    return cross_entropy(predict(model, tokens, dense=True), answers)


def warm_up_loss(model: Model, tokens: jax.Array, answers: jax.Array) -> jax.Array:
    attended = model.attention.attend(model.embed(tokens), dense=True, with_loss=True)
    return attended.indexer_loss.mean()


def sparse_loss(model: Model, tokens: jax.Array, answers: jax.Array) -> jax.Array:
    """Each term reaches only its own weights."""
    x = model.embed(tokens)
    y, _, indexer_loss = model.attention.attend(x, with_loss=True)
    return cross_entropy(model.logits(x + y), answers) + indexer_loss.mean()


def main(seed: int = 0, sparse_steps: int = 100) -> list[float]:
    """Returns the accuracies that it prints."""
    model, rng = Model(new_attention, nnx.Rngs(seed)), np.random.default_rng(seed)
    tokens, answers, _ = held_out(seed)

    def accuracy(dense: bool = False) -> float:
        return np.mean(np.argmax(predict(model, tokens, dense=dense), axis=-1) == answers)

    train("dense", model, dense_loss, 300, rng)
    right = {"dense": accuracy(dense=True), "untrained indexer": accuracy()}
    train("warm-up", model, warm_up_loss, 100, rng, 1e-2, INDEXER_WEIGHTS)
    right["after the warm-up"] = accuracy()
    if sparse_steps:
        train("sparse", model, sparse_loss, sparse_steps, rng, 3e-4)
        right["after sparse training"] = accuracy()
    print(f"a question sees {CONTEXT + 1} to {CONTEXT + QUESTIONS} tokens; indexers choose {TOP_K}")
    for name, share in right.items():
        print(f"{name}: {share:.1%} right")
    print(f"chance: {1 / VALUES:.1%}")
    return [*right.values()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sparse-steps", type=int, default=100)
    main(**vars(parser.parse_args()))
