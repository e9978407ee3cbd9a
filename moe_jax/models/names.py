"""Which tensors of a Hugging Face checkpoint make up each of the decoder's weights."""

import dataclasses
import enum
from collections.abc import Callable, Container, Iterator

import numpy as np
from flax import nnx

from moe_jax.models.config import AttentionConfig, Config, MLAConfig
from moe_jax.models.decoder import Decoder
from moe_jax.nn import MLA, Attention, MoE
from moe_jax.nn.basic import MLP, Linear, RMSNorm


class Role(enum.Enum):
    """What a weight is for, which decides its precision. Checkpoints hold [out, in]."""

    PLAIN = enum.auto()  # Never quantized, and already in the decoder's orientation.
    ROUTER = enum.auto()
    MATRIX = enum.auto()  # Its parts are joined along the output axis.
    EXPERTS = enum.auto()  # It has one part for each expert.


@dataclasses.dataclass(frozen=True)
class Part:
    """A stored tensor, and the view of it that is wanted."""

    name: str
    shape: tuple[int, ...]
    view: Callable[[np.ndarray], np.ndarray] = np.asarray


@dataclasses.dataclass(frozen=True)
class Weight:
    owner: nnx.Module
    attribute: str
    role: Role
    parts: list[Part]


def weights(model: Decoder, stored: Container[str], *, quantized: bool) -> Iterator[Weight]:
    """Every weight of `model`. The head comes first, while there is memory to convert it in."""
    config = model.config
    table = Part("model.embed_tokens.weight", (config.vocab_size, config.hidden))
    yield _matrix(model.head, table if config.tied_head else Part("lm_head.weight", table.shape))
    # A quantized head is packed for products, so even a tied one cannot serve for lookups.
    if quantized or not config.tied_head:
        yield Weight(model, "embedding", Role.PLAIN, [table])
    yield _norm(model.norm, "model.norm")
    for index, block in enumerate(model.blocks):
        layer = f"model.layers.{index}"
        yield _norm(block.attention_norm, f"{layer}.input_layernorm")
        yield _norm(block.ffn_norm, f"{layer}.post_attention_layernorm")
        match block.attention, config.attention:
            case MLA() as attention, MLAConfig() as sizes:
                yield from _mla(attention, f"{layer}.self_attn", sizes)
            case Attention() as attention, AttentionConfig() as sizes:
                yield from _attention(attention, f"{layer}.self_attn", sizes)
        if isinstance(block.ffn, MLP):
            yield from _mlp(block.ffn, f"{layer}.mlp", config.hidden, config.dense_width)
        else:
            ffn = "block_sparse_moe" if config.model_type == "granitemoe" else "mlp"
            yield from _moe(block.ffn, f"{layer}.{ffn}", config, stored)


def _norm(norm: RMSNorm, name: str) -> Weight:
    return Weight(norm, "scale", Role.PLAIN, [Part(f"{name}.weight", norm.scale.shape)])


def _matrix(linear: Linear, *parts: Part) -> Weight:
    return Weight(linear, "kernel", Role.MATRIX, list(parts))


def _attention(layer: Attention, prefix: str, sizes: AttentionConfig) -> Iterator[Weight]:
    queries, keys = sizes.num_heads * sizes.head_dim, sizes.num_kv_heads * sizes.head_dim
    yield _matrix(
        layer.qkv,
        Part(f"{prefix}.q_proj.weight", (queries, layer.hidden)),
        Part(f"{prefix}.k_proj.weight", (keys, layer.hidden)),
        Part(f"{prefix}.v_proj.weight", (keys, layer.hidden)),
    )
    yield _matrix(layer.out, Part(f"{prefix}.o_proj.weight", (layer.hidden, queries)))


def _mla(layer: MLA, prefix: str, sizes: MLAConfig) -> Iterator[Weight]:
    hidden, heads, nope, rank = layer.hidden, sizes.num_heads, sizes.nope_dim, sizes.kv_rank
    queries = heads * (nope + sizes.rope_dim)
    if sizes.q_rank and layer.q_norm is not None and layer.q_up is not None:
        q = Part(f"{prefix}.q_a_proj.weight", (sizes.q_rank, hidden))
        yield _norm(layer.q_norm, f"{prefix}.q_a_layernorm")
        yield _matrix(layer.q_up, Part(f"{prefix}.q_b_proj.weight", (queries, sizes.q_rank)))
    else:
        q = Part(f"{prefix}.q_proj.weight", (queries, hidden))
    kv = Part(f"{prefix}.kv_a_proj_with_mqa.weight", (rank + sizes.rope_dim, hidden))
    yield _matrix(layer.q_kv, q, kv)
    yield _norm(layer.kv_norm, f"{prefix}.kv_a_layernorm")

    kv_up = (f"{prefix}.kv_b_proj.weight", (heads * (nope + sizes.v_dim), rank))
    w_uk = Part(*kv_up, lambda w: w.reshape(heads, -1, rank)[:, :nope])
    w_uv = Part(*kv_up, lambda w: w.reshape(heads, -1, rank)[:, nope:].swapaxes(1, 2))
    yield Weight(layer, "w_uk", Role.PLAIN, [w_uk])
    yield Weight(layer, "w_uv", Role.PLAIN, [w_uv])
    yield _matrix(layer.out, Part(f"{prefix}.o_proj.weight", (hidden, heads * sizes.v_dim)))


def _mlp(mlp: MLP, prefix: str, hidden: int, width: int) -> Iterator[Weight]:
    gate, up = (Part(f"{prefix}.{name}_proj.weight", (width, hidden)) for name in ("gate", "up"))
    yield _matrix(mlp.gate_up, gate, up)
    yield _matrix(mlp.down, Part(f"{prefix}.down_proj.weight", (hidden, width)))


def _moe(moe: MoE, prefix: str, config: Config, stored: Container[str]) -> Iterator[Weight]:
    experts, hidden, width = config.moe.num_experts, config.hidden, config.moe.width
    granite = config.model_type == "granitemoe"
    # The names that transformers writes with `save_original_format=False`.
    gate_up, down = f"{prefix}.experts.gate_up_proj", f"{prefix}.experts.down_proj"
    router = f"{prefix}.router.weight" if granite else f"{prefix}.gate.weight"
    if granite and gate_up not in stored:
        gate_up, down = f"{prefix}.input_linear.weight", f"{prefix}.output_linear.weight"
        router = f"{prefix}.router.layer.weight"

    yield Weight(moe.router, "kernel", Role.ROUTER, [Part(router, (experts, hidden), np.transpose)])
    if config.moe.use_bias:
        bias = Part(f"{prefix}.gate.e_score_correction_bias", (experts,))
        yield Weight(moe.router, "bias", Role.ROUTER, [bias])

    def part(projection: str, expert: int) -> Part:
        if not granite and gate_up not in stored:
            shape = (hidden, width) if projection == "down" else (width, hidden)
            return Part(f"{prefix}.experts.{expert}.{projection}_proj.weight", shape)
        if projection == "down":
            return Part(down, (experts, hidden, width), lambda w: w[expert])
        rows = slice(width) if projection == "gate" else slice(width, None)
        return Part(gate_up, (experts, 2 * width, hidden), lambda w: w[expert, rows])

    for projection in ("gate", "up", "down"):
        yield Weight(moe, projection, Role.EXPERTS, [part(projection, e) for e in range(experts)])
    if moe.shared is not None:
        shared_width = config.moe.num_shared * width
        yield from _mlp(moe.shared, f"{prefix}.shared_experts", hidden, shared_width)
