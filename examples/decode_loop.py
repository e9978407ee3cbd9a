"""Greedy decoding with your own loop over `model.step`, as a server of your own would do it."""

import functools

import jax
import numpy as np

import moe_jax as mj

PAGE_SIZE = 16


@functools.partial(jax.jit, donate_argnames="cache")
def step(model, tokens, cache, block_table, kv_lens, q_lens=None):
    logits, cache = model.step(tokens, cache, block_table, kv_lens, q_lens=q_lens)
    return logits.argmax(axis=-1), cache


def decode(model, prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
    lens = np.array([len(prompt) for prompt in prompts])
    pages_each = -(-(lens.max() + max_tokens) // PAGE_SIZE)
    block_table = np.arange(len(prompts) * pages_each).reshape(len(prompts), -1)
    cache = model.init_cache(block_table.size, PAGE_SIZE)

    # Prefill takes the prompts packed end to end. Decode takes one token for each sequence.
    tokens, cache = step(model, np.concatenate(prompts), cache, block_table, lens, q_lens=lens)
    made = [tokens]
    for count in range(1, max_tokens):
        tokens, cache = step(model, tokens, cache, block_table, lens + count)
        made.append(tokens)
    return np.stack(made, axis=1).tolist()


if __name__ == "__main__":
    model = mj.load("tiny", random_weights=True, quantize="int8")
    print(decode(model, [[5, 6, 7], [8]], max_tokens=8))
