"""What a model type declares: the meaning of its config's keys, and the names of its tensors."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from moe_jax.models.fields import Fields
from moe_jax.models.rope_keys import with_plain_rope
from moe_jax.models.specs import LayerSpec

# A section for values that transformers' keys cannot express. Only version 1 of `save` made any.
OVERRIDES = "moe_jax_overrides"

SEPARATE_EXPERTS = tuple(f"experts.{{}}.{name}_proj.weight" for name in ("gate", "up", "down"))
FUSED_EXPERTS = ("experts.gate_up_proj", "experts.down_proj")

# What the decoder cannot do otherwise, unless a family says so. The first value is the default.
_SUPPORTED = {
    "attention_bias": (False,),
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "mlp_bias": (False,),
    "moe_layer_freq": (1,),
    "partial_rotary_factor": (1,),
}
_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "tie_word_embeddings": False}
_NULLS = {"mlp_bias": False, "moe_layer_freq": 1, "partial_rotary_factor": 1}
# Only a family that has a default for one of these reads it. The others get this value.
_OPTIONAL = {
    "embedding_multiplier": 1.0,
    "first_k_dense_replace": 0,
    "logits_scaling": 1.0,
    "mlp_layer_types": None,
    "residual_multiplier": 1.0,
    "rope_interleave": False,
}


@dataclasses.dataclass(frozen=True)
class MoENames:
    """Of a layer's tensors. Any of several spellings is read, and the first is written.

    Attributes:
        module: holds all the others.
        experts: gate, up and down with `{}` for the expert's number; or two tensors for all
            experts, of which the first has each expert's gate and then its up.
    """

    module: Sequence[str] = ("mlp",)
    router: Sequence[str] = ("gate.weight",)
    experts: Sequence[Sequence[str]] = (SEPARATE_EXPERTS, FUSED_EXPERTS)
    router_bias: str = "gate.e_score_correction_bias"
    shared: str = "shared_experts"
    shared_gate: str = "shared_expert_gate.weight"


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    """Keys mean what they do in transformers 5.27, but the sizes of tensors have no defaults.

    Attributes:
        architecture: the name of transformers' class.
        layers: turns the settings into a spec for each layer.
        defaults: for a key that is absent.
        nulls: for a key that is null. Any other key that needs a value must not be null.
        aliases: other names of sizes, which win where both are given.
        fixed: keys that the type does not read, and the values that its layers amount to.
        supported: the only values that these keys may have, the default first. None allows any.
        rewrite: goes before all that, for a key that depends on others or lies in a section.
        lone_mscale_counts: cosines and sines grow by g(mscale) / g(mscale_all_dim) even if only one
            of the two is given. That is DeepSeek's own formula, which its models were trained with;
            transformers then takes g(1), whatever the one value is.
        prefixes: where the decoder is part of a larger model, what the start of a stored tensor's
            name stands for. The first that matches counts.
    """

    architecture: str
    layers: Callable[[Fields], Sequence[LayerSpec]]
    defaults: Mapping[str, Any]
    nulls: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    supported: Mapping[str, tuple[Any, ...] | None] = dataclasses.field(default_factory=dict)
    rewrite: Callable[[Fields], Fields] = lambda fields: fields
    lone_mscale_counts: bool = False
    names: MoENames = MoENames()
    prefixes: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def unread(self) -> dict[str, Any]:
        return {k: v for k, v in _OPTIONAL.items() if k not in self.defaults} | dict(self.fixed)

    def settings(self, stored: Fields) -> Fields:
        """A config with the same meaning that has each key once, and relies on no default."""
        stored = self.rewrite(stored)
        supported = {k: v for k, v in {**_SUPPORTED, **self.supported}.items() if v}
        values = {key: options[0] for key, options in supported.items()} | _DEFAULTS
        values |= {**self.defaults, **stored.values}
        for alias in self.aliases.keys() & stored.values.keys():
            values[self.aliases[alias]] = stored.size(alias)
            del values[alias]
        values |= {key: value for key, value in self.unread.items() if key in values}
        values |= {k: v for k, v in {**_NULLS, **self.nulls}.items() if values[k] is None}
        settings = with_plain_rope(Fields(values, stored.where), self.lone_mscale_counts)
        for key, options in supported.items():
            settings.choice(key, options)
        # These send transformers to other files, or give each layer settings of its own.
        for key in ("configuration_files", "per_layer_config"):
            if values.get(key):
                raise settings.refuse(key, "absent")
        if ".safetensors" in str(values.get("transformers_weights")):
            raise settings.refuse("transformers_weights", "absent")
        # transformers never enforces its default length, so only a stated one is a limit.
        if not stored.has("max_position_embeddings"):
            del settings.values["max_position_embeddings"]
        return settings
