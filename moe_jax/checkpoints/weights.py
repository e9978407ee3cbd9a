"""Which tensors of a Hugging Face checkpoint make up each of the decoder's weights."""

import dataclasses
import enum
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np
from flax import nnx

from moe_jax.checkpoints.sources import Source, StoredTensors
from moe_jax.models.block import Block
from moe_jax.models.config import Config
from moe_jax.models.decoder import Decoder
from moe_jax.models.distributed.sharding import Partition, Sharding, share
from moe_jax.models.family import MoENames
from moe_jax.models.specs import AttentionSpec, LayerSpec, MLASpec, MLPSpec, MoESpec, NSASpec
from moe_jax.nn import MLA, NSA, Attention, MoE
from moe_jax.nn.basic import MLP, Frozen, Linear, RMSNorm
from moe_jax.nn.indexer import IndexProjections
from moe_jax.nn.nsa import BRANCHES
from moe_jax.parallel import Placement
from moe_jax.quant import QArray
from moe_jax.quant.layouts import Format

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Role(enum.Enum):
    """What a weight is for, which decides its precision. Checkpoints hold [out, in]."""

    PLAIN = enum.auto()  # Never quantized, and already in the decoder's orientation.
    ROUTER = enum.auto()  # Float32, like all that chooses experts or tokens.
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

    def read(self, source: Source, stored: Format | None = None) -> Any:
        """The view of its values, or a QArray of its rows if they are `stored` in a format."""
        if stored:
            assert isinstance(source, StoredTensors)
            return source.codes(self.name, self.shape, self.rows, stored.scale_dtype)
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
class StoredWeight:
    owner: Any
    attribute: str
    role: Role
    parts: list[Part]
    stored: Format | None = None  # Of a product whose parts are all quantized, and alike.

    @property
    def variable(self) -> nnx.Variable:
        return getattr(self.owner, self.attribute)

    @property
    def placement(self) -> Placement:
        """Of experts on a mesh."""
        return self.owner.exchange.get_value().placement

    @property
    def partition(self) -> Partition:
        """How it lies on a mesh."""
        if self.role is Role.EXPERTS:
            return Partition.SPLIT
        if (split := self.parts[0].split) is None:
            return Partition.WHOLE
        return Partition.STACKED if self.role is Role.MATRIX or split[0] > 0 else Partition.SPLIT


def weights_of(model: Decoder, stored: Container[str]) -> Iterator[StoredWeight]:
    """Every weight of `model`. The head comes first, while there is memory to convert it in."""
    config = model.config
    own_vocab = share(model.sharding, config.vocab_size, None)
    shape = (config.vocab_size, config.hidden)
    table = Part(table_name(config, stored), shape, split=(0, own_vocab))
    is_quantized = has_quantized_head(stored) or isinstance(model.head.kernel.get_value(), QArray)
    head = dataclasses.replace(table, name=HEAD) if is_quantized or not config.tied_head else table
    yield _matrix(model.head, head)
    if not config.tied_head:
        yield StoredWeight(model, "embedding", Role.PLAIN, [table])
    yield _norm(model.norm, "model.norm")
    for index, (block, spec) in enumerate(zip(model.blocks, config.layers, strict=True)):
        yield from _decoder_layer(block, f"model.layers.{index}", spec, config, stored)
    if model.mtp and config.mtp:
        mtp, layer = model.mtp, stored_mtp(config, stored) or f"model.layers.{len(config.layers)}"
        yield _norm(mtp.embedding_norm, f"{layer}.enorm")
        yield _norm(mtp.hidden_norm, f"{layer}.hnorm")
        yield _norm(mtp.norm, f"{layer}.shared_head.norm")
        # It is never quantized, because other programs read it only as floats.
        joined = Part(f"{layer}.eh_proj.weight", (config.hidden, 2 * config.hidden), np.transpose)
        yield StoredWeight(mtp.joined, "kernel", Role.PLAIN, [joined])
        yield from _decoder_layer(mtp.block, layer, config.mtp, config, stored)


def stored_mtp(config: Config, stored: Container[str]) -> str | None:
    """The name of the multi-token-prediction layer, which follows all others, if there is one."""
    layer = f"model.layers.{config.settings.size('num_hidden_layers')}"
    return layer if f"{layer}.eh_proj.weight" in stored else None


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


def _norm(norm: RMSNorm, name: str) -> StoredWeight:
    return StoredWeight(norm, "scale", Role.PLAIN, [Part(f"{name}.weight", norm.scale.shape)])


def _matrix(linear: Linear, *parts: Part) -> StoredWeight:
    return StoredWeight(linear, "kernel", Role.MATRIX, list(parts))


def _decoder_layer(
    block: Block, layer: str, spec: LayerSpec, config: Config, stored: Container[str]
) -> Iterator[StoredWeight]:
    yield _norm(block.attention_norm, f"{layer}.input_layernorm")
    yield _norm(block.ffn_norm, f"{layer}.post_attention_layernorm")
    match spec.attention:
        case MLASpec():
            yield from _mla(block.attention, f"{layer}.self_attn", spec.attention)
        case AttentionSpec():
            yield from _attention(block.attention, f"{layer}.self_attn", spec.attention)
        case NSASpec():
            yield from _nsa(block.attention, f"{layer}.self_attn", spec.attention)
    match spec.ffn:
        case MLPSpec():
            yield from _mlp(block.ffn, f"{layer}.mlp", (spec.ffn.width, config.hidden))
        case MoESpec():
            yield from _moe(block.ffn, layer, spec.ffn, config.family.names, stored)


def _attention(layer: Attention, prefix: str, sizes: AttentionSpec) -> Iterator[StoredWeight]:
    hidden, width = layer.hidden, sizes.head_dim
    queries = sizes.num_heads * width, layer.num_heads * width  # In all, and on one device.
    keys = sizes.num_kv_heads * width, layer.num_kv_heads * width
    rows = {"q": queries, "k": keys, "v": keys}

    def by_head(name: str, heads: str, *inputs: int) -> Part:
        return Part(f"{prefix}.{name}", (rows[heads][0], *inputs), split=(0, rows[heads][1]))

    yield _matrix(layer.qkv, *(by_head(f"{x}_proj.weight", x, hidden) for x in "qkv"))
    yield _matrix(layer.out, _by_columns(f"{prefix}.o_proj", (hidden, queries[0]), queries[1]))
    if sizes.qkv_bias:
        biases = [by_head(f"{x}_proj.bias", x) for x in "qkv"]
        yield StoredWeight(layer.qkv, "bias", Role.PLAIN, biases)
    for x, norm in (("q", layer.q_norm), ("k", layer.k_norm)):
        if sizes.qk_norm == "head":
            yield _norm(norm, f"{prefix}.{x}_norm")
        elif sizes.qk_norm == "all_heads":
            yield StoredWeight(norm, "scale", Role.PLAIN, [by_head(f"{x}_norm.weight", x)])


def _mla(layer: MLA, prefix: str, sizes: MLASpec) -> Iterator[StoredWeight]:
    hidden, nope, rank, v_dim = layer.hidden, sizes.nope_dim, sizes.kv_rank, sizes.v_dim
    heads, own_heads, q_dim = sizes.num_heads, layer.num_heads, nope + sizes.rope_dim

    def queries(name: str, inputs: int) -> Part:
        return _by_rows(f"{prefix}.{name}", (heads * q_dim, inputs), own_heads * q_dim)

    kv = Part(f"{prefix}.kv_a_proj_with_mqa.weight", (rank + sizes.rope_dim, hidden))
    if sizes.q_rank and layer.q_norm is not None and layer.q_up is not None:
        yield _norm(layer.q_norm, f"{prefix}.q_a_layernorm")
        yield _matrix(layer.q_up, queries("q_b_proj", sizes.q_rank))
        yield _matrix(layer.q_kv, Part(f"{prefix}.q_a_proj.weight", (sizes.q_rank, hidden)), kv)
    elif layer.q is not None:
        yield _matrix(layer.q, queries("q_proj", hidden))
        yield _matrix(layer.q_kv, kv)
    else:
        yield _matrix(layer.q_kv, queries("q_proj", hidden), kv)
    yield _norm(layer.kv_norm, f"{prefix}.kv_a_layernorm")

    kv_up, by_head = (f"{prefix}.kv_b_proj.weight", (heads * (nope + v_dim), rank)), (0, own_heads)
    w_uk = Part(*kv_up, lambda w: w.reshape(heads, -1, rank)[:, :nope], split=by_head)
    w_uv = Part(*kv_up, lambda w: w.reshape(heads, -1, rank)[:, nope:].mT, split=by_head)
    yield StoredWeight(layer, "w_uk", Role.PLAIN, [w_uk])
    yield StoredWeight(layer, "w_uv", Role.PLAIN, [w_uv])
    out = _by_columns(f"{prefix}.o_proj", (hidden, heads * v_dim), own_heads * v_dim)
    yield _matrix(layer.out, out)
    if layer.indexer and sizes.q_rank:
        yield from _indexer(layer.indexer, f"{prefix}.indexer", hidden, sizes.q_rank)


def _indexer(
    indexer: IndexProjections, prefix: str, hidden: int, q_rank: int
) -> Iterator[StoredWeight]:
    """Every device has all of it, since all heads attend to the same tokens."""
    heads, width = indexer.settings.num_heads, indexer.settings.head_dim
    yield _matrix(indexer.q, Part(f"{prefix}.wq_b.weight", (heads * width, q_rank)))
    yield _matrix(indexer.k, Part(f"{prefix}.wk.weight", (width, hidden)))
    yield _norm(indexer.k_norm, f"{prefix}.k_norm")
    yield StoredWeight(indexer, "k_bias", Role.PLAIN, [Part(f"{prefix}.k_norm.bias", (width,))])
    head_weights = Part(f"{prefix}.weights_proj.weight", (heads, hidden), np.transpose)
    yield StoredWeight(indexer.head_weights, "kernel", Role.ROUTER, [head_weights])


def _nsa(layer: NSA, prefix: str, sizes: NSASpec) -> Iterator[StoredWeight]:
    hidden, head_dim, v_dim = layer.hidden, sizes.head_dim, sizes.v_dim
    heads = sizes.num_heads, layer.num_heads  # In all, and on one device.
    kv_heads = sizes.num_kv_heads, layer.num_kv_heads

    def by_head(name: str, counts: tuple[int, int], width: int) -> Part:
        return _by_rows(f"{prefix}.{name}", (counts[0] * width, hidden), counts[1] * width)

    yield _matrix(
        layer.qkv_gates,
        by_head("q_proj", heads, head_dim),
        *(by_head(f"{branch}.k_proj", kv_heads, head_dim) for branch in BRANCHES),
        *(by_head(f"{branch}.v_proj", kv_heads, v_dim) for branch in BRANCHES),
        *(by_head(f"{branch}.g_proj", heads, 1) for branch in BRANCHES),
    )
    for name in ("compress_keys", "compress_values"):
        part = _by_columns(f"{prefix}.{name}", (sizes.block, kv_heads[0]), kv_heads[1])
        yield StoredWeight(layer, name, Role.PLAIN, [part])
    out = _by_columns(f"{prefix}.o_proj", (hidden, heads[0] * v_dim), heads[1] * v_dim)
    yield _matrix(layer.out, out)


def _mlp(mlp: MLP, prefix: str, shape: tuple[int, int]) -> Iterator[StoredWeight]:
    gate, up = (_by_rows(f"{prefix}.{name}_proj", shape, mlp.width) for name in ("gate", "up"))
    yield _matrix(mlp.gate_up, gate, up)
    yield _matrix(mlp.down, _by_columns(f"{prefix}.down_proj", shape[::-1], mlp.width))


def _moe(
    moe: MoE, layer: str, spec: MoESpec, names: MoENames, stored: Container[str]
) -> Iterator[StoredWeight]:
    experts, hidden, width = spec.num_experts, moe.router.hidden, spec.width
    routers = [(f"{layer}.{module}", router) for module in names.module for router in names.router]
    prefix, router = next((r for r in routers if ".".join(r) in stored), routers[0])
    present = (t for t in names.experts if any(f"{prefix}.{n.format(0)}" in stored for n in t))
    tensors = [f"{prefix}.{name}" for name in next(present, names.experts[0])]

    kernel = Part(f"{prefix}.{router}", (experts, hidden), np.transpose)
    yield StoredWeight(moe.router, "kernel", Role.ROUTER, [kernel])
    if spec.use_bias:
        bias = Part(f"{prefix}.{names.router_bias}", (experts,))
        yield StoredWeight(moe.router, "bias", Role.ROUTER, [bias])

    def part(projection: int, expert: int) -> Part:
        shape = (hidden, width) if projection == 2 else (width, hidden)
        if len(tensors) == 3:
            return Part(tensors[projection].format(expert), shape)
        if projection == 2:
            return Part(tensors[1], (experts, *shape), rows=_block(expert, hidden))
        rows = _block(2 * expert + projection, width)
        return Part(tensors[0], (experts, 2 * width, hidden), rows=rows)

    for projection, attribute in enumerate(("gate", "up", "down")):
        yield StoredWeight(
            moe, attribute, Role.EXPERTS, [part(projection, e) for e in range(experts)]
        )
    if moe.shared is not None:
        yield from _mlp(moe.shared, f"{prefix}.{names.shared}", (spec.shared_width, hidden))
    if spec.gated_shared:
        gate = Part(f"{prefix}.{names.shared_gate}", (1, hidden), np.transpose)
        yield StoredWeight(moe, "shared_gate", Role.ROUTER, [gate])


def assign(weight: StoredWeight, value: Any, sharding: Sharding | None) -> None:
    kind = Frozen if isinstance(value, QArray) or isinstance(weight.variable, Frozen) else nnx.Param
    metadata: dict[str, Any] = {"partition": weight.partition} if sharding else {}
    setattr(weight.owner, weight.attribute, kind(value, **metadata))
