"""The cases of DeepSeek Sparse Attention."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

import moe_jax as mj
from moe_jax.measure.attention_cases import MlaAttention, PagedCase
from moe_jax.measure.cases import Operands
from moe_jax.ops.core.call import Implementation
from moe_jax.quant import total_bytes

TOP_K = 2048


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChooseTokens(PagedCase):
    """The operands are small integers. Every score is then exact, so only one choice is right."""

    op = "choose_tokens"
    head_size: int = 128
    top_k: int = TOP_K

    def operands(self, key: Array, device_kind: str | None) -> Operands:
        keys = jax.random.split(key, 3)
        q = self.normal(keys[0], self.tokens, self.heads, self.head_size)
        weights = jax.random.normal(keys[1], (self.tokens, self.heads))
        floats = q, weights, self.cache(keys[2], self.head_size)
        return *(jnp.rint(4 * x) for x in floats), *self.paging()

    def options(self) -> dict[str, Any]:
        return {"top_k": self.top_k}

    def sample(self, rows: Array, *operands: Any) -> Operands:
        q, weights, k_cache, table, kv_lens, _ = operands
        return q[rows], weights[rows], k_cache, *self.sampled_paging(rows, table, kv_lens)

    def operations(self) -> int:
        return 2 * self.visible_pairs * self.heads * self.head_size

    def unread_bytes(self, *operands: Any) -> int:
        places = int(self.page_counts.sum()) * self.page_size
        return total_bytes(operands[2]) * (places - sum(self.lengths)) // places


@dataclasses.dataclass(frozen=True, kw_only=True)
class MlaSelectedAttention(MlaAttention):
    """Each query has random tokens, so neighbours share fewer than in a trained model."""

    op = "mla_selected_attention"
    top_k: int = TOP_K

    @property
    def most_keys(self) -> int:
        return self.top_k

    def operands(self, key: Array, device_kind: str | None) -> Operands:
        seen = jnp.asarray(self.positions + 1, jnp.int32)[:, None]
        # One from each of equal stretches of the past, so that none repeats.
        stretch = jnp.maximum(seen // self.top_k, 1)
        offsets = jax.random.randint(key, (self.tokens, self.top_k), 0, stretch)
        indices = jnp.arange(self.top_k) * stretch + offsets
        return jnp.where(indices < seen, indices, -1), *super().operands(key, device_kind)

    def call(self, *operands: Any, implementation: Implementation | None) -> Any:
        indices, *arrays, q_lens = operands
        options = self.options() | {"indices": indices, "q_lens": q_lens}
        return mj.mla_attention(*arrays, implementation=implementation, **options)

    def sample(self, rows: Array, *operands: Any) -> Operands:
        return operands[0][rows], *super().sample(rows, *operands[1:])
