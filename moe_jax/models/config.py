"""A decoder's shape, read from a Hugging Face config.json."""

import dataclasses
import hashlib
from collections.abc import Mapping
from pathlib import Path

from moe_jax.models.families import FAMILIES, ROUTING, Family
from moe_jax.models.fields import Fields, read_json
from moe_jax.models.migration import OVERRIDES, migrated
from moe_jax.nn import Yarn
from moe_jax.nn.rotary import Rotary

MODEL_TYPES = tuple(FAMILIES)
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
    # The checkpoint's small files, for text and for saving.
    files: Mapping[str, bytes] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def files_digest(self) -> str:
        digests = sorted((name, hashlib.sha256(data).digest()) for name, data in self.files.items())
        return hashlib.sha256(repr(digests).encode()).hexdigest()

    def first_layers(self, count: int) -> "Config":
        if not isinstance(count, int) or not 1 <= count <= len(self.is_dense):
            raise ValueError(f"the model has 1 to {len(self.is_dense)} layers to keep, not {count}")
        return dataclasses.replace(self, is_dense=self.is_dense[:count])


def read_config(path: Path) -> Config:
    """Reads a config.json as transformers does. A feature that the decoder lacks is refused."""
    stored = Fields(read_json(path), str(path))
    model_type = stored.choice("model_type", MODEL_TYPES)
    family = FAMILIES[model_type]
    fields = _settings(migrated(stored), family)
    attention: MLAConfig | AttentionConfig
    if model_type == "granitemoe":
        attention, moe = _granite_attention(fields), _granite_moe(fields)
    else:
        attention, moe = _latent_attention(fields), _deepseek_moe(fields)
    rope_width = attention.rope_dim if isinstance(attention, MLAConfig) else attention.head_dim
    dtype_key = "dtype" if fields.has("dtype") else "torch_dtype"
    # transformers never enforces its default length, so only a stated one is a limit.
    has_max_length = stored.has("max_position_embeddings")
    return Config(
        model_type=model_type,
        vocab_size=fields.size("vocab_size"),
        hidden=fields.size("hidden_size"),
        is_dense=_dense_layers(fields),
        dense_width=fields.size("intermediate_size"),
        attention=attention,
        rope=_rope(fields, family, rope_width),
        moe=moe,
        norm_eps=fields.number("rms_norm_eps"),
        tied_head=fields.flag("tie_word_embeddings"),
        max_length=fields.size("max_position_embeddings") if has_max_length else None,
        eos_tokens=fields.token_ids("eos_token_id"),
        dtype=fields.choice(dtype_key, FLOAT_DTYPES) if fields.has(dtype_key) else None,
        embedding_multiplier=fields.number("embedding_multiplier"),
        residual_multiplier=fields.number("residual_multiplier"),
        logits_divisor=fields.number("logits_scaling"),
    )


def _settings(stored: Fields, family: Family) -> Fields:
    """The value that each key has for this family, whatever the file leaves out or adds."""
    aliases = family.aliases.items()
    renamed = {key: stored.size(alias) for alias, key in aliases if alias in stored.values}
    values = {**family.defaults, **stored.values, **renamed, **family.fixed}
    values |= {key: value for key, value in family.nulls.items() if values[key] is None}
    fields = Fields(values, stored.where)
    overrides = stored.section(OVERRIDES).values
    for key, options in family.supported.items():
        if key not in overrides or key not in ROUTING:
            fields.choice(key, options)
    # These send transformers to other files, or give each layer settings of its own.
    for key in ("configuration_files", "per_layer_config"):
        if values.get(key):
            raise fields.refuse(key, "absent")
    if ".safetensors" in str(values.get("transformers_weights")):
        raise fields.refuse("transformers_weights", "absent")
    return Fields(values | overrides, stored.where)


def _dense_layers(fields: Fields) -> tuple[bool, ...]:
    layers = fields.size("num_hidden_layers", high=MAX_LAYERS)
    if fields.has("mlp_layer_types"):
        kinds = fields.get("mlp_layer_types")
        listed = isinstance(kinds, list) and len(kinds) >= layers
        if not listed or any(kind not in ("dense", "sparse") for kind in kinds):
            raise fields.refuse("mlp_layer_types", f'a list of {layers} "dense" or "sparse"')
        return tuple(kind == "dense" for kind in kinds[:layers])
    leading = fields.size("first_k_dense_replace", low=0)
    return tuple(layer < leading for layer in range(layers))


def _granite_attention(fields: Fields) -> AttentionConfig:
    heads = fields.size("num_attention_heads")
    return AttentionConfig(
        num_heads=heads,
        num_kv_heads=fields.size("num_key_value_heads", heads),
        head_dim=fields.size("head_dim", fields.size("hidden_size") // heads),
        scale=fields.number("attention_multiplier"),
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


def _rope(fields: Fields, family: Family, width: int) -> RopeConfig:
    # The older section replaces the whole of the newer one, unless it is empty.
    section = fields.section(
        "rope_scaling" if fields.values.get("rope_scaling") else "rope_parameters"
    )
    for key, value in section.values.items():
        if isinstance(value, dict):
            raise section.refuse(key, "absent (all layers share one rope)")
    length = "original_max_position_embeddings"
    defaults = {
        "type": "default",
        "truncate": True,
        length: fields.values["max_position_embeddings"],
    }
    outer = {length: fields.values[length]} if length in fields.values else {}
    rope = Fields(defaults | section.values | outer, section.where)
    rope.choice("partial_rotary_factor", (1,), 1)
    kind = rope.choice("rope_type" if "rope_type" in rope.values else "type", ("default", "yarn"))
    theta = (section if "rope_theta" in section.values else fields).number("rope_theta")
    config = RopeConfig(
        theta, fields.flag("rope_interleave"), _yarn(rope, family) if kind == "yarn" else None
    )
    first, last = Rotary(width, theta, config.rope_interleaved, config.yarn).ramp()
    if first > last:  # transformers would stretch the fastest pairs and leave the slowest.
        raise ValueError(
            f"{rope.where}: beta_fast, beta_slow, rope_theta and {length} give YaRN a ramp "
            f"that runs backwards, from pair {first} to pair {last}"
        )
    return config


def _yarn(rope: Fields, family: Family) -> Yarn:
    rope.choice("truncate", (True,))
    mscale = rope.number("mscale", 1.0 if family.lone_mscale_counts else 0.0, zero_ok=True)
    mscale_all_dim = rope.number("mscale_all_dim", 0.0, zero_ok=True)
    yarn = Yarn(
        rope.number("factor"),
        original_length=rope.size("original_max_position_embeddings"),
        beta_fast=rope.number("beta_fast", 32.0),
        beta_slow=rope.number("beta_slow", 1.0),
        mscale=mscale,
        mscale_all_dim=mscale_all_dim,
    )
    if rope.has("attention_factor"):
        return dataclasses.replace(yarn, attention_factor=rope.number("attention_factor"))
    if family.lone_mscale_counts or (mscale and mscale_all_dim):
        return yarn
    return dataclasses.replace(yarn, attention_factor=Yarn(yarn.factor).amplitude)


def _granite_moe(fields: Fields) -> MoEConfig:
    return MoEConfig(
        width=fields.size("intermediate_size"),
        num_experts=fields.size("num_local_experts", high=MAX_EXPERTS),
        top_k=fields.size("num_experts_per_tok"),
    )


def _deepseek_moe(fields: Fields) -> MoEConfig:
    method = fields.choice("topk_method", ROUTING["topk_method"])
    biased = method == "noaux_tc"
    experts = fields.size("n_routed_experts", high=MAX_EXPERTS)
    groups = 1 if method == "greedy" else fields.size("n_group")
    top_groups = 1 if method == "greedy" else fields.size("topk_group")
    if top_groups > groups:
        raise fields.refuse("topk_group", f"at most n_group, which is {groups}")
    group_size, left_over = divmod(experts, groups)
    # With a bias, a group is ranked by its best two experts.
    if left_over or (biased and top_groups < groups and group_size < 2):
        raise fields.refuse("n_group", f"a number of equal groups that {experts} experts can form")
    return MoEConfig(
        width=fields.size("moe_intermediate_size"),
        num_experts=experts,
        top_k=fields.size("num_experts_per_tok", high=top_groups * group_size),
        num_shared=fields.size("n_shared_experts", low=0),
        scoring=fields.choice("scoring_func", ROUTING["scoring_func"]),
        num_groups=groups,
        top_groups=top_groups if groups > 1 else None,
        group_score="top2" if biased else "max",
        normalize=fields.flag("norm_topk_prob"),
        scale=fields.number("routed_scaling_factor"),
        use_bias=biased,
    )
