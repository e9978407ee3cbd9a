"""Reads and writes PEFT's adapter_config.json."""

import collections
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from moe_jax.checkpoints.adapters.factors import Factors
from moe_jax.models.fields import Fields, read_fields

CONFIG, WEIGHTS, PICKLE = FILES = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
PREFIX = "base_model.model."  # Of every tensor's name.

# Before this release, the two factors of a stack of experts had each other's places.
_STACK_RELEASE = (0, 19, 1)
_READ = {
    "alpha_pattern",
    "init_lora_weights",
    "lora_alpha",
    "peft_type",
    "peft_version",
    "r",
    "rank_pattern",
    "target_parameters",
    "use_rslora",
}
# These only steer training, or choose the tensors that the file then shows. Any other key that is
# set turns on a variant of LoRA, perhaps one that is yet to be invented.
_IGNORED = {
    "auto_mapping",
    "base_model_name_or_path",
    "bias",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_dropout",
    "megatron_core",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "target_modules",
    "task_type",
}
# The others, such as PiSSA, OLoRA and LoftQ, also change the base model's weights.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class LoraConfig:
    """The config of a folder of plain LoRA. Any other is refused."""

    def __init__(self, folder: Path):
        self._fields = fields = read_fields(folder / CONFIG)
        fields.choice("peft_type", ("LORA",))
        for key in sorted(fields.values.keys() - _READ - _IGNORED):
            if fields.values[key]:
                raise fields.refuse(key, "off or absent, since moe-jax knows only plain LoRA")
        fields.choice("init_lora_weights", _PLAIN_INITS, True)
        self._is_rank_stabilized = fields.flag("use_rslora", False)
        # The defaults are PEFT's.
        self._rank, self._alpha = fields.size("r", 8), fields.number("lora_alpha", 8, zero_ok=True)
        ranks, alphas = fields.section("rank_pattern"), fields.section("alpha_pattern")
        self._ranks = [(_pattern(ranks, key), ranks.size(key)) for key in ranks.values]
        self._alphas = [
            (_pattern(alphas, k), alphas.number(k, zero_ok=True)) for k in alphas.values
        ]
        self._parameters = fields.get("target_parameters", [])
        if not isinstance(self._parameters, list):
            raise fields.refuse("target_parameters", "a list of names")

    def rank_and_scale(self, tensor: str, *, is_stack: bool) -> tuple[int, float]:
        """Of the adapter of this tensor of the base model."""
        # Patterns see the name of what was targeted: a parameter, or else its module.
        is_parameter = is_stack or any(f".{tensor}".endswith(f".{p}") for p in self._parameters)
        target = tensor if is_parameter else tensor.removesuffix(".weight")
        rank = next((r for pattern, r in self._ranks if pattern.match(target)), self._rank)
        alpha = next((a for pattern, a in self._alphas if pattern.match(target)), self._alpha)
        return rank, alpha / (math.sqrt(rank) if self._is_rank_stabilized else rank)

    def has_swapped_stacks(self) -> bool:
        """Whether lora_A of a stack has its outputs. Ask only if the shapes cannot tell."""
        version = str(self._fields.get("peft_version", ""))
        if match := re.match(r"(\d+)\.(\d+)\.(\d+)(\.dev)?", version):
            release = tuple(map(int, match.groups()[:3]))
            if release != _STACK_RELEASE or not match[4]:
                return release < _STACK_RELEASE
        raise self._fields.refuse(
            "peft_version",
            "the release that saved these adapters, since 0.19.1 swapped the factors of fused "
            "experts, and their shapes fit both ways",
        )


def _pattern(section: Fields, key: str) -> re.Pattern[str]:
    try:
        return re.compile(rf"(.*\.)?({key})$")
    except re.error as error:
        raise ValueError(f"{section.where}: {key} is no regular expression: {error.msg}") from None


def config_json(changes: Mapping[str, Factors], stacks: Sequence[str]) -> bytes:
    """For the changes to these modules, of which `stacks` are parameters."""
    sizes = {name: (change.rank, _alpha(change)) for name, change in changes.items()}
    ((rank, alpha), _), *_ = collections.Counter(sizes.values()).most_common()
    values = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "peft_version": ".".join(map(str, _STACK_RELEASE)),
        # The weights may have been trained or merged since they were loaded, or never stored.
        "base_model_name_or_path": None,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": alpha,
        # In full: PEFT takes a bare "down_proj" for that of the routed experts too.
        "target_modules": [name for name in changes if name not in stacks],
        "target_parameters": list(stacks) or None,
        "rank_pattern": {name: r for name, (r, _) in sizes.items() if r != rank},
        "alpha_pattern": {name: a for name, (_, a) in sizes.items() if a != alpha},
    }
    return (json.dumps(values, indent=2) + "\n").encode()


def _alpha(change: Factors) -> float:
    alpha = change.scale * change.rank
    return round(alpha) if round(alpha) / change.rank == change.scale else alpha
