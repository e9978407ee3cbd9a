"""The cases of Native Sparse Attention's branches, with the paper's block sizes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.typing import ArrayLike

import moe_jax as mj
from moe_jax.measure.attention_cases import PagedAttention
from moe_jax.measure.cases import Operands
from moe_jax.ops.core.call import Implementation

_BLOCK, _STRIDE, _SELECT_BLOCK, _NUM_SELECTED = 32, 16, 64, 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class NsaCompressedAttention(PagedAttention):
    op = "nsa_compressed_attention"

    def keys_in(self, tokens: ArrayLike) -> np.ndarray:
        return np.maximum((np.asarray(tokens) - _BLOCK) // _STRIDE + 1, 0)

    def call(self, *operands: Any, implementation: Implementation | None) -> Any:
        return mj.nsa_compressed_attention(
            *operands[:-1],
            scale=self.head_size**-0.5,
            block=_BLOCK,
            stride=_STRIDE,
            select_block=_SELECT_BLOCK,
            num_selected=_NUM_SELECTED,
            implementation=implementation,
            **self.options(operands[-1]),
        )

    def undecided_rows(self) -> int:
        # Where the last block taken and the first left score almost alike, either is right.
        return 0 if self.edge else self.tokens // 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class NsaSelectedAttention(PagedAttention):
    """Each query has random blocks, so neighbours share fewer than in a trained model."""

    op = "nsa_selected_attention"

    @property
    def most_keys(self) -> int:
        return _NUM_SELECTED * _SELECT_BLOCK

    def operands(self, key: Array, device_kind: str | None) -> Operands:
        positions = (
            np.array(self.lengths)[:, None] - self.queries + np.arange(self.queries)
        ).ravel()
        own = jnp.asarray(positions // _SELECT_BLOCK, jnp.int32)[:, None, None]
        # One from each of equal stretches of the past, so that none repeats.
        shape = (self.tokens, self.kv_heads, _NUM_SELECTED)
        stretches = jnp.arange(_NUM_SELECTED) * jnp.maximum((own + 1) // _NUM_SELECTED, 1)
        blocks = stretches + jax.random.randint(key, shape, 0, (own + 1) // _NUM_SELECTED)
        return blocks, *super().operands(key, device_kind)

    def call(self, *operands: Any, implementation: Implementation | None) -> Any:
        blocks, q, k_cache, v_cache, table, kv_lens, q_lens = operands
        return mj.nsa_selected_attention(
            *(q, k_cache, v_cache, table, kv_lens),
            blocks,
            scale=self.head_size**-0.5,
            select_block=_SELECT_BLOCK,
            q_lens=q_lens,
            implementation=implementation,
        )

    def sample(self, rows: Array, *operands: Any) -> Operands:
        return operands[0][rows], *super().sample(rows, *operands[1:])
