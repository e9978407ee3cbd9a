"""Finds the stored tensors that a model has no use for, and refuses any that it should have."""

import math
import re
from collections.abc import Set

from moe_jax.checkpoints.checkpoint import Checkpoint
from moe_jax.models.config import Config

# What may follow the name of a quantized matrix. `StoredTensors` reads or refuses these.
_COMPANIONS = ("_scale", "_scale_inv", "_shape", "_zero_point", "_g_idx", "_global_scale")
_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")
_COPY = re.compile(r"\.(embed_tokens|shared_head\.head)\.")  # Of the decoder's own.
_SURPLUS = re.compile(
    r"""
      ^(model\.)?(mtp|nextn)[._]                 # multi-token prediction
    | ^(model\.)?(vision|visual|image|mm_projector|multi_modal_projector)[._]
    | \.(q|k|v|kv|prob)_(scale|zero_point)$      # of a quantized cache
    | [._](input|output|activation)_(scale|scale_ub|zero_point)$
    | \.rotary_emb\.(inv_freq|cos_cached|sin_cached)$
    """,
    re.VERBOSE,
)


def with_companions(checkpoint: Checkpoint, names: Set[str]) -> set[str]:
    """The tensors that stand for those which have these names as floats."""
    values = {packed if (packed := f"{name}_packed") in checkpoint else name for name in names}
    others = (name + suffix for name in names for suffix in _COMPANIONS)
    return values | {name for name in others if name in checkpoint}


def refuse_unused(checkpoint: Checkpoint, used: Set[str], config: Config) -> None:
    """Layers that are not kept are surplus, up to the last multi-token predictor.

    So is the indexer of a layer that shares indices, since a config alone can turn that on.
    """
    size = config.settings.size
    layers = size("num_hidden_layers")
    # A predictor is stored as one more layer, and not every config counts it.
    counts = (size(key, 0, low=0) for key in ("num_nextn_predict_layers", "num_mtp_layers"))
    skipped = range(len(config.layers), layers + max(1, *counts))
    predictor, sharers = layers if config.mtp else None, config.index_sharers

    def is_surplus(name: str) -> bool:
        layer = _layer(name)
        if (layer in skipped and layer != predictor) or _SURPLUS.search(name):
            return True
        if layer == predictor and _COPY.search(name):
            return True
        if layer in sharers and ".self_attn.indexer." in name:
            return True
        # transformers saves the lack of shared experts as matrices with no values.
        return ".shared_experts." in name and not math.prod(checkpoint[name].shape)

    if name := next((n for n in sorted(checkpoint.names() - used) if not is_surplus(n)), None):
        advice = (
            f": num_hidden_layers is {layers}. To keep only the first layers, give their full "
            "count there, and load with num_layers"
        )
        raise ValueError(
            f"tensor {name} is in {checkpoint.folder}, but the model that config.json describes "
            f"has no use for it{advice if _layer(name) >= skipped.stop else ''}"
        )


def _layer(tensor: str) -> int:
    match = _LAYER.match(tensor)
    return int(match[1]) if match else -1
