"""Which tensors of a Hugging Face checkpoint make up each of the decoder's weights."""

import dataclasses
import enum
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np

from moe_jax.checkpoints.sources import Source, StoredTensors
from moe_jax.models.config import AttentionConfig, Config, MLAConfig
from moe_jax.models.decoder import Decoder
from moe_jax.models.narrow_layers import NarrowMLA
from moe_jax.models.sharding import Share, Spread
from moe_jax.nn import MLA, Attention, MoE
from moe_jax.nn.basic import MLP, Linear, RMSNorm
from moe_jax.quant.layouts import Format

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Role(enum.Enum):
    """What a weight is for, which decides its precision. Checkpoints hold [out, in]."""

    PLAIN = enum.auto()  # Never quantized, and already in the decoder's orientation.
    ROUTER = enum.auto()
    MATRIX = enum.auto()  # Its parts are joined along the output axis.
    EXPERTS = enum.auto()  # It has one part for each expert.

    @property
    def is_product(self) -> bool:
        """Whether the weight is transposed, and may be quantized."""
        return self in (Role.MATRIX, Role.EXPERTS)


@dataclasses.dataclass(frozen=True)
class Part:
    """A stored tensor, and the view of it that is wanted.

    Attributes:
        rows: those that are read, if not all are, counted over all axes but the last.
        split: the axis of the view along which devices share it, and the size of a share.
    """

    name: str
    shape: tuple[int, ...]
    view: Callable[[np.ndarray], np.ndarray] = np.asarray
    rows: range | None = None
    split: tuple[int, int] | None = None

    def read(self, source: Source, *, as_codes: bool = False) -> Any:
        """The view of its values, or a QArray of its rows."""
        if as_codes:
            assert isinstance(source, StoredTensors)
            return source.codes(self.name, self.shape, self.rows)
        return self.view(source.values(self.name, self.shape, self.rows))

    @property
    def view_shape(self) -> tuple[int, ...]:
        stored = self.shape if self.rows is None else (len(self.rows), self.shape[-1])
        return stored if self.view is np.asarray else self.view(np.broadcast_to(0, stored)).shape

    @property
    def share_shape(self) -> tuple[int, ...]:
        sizes = list(self.view_shape)
        if self.split is not None:
            sizes[self.split[0]] = self.split[1]
        return tuple(sizes)


@dataclasses.dataclass(frozen=True)
class Weight:
    owner: Any
    attribute: str
    role: Role
    parts: list[Part]
    stored: Format | None = None  # Of a product whose parts are all quantized, and alike.

    @property
    def spread(self) -> Spread:
        """How it lies on a mesh."""
        if self.role is not Role.EXPERTS and self.parts[0].split is None:
            return Spread.WHOLE
        return Spread.STACKED if self.role is Role.MATRIX else Spread.SPLIT


def weights(model: Decoder, stored: Container[str], *, quantized: bool) -> Iterator[Weight]:
    """Every weight of `model`. The head comes first, while there is memory to convert it in."""
    config = model.config
    share = model.sharding.share if model.sharding else Share.of(config)
    shape = (config.vocab_size, config.hidden)
    table = Part(table_name(config, stored), shape, split=(0, share.vocab_size))
    has_own_head = has_quantized_head(stored) or not config.tied_head
    head = dataclasses.replace(table, name=HEAD) if has_own_head else table
    yield _matrix(model.head, head)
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
            shape = (config.dense_width, config.hidden)
            yield from _mlp(block.ffn, f"{layer}.mlp", shape, share.dense_width)
            continue
        prefix = f"{layer}.{'block_sparse_moe' if config.model_type == 'granitemoe' else 'mlp'}"
        yield from _moe(block.ffn, prefix, config, stored)
        if block.ffn.shared is not None:
            shape = (config.moe.num_shared * config.moe.width, config.hidden)
            yield from _mlp(block.ffn.shared, f"{prefix}.shared_experts", shape, share.shared_width)


def table_name(config: Config, stored: Container[str]) -> str:
    """Of two tied matrices, either may be the one that is stored."""
    return HEAD if config.tied_head and HEAD in stored and TABLE not in stored else TABLE


def has_quantized_head(stored: Container[str]) -> bool:
    return f"{HEAD}_scale" in stored or f"{HEAD}_scale_inv" in stored


def _by_rows(name: str, shape: tuple[int, int], share: int) -> Part:
    return Part(f"{name}.weight", shape, split=(0, share))


def _by_columns(name: str, shape: tuple[int, int], share: int) -> Part:
    return Part(f"{name}.weight", shape, split=(1, share))


def _block(number: int, size: int) -> range:
    return range(number * size, (number + 1) * size)


def _norm(norm: RMSNorm, name: str) -> Weight:
    return Weight(norm, "scale", Role.PLAIN, [Part(f"{name}.weight", norm.scale.shape)])


def _matrix(linear: Linear, *parts: Part) -> Weight:
    return Weight(linear, "kernel", Role.MATRIX, list(parts))


def _attention(layer: Attention, prefix: str, sizes: AttentionConfig) -> Iterator[Weight]:
    hidden, width = layer.hidden, sizes.head_dim
    queries, own_queries = sizes.num_heads * width, layer.num_heads * width
    keys, own_keys = sizes.num_kv_heads * width, layer.num_kv_heads * width
    yield _matrix(
        layer.qkv,
        _by_rows(f"{prefix}.q_proj", (queries, hidden), own_queries),
        _by_rows(f"{prefix}.k_proj", (keys, hidden), own_keys),
        _by_rows(f"{prefix}.v_proj", (keys, hidden), own_keys),
    )
    yield _matrix(layer.out, _by_columns(f"{prefix}.o_proj", (hidden, queries), own_queries))


def _mla(layer: MLA, prefix: str, sizes: MLAConfig) -> Iterator[Weight]:
    hidden, nope, rank, v_dim = layer.hidden, sizes.nope_dim, sizes.kv_rank, sizes.v_dim
    heads, own_heads, q_dim = sizes.num_heads, layer.num_heads, nope + sizes.rope_dim

    def queries(name: str, inputs: int) -> Part:
        return _by_rows(f"{prefix}.{name}", (heads * q_dim, inputs), own_heads * q_dim)

    kv = Part(f"{prefix}.kv_a_proj_with_mqa.weight", (rank + sizes.rope_dim, hidden))
    if sizes.q_rank and layer.q_norm is not None and layer.q_up is not None:
        yield _norm(layer.q_norm, f"{prefix}.q_a_layernorm")
        yield _matrix(layer.q_up, queries("q_b_proj", sizes.q_rank))
        yield _matrix(layer.q_kv, Part(f"{prefix}.q_a_proj.weight", (sizes.q_rank, hidden)), kv)
    elif isinstance(layer, NarrowMLA):
        yield _matrix(layer.q, queries("q_proj", hidden))
        yield _matrix(layer.q_kv, kv)
    else:
        yield _matrix(layer.q_kv, queries("q_proj", hidden), kv)
    yield _norm(layer.kv_norm, f"{prefix}.kv_a_layernorm")

    kv_up, by_head = (f"{prefix}.kv_b_proj.weight", (heads * (nope + v_dim), rank)), (0, own_heads)
    w_uk = Part(*kv_up, lambda w: w.reshape(heads, -1, rank)[:, :nope], split=by_head)
    w_uv = Part(*kv_up, lambda w: w.reshape(heads, -1, rank)[:, nope:].mT, split=by_head)
    yield Weight(layer, "w_uk", Role.PLAIN, [w_uk])
    yield Weight(layer, "w_uv", Role.PLAIN, [w_uv])
    out = _by_columns(f"{prefix}.o_proj", (hidden, heads * v_dim), own_heads * v_dim)
    yield _matrix(layer.out, out)


def _mlp(mlp: MLP, prefix: str, shape: tuple[int, int], share: int) -> Iterator[Weight]:
    gate, up = (_by_rows(f"{prefix}.{name}_proj", shape, share) for name in ("gate", "up"))
    yield _matrix(mlp.gate_up, gate, up)
    yield _matrix(mlp.down, _by_columns(f"{prefix}.down_proj", shape[::-1], share))


def _moe(moe: MoE, prefix: str, config: Config, stored: Container[str]) -> Iterator[Weight]:
    experts, hidden, width = config.moe.num_experts, config.hidden, config.moe.width
    granite = config.model_type == "granitemoe"
    # The names that transformers writes with `save_original_format=False`.
    gate_up, down = f"{prefix}.experts.gate_up_proj", f"{prefix}.experts.down_proj"
    router = f"{prefix}.router.weight" if granite else f"{prefix}.gate.weight"
    if granite and router not in stored:
        router = f"{prefix}.router.layer.weight"
    is_stacked = gate_up in stored
    # Granite's own files stack the experts, but llmcompressor takes them apart.
    if granite and not is_stacked and f"{prefix}.experts.0.up_proj.weight" not in stored:
        gate_up, down = f"{prefix}.input_linear.weight", f"{prefix}.output_linear.weight"
        is_stacked = True

    yield Weight(moe.router, "kernel", Role.ROUTER, [Part(router, (experts, hidden), np.transpose)])
    if config.moe.use_bias:
        bias = Part(f"{prefix}.gate.e_score_correction_bias", (experts,))
        yield Weight(moe.router, "bias", Role.ROUTER, [bias])

    def part(projection: str, expert: int) -> Part:
        if not is_stacked:
            shape = (hidden, width) if projection == "down" else (width, hidden)
            return Part(f"{prefix}.experts.{expert}.{projection}_proj.weight", shape)
        if projection == "down":
            return Part(down, (experts, hidden, width), rows=_block(expert, hidden))
        rows = _block(2 * expert + (projection == "up"), width)
        return Part(gate_up, (experts, 2 * width, hidden), rows=rows)

    for projection in ("gate", "up", "down"):
        yield Weight(moe, projection, Role.EXPERTS, [part(projection, e) for e in range(experts)])
