"""GLM-5: DeepSeek-V3.2's layers, of which some may reuse the tokens that an earlier one chose."""

import dataclasses

from moe_jax.models import layer_keys
from moe_jax.models.families.deepseek_v32 import FAMILY as V32
from moe_jax.models.fields import Fields
from moe_jax.models.specs import LayerSpec

_KINDS = {"F": "full", "S": "shared"}


def _layers(settings: Fields) -> list[LayerSpec]:
    key = next(filter(settings.has, ("indexer_types", "index_topk_pattern")), None)
    kinds = _listed(settings, key) if key else _periodic(settings)
    if kinds[0] != "full":
        raise settings.refuse(
            key or "index_skip_topk_offset", "such that the first layer has an indexer of its own"
        )
    return layer_keys.indexed_layers(settings, kinds)


def _listed(settings: Fields, key: str) -> list[str]:
    if key == "index_topk_pattern" and isinstance(letters := settings.get(key), str):
        settings = settings.with_values(index_topk_pattern=[_KINDS.get(c, c) for c in letters])
    return layer_keys.layer_kinds(settings, key, tuple(_KINDS.values()))


def _periodic(settings: Fields) -> list[str]:
    period = settings.size("index_topk_freq", 1, low=0) or 1
    last_leading = settings.size("index_skip_topk_offset", 2, low=0) - 1
    layers = range(layer_keys.layer_count(settings))
    return ["shared" if max(i - last_leading, 0) % period else "full" for i in layers]


FAMILY = dataclasses.replace(
    V32,
    architecture="GlmMoeDsaForCausalLM",
    layers=_layers,
    defaults={
        **V32.defaults,
        "max_position_embeddings": 202_752,
        "n_group": 1,
        "q_lora_rank": 2048,
        "rms_norm_eps": 1e-5,
        "topk_group": 1,
    },
    nulls={**V32.nulls, "indexer_rope_interleave": True},
    supported={**V32.supported, "indexer_rope_interleave": (True,)},
    lone_mscale_counts=False,
)
