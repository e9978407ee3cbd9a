"""Our side of the comparison with llama.cpp: a jitted `model.step`, with logits on the host."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from peer_measures import Tensor, sizes

import moe_jax as mj
from moe_jax.models import Decoder
from moe_jax.nn.mla import LatentCache

PAGE_SIZE = 64


class Session:
    """One sequence in a paged cache."""

    def __init__(self, model: Decoder, capacity: int):
        pages = -(-capacity // PAGE_SIZE)
        self.model, self.length = model, 0
        self.table = np.arange(pages, dtype=np.int32)[None]
        self.cache = model.init_cache(pages, PAGE_SIZE)
        weights, structure = jax.tree.flatten(model)  # Once, rather than at every step.

        @functools.partial(jax.jit, donate_argnums=1)
        def step(weights: Any, cache: Any, tokens: Any, table: Any, kv_lens: Any) -> Any:
            q_lens = None if len(tokens) == 1 else np.int32([len(tokens)])
            return structure.unflatten(weights).step(tokens, cache, table, kv_lens, q_lens=q_lens)

        self.step = functools.partial(step, weights)

    def feed(self, ids: list[int]) -> np.ndarray:
        self.length += len(ids)
        kv_lens = np.int32([self.length])
        logits, self.cache = self.step(self.cache, np.int32(ids), self.table, kv_lens)
        return np.asarray(logits)[0]

    def rewind(self, length: int) -> None:
        self.length = length

    def repeated(self, length: int, copies: int, capacity: int) -> "Session":
        """A session that holds this one's first `length` tokens, `copies` times over.

        The cache must be a latent one. Each copy's rotary keys are turned to its positions.
        """
        session = Session(self.model, capacity)
        positions = jnp.arange(session.table.size * PAGE_SIZE).reshape(-1, PAGE_SIZE)
        sources = positions % length
        where = jnp.divmod(sources, PAGE_SIZE)
        session.cache = tuple(
            LatentCache(
                layer.latent[where],
                block.attention.rotary(layer.rope[where][:, :, None], positions - sources)[:, :, 0],
            )
            for block, layer in zip(self.model.blocks, self.cache, strict=True)
        )
        session.length = length * copies
        return session


def model_sizes(model: Decoder) -> dict[str, float]:
    def arrays(tree: Any) -> list[Any]:
        return jax.tree.leaves(tree, is_leaf=lambda leaf: isinstance(leaf, mj.QArray))

    layers = model.moe_layers
    routed = {id(w) for w in arrays([(ffn.gate, ffn.up, ffn.down) for ffn in layers])}
    tables = {id(w) for w in arrays(model.embedding)}
    tensors = [
        Tensor(
            0 if id(w) in tables and model.config.tied_head else math.prod(w.shape),
            w.nbytes,
            is_routed=id(w) in routed,
            is_looked_up=id(w) in tables,
        )
        for w in arrays(model)
    ]
    return sizes(tensors, model.config.moes[0].top_k / model.config.moes[0].num_experts)
