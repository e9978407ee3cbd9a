"""A decoder's shape, read from a Hugging Face config.json."""

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moe_jax.nn import Yarn

MODEL_TYPES = ("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "granitemoe", "kimi_k2")
FLOAT_DTYPES = ("bfloat16", "float16", "float32")
MAX_LAYERS = 1024
MAX_EXPERTS = 8192


@dataclasses.dataclass(frozen=True)
class RopeConfig:
    """Keywords that `MLA` and `Attention` share."""

    rope_theta: float
    rope_interleaved: bool
    yarn: Yarn | None


@dataclasses.dataclass(frozen=True)
class MLAConfig:
    """Keywords of `MLA`."""

    num_heads: int
    q_rank: int | None
    kv_rank: int
    nope_dim: int
    rope_dim: int
    v_dim: int


@dataclasses.dataclass(frozen=True)
class AttentionConfig:
    """Keywords of `Attention`."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float


@dataclasses.dataclass(frozen=True)
class MoEConfig:
    """Keywords of `MoE`."""

    width: int
    num_experts: int
    top_k: int
    num_shared: int = 0
    scoring: str = "softmax"
    num_groups: int = 1
    top_groups: int | None = None
    group_score: str = "max"
    normalize: bool = True
    scale: float = 1.0
    use_bias: bool = False


@dataclasses.dataclass(frozen=True)
class Config:
    model_type: str
    vocab_size: int
    hidden: int
    is_dense: tuple[bool, ...]  # For each layer: a plain MLP in place of the experts.
    dense_width: int
    attention: MLAConfig | AttentionConfig
    rope: RopeConfig
    moe: MoEConfig
    norm_eps: float
    tied_head: bool
    max_length: int | None
    eos_tokens: tuple[int, ...]
    dtype: str | None
    embedding_multiplier: float
    residual_multiplier: float
    logits_divisor: float
    # The checkpoint's small files, for saving.
    files: Mapping[str, bytes] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def first_layers(self, count: int) -> "Config":
        if not isinstance(count, int) or not 1 <= count <= len(self.is_dense):
            raise ValueError(f"the model has 1 to {len(self.is_dense)} layers to keep, not {count}")
        return dataclasses.replace(self, is_dense=self.is_dense[:count])


def read_json(path: Path) -> dict[str, Any]:
    """The object that a checkpoint's JSON file holds."""
    if not path.is_file():
        raise ValueError(f"{path} is missing")
    try:
        value = json.loads(path.read_bytes())
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}, is not valid {error.encoding}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    return value


class Fields:
    """Typed access to a JSON object. A null counts as a missing key; no default means required."""

    def __init__(self, values: dict[str, Any], where: str):
        self.values = values
        self.where = where

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        if value is None and default is None:
            raise ValueError(f"{self.where} has no {key}")
        return default if value is None else value

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def refuse(self, key: str, wanted: str) -> ValueError:
        value = json.dumps(self.values.get(key), ensure_ascii=False)[:200]
        return ValueError(f"{self.where}: {key} must be {wanted}, got {value}")

    def size(self, key: str, default: int | None = None, low: int = 1, high: int = 2**31) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not low <= value <= high or value % 1:
            raise self.refuse(key, f"an integer from {low} to {high}")
        return int(value)

    def number(self, key: str, default: float | None = None, *, zero_ok: bool = False) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf or not (value or zero_ok):
            raise self.refuse(key, "a positive number")
        return float(value)

    def choice(self, key: str, options: tuple[Any, ...], default: Any = None) -> Any:
        value = self.get(key, default)
        if value not in options:
            raise self.refuse(key, " or ".join(map(json.dumps, options)))
        return value

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.choice(key, (True, False), default))

    def section(self, key: str) -> "Fields":
        if not isinstance(values := self.get(key, {}), dict):
            raise self.refuse(key, "an object")
        return Fields(values, f"{self.where}: {key}")

    def token_ids(self, key: str) -> tuple[int, ...]:
        value = self.get(key, [])
        ids = value if isinstance(value, list) else [value]
        if any(type(token) not in (int, float) or token % 1 for token in ids):
            raise self.refuse(key, "a token id or a list of them")
        return tuple(map(int, ids))


def read_config(path: Path) -> Config:
    """Reads a config.json. A feature that the decoder lacks is refused, never ignored."""
    fields = Fields(read_json(path), str(path))
    model_type = fields.choice("model_type", MODEL_TYPES)
    fields.choice("hidden_act", ("silu", "swish"), "silu")
    fields.choice("attention_bias", (False,), False)
    fields.choice("mlp_bias", (False,), False)
    fields.choice("moe_layer_freq", (1,), 1)
    fields.choice("partial_rotary_factor", (1,), 1)

    granite, glm = model_type == "granitemoe", model_type == "glm4_moe_lite"
    dtype_key = "dtype" if fields.has("dtype") else "torch_dtype"
    has_max_length = fields.has("max_position_embeddings")
    return Config(
        model_type=model_type,
        vocab_size=fields.size("vocab_size"),
        hidden=fields.size("hidden_size"),
        is_dense=_dense_layers(fields, model_type),
        dense_width=fields.size("intermediate_size"),
        attention=_granite_attention(fields) if granite else _latent_attention(fields),
        rope=_rope(fields, interleaved=not granite and fields.flag("rope_interleave", True)),
        moe=_granite_moe(fields) if granite else _deepseek_moe(fields, model_type),
        norm_eps=fields.number("rms_norm_eps", 1e-5 if glm else 1e-6),
        tied_head=fields.flag("tie_word_embeddings", False),
        max_length=fields.size("max_position_embeddings") if has_max_length else None,
        eos_tokens=fields.token_ids("eos_token_id"),
        dtype=fields.choice(dtype_key, FLOAT_DTYPES) if fields.has(dtype_key) else None,
        embedding_multiplier=fields.number("embedding_multiplier", 1.0),
        residual_multiplier=fields.number("residual_multiplier", 1.0),
        logits_divisor=fields.number("logits_scaling", 1.0),
    )


def _dense_layers(fields: Fields, model_type: str) -> tuple[bool, ...]:
    layers = fields.size("num_hidden_layers", high=MAX_LAYERS)
    if fields.has("mlp_layer_types"):
        kinds = fields.get("mlp_layer_types")
        listed = isinstance(kinds, list) and len(kinds) >= layers
        if not listed or any(kind not in ("dense", "sparse") for kind in kinds):
            raise fields.refuse("mlp_layer_types", f'a list of {layers} "dense" or "sparse"')
        return tuple(kind == "dense" for kind in kinds[:layers])
    default = {"deepseek_v3": 3, "kimi_k2": 1, "glm4_moe_lite": 1}.get(model_type, 0)
    leading = fields.size("first_k_dense_replace", default, low=0)
    return tuple(layer < leading for layer in range(layers))


def _granite_attention(fields: Fields) -> AttentionConfig:
    heads = fields.size("num_attention_heads")
    return AttentionConfig(
        num_heads=heads,
        num_kv_heads=fields.size("num_key_value_heads", heads),
        head_dim=fields.size("head_dim", fields.size("hidden_size") // heads),
        scale=fields.number("attention_multiplier", 1.0),
    )


def _latent_attention(fields: Fields) -> MLAConfig:
    return MLAConfig(
        num_heads=fields.size("num_attention_heads"),
        q_rank=fields.size("q_lora_rank", 0, low=0) or None,
        kv_rank=fields.size("kv_lora_rank"),
        nope_dim=fields.size("qk_nope_head_dim"),
        rope_dim=fields.size("qk_rope_head_dim"),
        v_dim=fields.size("v_head_dim"),
    )


def _rope(fields: Fields, interleaved: bool) -> RopeConfig:
    rope = fields.section("rope_scaling" if fields.has("rope_scaling") else "rope_parameters")
    theta = rope.number("rope_theta", fields.number("rope_theta", 10_000.0))
    rope.choice("partial_rotary_factor", (1,), 1)
    type_key = "rope_type" if rope.has("rope_type") else "type"
    if rope.choice(type_key, ("default", "yarn"), "default") == "default":
        return RopeConfig(theta, interleaved, None)
    rope.choice("truncate", (True,), True)
    length = fields.size("max_position_embeddings", 4096)
    yarn = Yarn(
        rope.number("factor"),
        original_length=rope.size("original_max_position_embeddings", length),
        beta_fast=rope.number("beta_fast", 32.0),
        beta_slow=rope.number("beta_slow", 1.0),
        mscale=rope.number("mscale", 1.0, zero_ok=True),
        mscale_all_dim=rope.number("mscale_all_dim", 0.0, zero_ok=True),
        attention_factor=rope.number("attention_factor") if rope.has("attention_factor") else None,
    )
    return RopeConfig(theta, interleaved, yarn)


def _granite_moe(fields: Fields) -> MoEConfig:
    return MoEConfig(
        width=fields.size("intermediate_size"),
        num_experts=fields.size("num_local_experts", high=MAX_EXPERTS),
        top_k=fields.size("num_experts_per_tok"),
    )


def _deepseek_moe(fields: Fields, model_type: str) -> MoEConfig:
    v2 = model_type == "deepseek_v2"
    methods = ("greedy", "group_limited_greedy", "noaux_tc")
    method = fields.choice("topk_method", methods, "greedy" if v2 else "noaux_tc")
    biased = method == "noaux_tc"
    groups = 1 if method == "greedy" else fields.size("n_group", 1)
    return MoEConfig(
        width=fields.size("moe_intermediate_size"),
        num_experts=fields.size("n_routed_experts", high=MAX_EXPERTS),
        top_k=fields.size("num_experts_per_tok"),
        num_shared=fields.size("n_shared_experts", 0, low=0),
        scoring=fields.choice(
            "scoring_func", ("sigmoid", "softmax"), "softmax" if v2 else "sigmoid"
        ),
        num_groups=groups,
        top_groups=fields.size("topk_group", groups) if groups > 1 else None,
        group_score="top2" if biased else "max",
        # Like transformers, V2's own routing methods never normalize.
        normalize=fields.flag("norm_topk_prob", not v2) and (biased or not v2),
        scale=fields.number("routed_scaling_factor", 1.0 if v2 else None),
        use_bias=biased,
    )
