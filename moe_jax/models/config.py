"""A decoder's shape, read from a Hugging Face config.json."""

import dataclasses
import hashlib
from collections.abc import Mapping
from pathlib import Path

from moe_jax.models.families import FAMILIES
from moe_jax.models.family import OVERRIDES, Family
from moe_jax.models.fields import Fields, read_fields
from moe_jax.models.migration import migrated
from moe_jax.models.nsa_keys import with_nsa
from moe_jax.models.rope_keys import yarn_of
from moe_jax.models.specs import LayerSpec, MoESpec

FLOAT_DTYPES = ("bfloat16", "float16", "float32")
# transformers cannot tie a quantized head. So a save for it has a float table too, and this key
# in `quantization_config` says that the table only repeats the head.
TIED_HEAD_KEY = "moe_jax_tied_head"
# What makes a config of any type describe one layer that has experts and depends on no other.
_AS_MTP = {
    "num_hidden_layers": 1,
    "decoder_sparse_step": 1,
    "indexer_types": ["full"],
    "mlp_layer_types": ["sparse"],
    "mlp_only_layers": [],
}


@dataclasses.dataclass(frozen=True)
class Config:
    model_type: str
    vocab_size: int
    hidden: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    embedding_multiplier: float
    residual_multiplier: float
    logits_divisor: float
    tied_head: bool
    max_length: int | None
    eos_tokens: tuple[int, ...]
    dtype: str | None
    settings: Fields = dataclasses.field(compare=False, repr=False)  # From `Family.settings`.
    # The checkpoint's small files, for text and for saving.
    files: Mapping[str, bytes] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    mtp: LayerSpec | None = None  # The multi-token-prediction layer, if the model is to have it.

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def moes(self) -> list[MoESpec]:
        """Of the layers that have experts, the multi-token-prediction layer last."""
        return [layer.moe for layer in (*self.layers, self.mtp) if layer and layer.moe]

    @property
    def index_sharers(self) -> set[int]:
        """The layers that attend to the tokens which an earlier layer's indexer chose."""
        is_sparse = self.layers[0].indexer is not None
        return {i for i, layer in enumerate(self.layers) if is_sparse and not layer.indexer}

    def files_digest(self) -> str:
        digests = sorted((name, hashlib.sha256(data).digest()) for name, data in self.files.items())
        return hashlib.sha256(repr(digests).encode()).hexdigest()

    def first_layers(self, count: int | None) -> "Config":
        if count is not None and not (isinstance(count, int) and 1 <= count <= len(self.layers)):
            raise ValueError(f"the model has 1 to {len(self.layers)} layers to keep, not {count}")
        return dataclasses.replace(self, layers=self.layers[:count])

    def with_mtp(self) -> "Config":
        fields = _as_read(self.settings, self.family).with_values(**_AS_MTP)
        (layer,) = with_nsa(self.family.layers(fields), fields)
        return dataclasses.replace(self, mtp=layer)


def read_config(path: Path) -> Config:
    """Reads a config.json as transformers does. A feature that the decoder lacks is refused."""
    stored = read_fields(path)
    family = FAMILIES[model_type := stored.choice("model_type", tuple(FAMILIES))]
    settings = family.settings(migrated(stored, family))
    fields = _as_read(settings, family)
    dtype_key = "dtype" if fields.has("dtype") else "torch_dtype"
    return Config(
        model_type=model_type,
        vocab_size=fields.size("vocab_size"),
        hidden=fields.size("hidden_size"),
        layers=with_nsa(family.layers(fields), fields),
        norm_eps=fields.number("rms_norm_eps"),
        embedding_multiplier=fields.number("embedding_multiplier"),
        residual_multiplier=fields.number("residual_multiplier"),
        logits_divisor=fields.number("logits_scaling"),
        tied_head=fields.flag("tie_word_embeddings") or table_repeats_head(fields),
        max_length=_max_length(fields),
        eos_tokens=fields.integers("eos_token_id"),
        dtype=fields.choice(dtype_key, FLOAT_DTYPES) if fields.has(dtype_key) else None,
        settings=settings,
    )


def table_repeats_head(settings: Fields) -> bool:
    return settings.section("quantization_config").flag(TIED_HEAD_KEY, False)


def _as_read(settings: Fields, family: Family) -> Fields:
    return settings.with_values(**family.unread | settings.section(OVERRIDES).values)


def _max_length(settings: Fields) -> int | None:
    """YaRN that was added to a config lengthens the context, though the stated length stays."""
    stated, yarn = settings.optional_size("max_position_embeddings"), yarn_of(settings)
    return stated and max(stated, int(yarn.factor * yarn.original_length) if yarn else 0)
