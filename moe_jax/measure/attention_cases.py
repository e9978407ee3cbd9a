"""The cases of the ops that read a paged cache."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.typing import ArrayLike

import moe_jax as mj
from moe_jax.measure.cases import Case, Operands
from moe_jax.ops.core.call import Implementation
from moe_jax.ops.core.target import Target
from moe_jax.quant import to_layout, total_bytes
from moe_jax.quant.layouts import round_up
from moe_jax.quant.layouts.tpu import LANES


@dataclasses.dataclass(frozen=True, kw_only=True)
class PagedCase(Case):
    """Causal attention over shuffled pages, with `queries` new tokens in each sequence."""

    heads: int
    lengths: tuple[int, ...]
    queries: int = 1
    page_size: int = 64

    @property
    def tokens(self) -> int:
        return len(self.lengths) * self.queries

    @property
    def most_keys(self) -> int | None:
        """How many keys a query sees at most, if that is limited."""
        return None

    @property
    def positions(self) -> np.ndarray:
        """Of each query in its sequence."""
        return (np.array(self.lengths)[:, None] - self.queries + np.arange(self.queries)).ravel()

    def keys_in(self, tokens: ArrayLike) -> np.ndarray:
        return np.asarray(tokens)

    @property
    def page_counts(self) -> np.ndarray:
        return -(-self.keys_in(self.lengths) // self.page_size)

    @property
    def visible_pairs(self) -> int:
        return int(self.keys_in(self.positions + 1).clip(0, self.most_keys).sum())

    def cache(self, key: Array, *row: int) -> Array:
        """NaN past the end of each sequence."""
        table = self.block_table()
        remaining = self.keys_in(self.lengths)[:, None] - self.page_size * np.arange(table.shape[1])
        filled = remaining[table >= 0][table[table >= 0].argsort()]
        in_use = jnp.arange(self.page_size) < jax.lax.optimization_barrier(filled)[:, None]
        values = self.normal(key, *in_use.shape, *row)
        return jnp.where(in_use.reshape(in_use.shape + (1,) * len(row)), values, jnp.nan)

    def block_table(self) -> np.ndarray:
        counts = self.page_counts
        table = np.full((len(counts), counts.max()), -1, np.int32)
        in_use = np.arange(counts.max()) < counts[:, None]
        table[in_use] = np.random.default_rng(0).permutation(counts.sum())
        return table

    def paging(self) -> Operands:
        kv_lens = jnp.array(self.lengths, jnp.int32)
        q_lens = jnp.full_like(kv_lens, self.queries) if self.queries > 1 else None
        return jnp.asarray(self.block_table()), kv_lens, q_lens

    def sampled_paging(self, rows: Array, table: Array, kv_lens: Array) -> Operands:
        """Each sampled query becomes a sequence of its own, ending at that query."""
        sequence, query = jnp.divmod(rows, self.queries)
        return table[sequence], kv_lens[sequence] - (self.queries - 1 - query), None

    def call(self, *operands: Any, implementation: Implementation | None) -> Any:
        *arrays, q_lens = operands
        queries = {"q_lens": q_lens, "max_q_len": None if q_lens is None else self.queries}
        op = getattr(mj, self.op)
        return op(*arrays, implementation=implementation, **queries, **self.options())

    def unread_bytes(self, *operands: Any) -> int:
        places = int(self.page_counts.sum()) * self.page_size
        reach = self.most_keys and self.most_keys + self.queries - 1
        read = int(self.keys_in(self.lengths).clip(0, reach).sum())
        return total_bytes(operands[-5:-3]) * (places - read) // places


@dataclasses.dataclass(frozen=True, kw_only=True)
class MlaAttention(PagedCase):
    op = "mla_attention"
    latent: int = 512
    rope: int = 64
    int8_cache: bool = False

    def operands(self, key: Array, device_kind: str | None) -> Operands:
        keys = jax.random.split(key, 4)
        is_tpu = _is_tpu(device_kind)
        latent: Any = self.cache(keys[2], self.latent)
        if self.int8_cache:
            layout = "tpu_pages" if is_tpu else "plain"
            latent = to_layout(mj.quantize(latent, "int8", axis=-1), layout)
        q_rope = self.normal(keys[1], self.tokens, self.heads, self.rope)
        rope = self.cache(keys[3], self.rope)
        if is_tpu and not self.edge:
            q_rope, rope = _in_whole_lanes(q_rope), _in_whole_lanes(rope)
        q_latent = self.normal(keys[0], self.tokens, self.heads, self.latent)
        return q_latent, q_rope, latent, rope, *self.paging()

    def options(self) -> dict[str, Any]:
        return {"scale": (self.latent + self.rope) ** -0.5}

    def sample(self, rows: Array, *operands: Any) -> Operands:
        paging = self.sampled_paging(rows, *operands[4:6])
        return operands[0][rows], operands[1][rows], *operands[2:4], *paging

    def operations(self) -> int:
        return 2 * self.visible_pairs * self.heads * (2 * self.latent + self.rope)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PagedAttention(PagedCase):
    op = "paged_attention"
    kv_heads: int
    head_size: int
    value_size: int | None = None
    window: int | None = None

    @property
    def value_width(self) -> int:
        return self.value_size or self.head_size

    @property
    def most_keys(self) -> int | None:
        return self.window

    def operands(self, key: Array, device_kind: str | None) -> Operands:
        keys = jax.random.split(key, 3)
        arrays = [
            self.normal(keys[0], self.tokens, self.heads, self.head_size),
            self.cache(keys[1], self.kv_heads, self.head_size),
            self.cache(keys[2], self.kv_heads, self.value_width),
        ]
        if _is_tpu(device_kind) and not self.edge:
            arrays = [_in_whole_lanes(x) for x in arrays]
        return *arrays, *self.paging()

    def options(self) -> dict[str, Any]:
        return {"scale": self.head_size**-0.5} | ({"window": self.window} if self.window else {})

    def sample(self, rows: Array, *operands: Any) -> Operands:
        return operands[0][rows], *operands[1:3], *self.sampled_paging(rows, *operands[3:5])

    def operations(self) -> int:
        return 2 * self.visible_pairs * self.heads * (self.head_size + self.value_width)


def _is_tpu(device_kind: str | None) -> bool:
    target = Target.of_kind(device_kind) if device_kind else Target.expected_for(())
    return target.platform == "tpu"


def _in_whole_lanes(x: Array) -> Array:
    """As the layers pad their caches on a TPU. The edge cases leave it to the kernels."""
    return round_up(x, LANES)
