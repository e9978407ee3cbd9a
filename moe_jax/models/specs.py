"""What a decoder's layers are. A spec holds a layer's keywords, and builds one device's share."""

import dataclasses
from typing import Any, Literal

from moe_jax.models.distributed.sharding import Sharding, share
from moe_jax.nn import MLA, NSA, Attention, Indexer, MoE, Yarn
from moe_jax.nn.basic import MLP


@dataclasses.dataclass(frozen=True)
class MLASpec:
    num_heads: int
    q_rank: int | None
    kv_rank: int
    nope_dim: int
    rope_dim: int
    v_dim: int
    rope_theta: float
    rope_interleaved: bool
    yarn: Yarn | None
    indexer: Indexer | None = None  # Without one, it reads what the latest layer with one chose.

    def build(self, hidden: int, sharding: Sharding | None, **options: Any) -> MLA:
        options |= vars(self) | {"num_heads": share(sharding, self.num_heads, self.v_dim)}
        # Devices split the queries but not the latent, so one matrix cannot hold both.
        layer = MLA(hidden, fuse_query=sharding is None, **options)
        if sharding:
            layer.split_over(sharding.axes, self.num_heads)
        return layer


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope_dim: int
    scale: float
    rope_theta: float
    rope_interleaved: bool
    yarn: Yarn | None
    norm_eps: float
    qkv_bias: bool = False
    qk_norm: Literal["head", "all_heads"] | None = None
    clip: float | None = None
    window: int | None = None

    def build(self, hidden: int, sharding: Sharding | None, **options: Any) -> Attention:
        ratio = self.num_heads // self.num_kv_heads
        kv_heads = share(sharding, self.num_kv_heads, ratio * self.head_dim)
        options |= vars(self) | {"num_heads": ratio * kv_heads, "num_kv_heads": kv_heads}
        layer = Attention(hidden, **options)
        if sharding and self.qk_norm == "all_heads":
            for norm, heads in ((layer.q_norm, self.num_heads), (layer.k_norm, self.num_kv_heads)):
                norm.split_over(sharding.axes, heads * self.head_dim)
        return layer


@dataclasses.dataclass(frozen=True)
class NSASpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    v_dim: int
    rope_dim: int
    scale: float | None
    rope_theta: float
    rope_interleaved: bool
    yarn: Yarn | None
    block: int
    stride: int
    select_block: int
    num_selected: int
    window: int
    max_segments: int

    def build(self, hidden: int, sharding: Sharding | None, **options: Any) -> NSA:
        ratio = self.num_heads // self.num_kv_heads
        kv_heads = share(sharding, self.num_kv_heads, ratio * self.v_dim)
        options |= vars(self) | {"num_heads": ratio * kv_heads, "num_kv_heads": kv_heads}
        # A decoder gives padding an id of its own, which must not cut a sequence in two.
        return NSA(hidden, join_segments=True, **options)


@dataclasses.dataclass(frozen=True)
class MLPSpec:
    width: int

    def build(self, hidden: int, sharding: Sharding | None, **options: Any) -> MLP:
        init, dtype, rngs = (options[key] for key in ("kernel_init", "param_dtype", "rngs"))
        return MLP(hidden, share(sharding, self.width), init, dtype, rngs)


@dataclasses.dataclass(frozen=True)
class MoESpec:
    width: int
    num_experts: int
    top_k: int
    shared_width: int = 0
    gated_shared: bool = False
    scoring: str = "softmax"
    num_groups: int = 1
    top_groups: int | None = None
    group_score: str = "max"
    normalize: bool = True
    scale: float = 1.0
    use_bias: bool = False

    def build(self, hidden: int, sharding: Sharding | None, **options: Any) -> MoE:
        """With all experts. Loading deals them out, and gives the layer its exchange."""
        options |= vars(self) | {"shared_width": share(sharding, self.shared_width)}
        return MoE(hidden, **options)


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    attention: MLASpec | AttentionSpec | NSASpec
    ffn: MLPSpec | MoESpec

    @property
    def moe(self) -> MoESpec | None:
        return self.ffn if isinstance(self.ffn, MoESpec) else None

    @property
    def indexer(self) -> Indexer | None:
        return self.attention.indexer if isinstance(self.attention, MLASpec) else None
