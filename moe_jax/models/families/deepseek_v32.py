"""DeepSeek-V3.2: V3 with an indexer in every layer, which unlike MLA rotates halves."""

from moe_jax.models import layer_keys
from moe_jax.models.families.deepseek_v3 import FAMILY as V3
from moe_jax.models.family import Family
from moe_jax.models.fields import Fields
from moe_jax.models.specs import LayerSpec


def _layers(settings: Fields) -> list[LayerSpec]:
    return layer_keys.indexed_layers(settings, ["full"] * layer_keys.layer_count(settings))


def _rewrite(config: Fields) -> Fields:
    if config.has("num_experts"):  # Unlike an alias, it may be null.
        config = config.with_values(n_routed_experts=config.size("num_experts"))
    return V3.rewrite(config)


FAMILY = Family(
    "DeepseekV32ForCausalLM",
    _layers,
    defaults={
        **V3.defaults,
        "index_topk": 2048,
        "max_position_embeddings": 163_840,
        "mlp_layer_types": None,
    },
    nulls={**layer_keys.V3_ROUTING, "indexer_rope_interleave": False, "rope_interleave": True},
    aliases=V3.aliases,
    # transformers goes by the type, and other programs by these keys.
    supported={**V3.supported, "indexer_rope_interleave": (False,), "rope_interleave": (True,)},
    rewrite=_rewrite,
    lone_mscale_counts=True,
)
