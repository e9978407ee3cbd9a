"""The cases of Native Sparse Attention, with the paper's block sizes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.typing import ArrayLike

import moe_jax as mj
from moe_jax.measure.attention_cases import PagedAttention
from moe_jax.measure.cases import Case, Operands
from moe_jax.ops.core.call import Implementation

BLOCK, STRIDE, SELECT_BLOCK, NUM_SELECTED = 32, 16, 64, 16
NSA: dict[str, Any] = {"heads": 64, "kv_heads": 4, "head_size": 192, "value_size": 128}


@dataclasses.dataclass(frozen=True, kw_only=True)
class NsaCompress(Case):
    """Packed sequences. In an edge case, NaN follows the last."""

    op = "nsa_compress"
    lengths: tuple[int, ...]
    width: int
    heads: int = 4
    block: int = BLOCK
    stride: int = STRIDE

    def operands(self, key: Array, device_kind: str | None) -> Operands:
        x_key, weight_key = jax.random.split(key)
        x = self.normal(x_key, sum(self.lengths), self.heads, self.width)
        if self.edge:
            x = jnp.pad(x, ((0, self.block + 1), (0, 0), (0, 0)), constant_values=jnp.nan)
        weight = jax.random.normal(weight_key, (self.block, self.heads))
        return x, weight, jnp.array(self.lengths, jnp.int32)

    def call(self, *operands: Any, implementation: Implementation | None) -> Any:
        return mj.nsa_compress(*operands, stride=self.stride, implementation=implementation)[0]


class NsaCompressedAttention(PagedAttention):
    op = "nsa_compressed_attention"

    def keys_in(self, tokens: ArrayLike) -> np.ndarray:
        return np.maximum((np.asarray(tokens) - BLOCK) // STRIDE + 1, 0)

    def options(self) -> dict[str, Any]:
        sizes = {"block": BLOCK, "stride": STRIDE, "num_selected": NUM_SELECTED}
        return super().options() | sizes | {"select_block": SELECT_BLOCK}

    def undecided_rows(self) -> int:
        # Where the last block taken and the first left score almost alike, either is right.
        return 0 if self.edge else self.tokens // 100


class NsaSelectedAttention(PagedAttention):
    """Each query has random blocks, so neighbours share fewer than in a trained model."""

    op = "nsa_selected_attention"

    @property
    def most_keys(self) -> int:
        return NUM_SELECTED * SELECT_BLOCK

    def operands(self, key: Array, device_kind: str | None) -> Operands:
        own = jnp.asarray(self.positions // SELECT_BLOCK, jnp.int32)[:, None, None]
        # One from each of equal stretches of the past, so that none repeats.
        shape = (self.tokens, self.kv_heads, NUM_SELECTED)
        stretches = jnp.arange(NUM_SELECTED) * jnp.maximum((own + 1) // NUM_SELECTED, 1)
        blocks = stretches + jax.random.randint(key, shape, 0, (own + 1) // NUM_SELECTED)
        return blocks, *super().operands(key, device_kind)

    def call(self, *operands: Any, implementation: Implementation | None) -> Any:
        blocks, q, k_cache, v_cache, table, kv_lens, q_lens = operands
        options: dict[str, Any] = self.options() | {"select_block": SELECT_BLOCK, "q_lens": q_lens}
        return mj.nsa_selected_attention(
            q, k_cache, v_cache, table, kv_lens, blocks, implementation=implementation, **options
        )

    def sample(self, rows: Array, *operands: Any) -> Operands:
        return operands[0][rows], *super().sample(rows, *operands[1:])
