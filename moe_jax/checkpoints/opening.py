"""Fetches and checks a located model's files: first the small ones, then the shards it needs."""

import dataclasses
import functools
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from moe_jax.checkpoints import surplus
from moe_jax.checkpoints.checkpoint import Checkpoint
from moe_jax.checkpoints.locate import Location
from moe_jax.checkpoints.schemes import Schemes
from moe_jax.checkpoints.sources import StoredTensors
from moe_jax.checkpoints.weights import HEAD, TABLE, StoredWeight, has_quantized_head, stored_mtp
from moe_jax.models.config import Config, read_config, table_repeats_head
from moe_jax.models.fields import is_present, read_fields

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "tiktoken.model",
)
_GENERATION_CONFIG = "generation_config.json"
_COMPANIONS = (_GENERATION_CONFIG, *TOKENIZER_FILES)  # The small files that travel with weights.
_NEVER_READ = {"tokenizer.model"}  # It is only passed on, and clones often leave it a pointer.
_ROWS_AT_ONCE = 4096


def config_with_files(location: Location, *, config_only: bool) -> Config:
    """With the end tokens of generation_config.json, and the bytes of every small file."""
    config = read_config(location.config_path)
    folder = None if config_only else location.folder
    if folder:
        if location.snapshot:
            location.snapshot.fetch(_COMPANIONS)
        present = [n for n in _COMPANIONS if n not in _NEVER_READ and is_present(folder / n)]
        if _GENERATION_CONFIG in present:
            eos_tokens = read_fields(folder / _GENERATION_CONFIG).integers("eos_token_id")
            config = dataclasses.replace(config, eos_tokens=eos_tokens or config.eos_tokens)
    return dataclasses.replace(config, files=read_companions(location.config_path, folder))


def read_companions(config_path: Path, folder: Path | None) -> dict[str, bytes]:
    """A model keeps these, so that it can be saved whatever becomes of its folder."""
    paths = {n: folder / n for n in _COMPANIONS} if folder else {}
    files = {name: path.read_bytes() for name, path in paths.items() if path.is_file()}
    return files | {"config.json": config_path.read_bytes()}


class LocatedTensors(StoredTensors):
    """The tensors of a folder or a hub repository."""

    def __init__(self, location: Location, config: Config, schemes: Schemes, *, progress: bool):
        assert location.folder is not None
        snapshot = location.snapshot
        fetch = functools.partial(snapshot.fetch_weights, progress=progress) if snapshot else None
        super().__init__(Checkpoint(location.folder, fetch, config.family.prefixes), schemes)
        if config.mtp and not stored_mtp(config, self):
            layer = config.settings.size("num_hidden_layers")
            raise ValueError(
                f"{location.folder} has no multi-token-prediction layer, which would hold tensor "
                f"model.layers.{layer}.eh_proj.weight. Only `save` after `load(mtp=True)`, and "
                "`quantize --mtp`, copy that layer. Leave out mtp=True, --mtp or --speculate mtp"
            )

    def with_stored_head(self, config: Config) -> Config:
        """Like transformers, unties a head that is stored with values of its own."""
        if config.tied_head and has_quantized_head(self):
            is_tied = TABLE not in self or table_repeats_head(config.settings)
            return dataclasses.replace(config, tied_head=is_tied)
        if not (config.tied_head and HEAD in self and TABLE in self):
            return config
        self._checkpoint.open([HEAD, TABLE])
        shape, rows = (config.vocab_size, config.hidden), range(config.vocab_size)

        def are_equal(rows: range) -> bool:
            head, table = (self.values(name, shape, rows) for name in (HEAD, TABLE))
            return np.array_equal(np.float32(head), np.float32(table))

        blocks = (rows[start : start + _ROWS_AT_ONCE] for start in rows[::_ROWS_AT_ONCE])
        return dataclasses.replace(config, tied_head=all(map(are_equal, blocks)))

    def open(self, weights: Iterable[StoredWeight], config: Config) -> None:
        """Fetches the shards that hold these weights, and refuses tensors that are left over."""
        checkpoint = self._checkpoint
        # A head or a table that is no weight's only repeats the other.
        names = {part.name for weight in weights for part in weight.parts} | {HEAD, TABLE}
        used = surplus.with_companions(checkpoint, names)
        surplus.refuse_unused(checkpoint, used, config)  # Before the download.
        checkpoint.open(used)
        # A shard may hold more than the index says.
        used = surplus.with_companions(checkpoint, names)
        surplus.refuse_unused(checkpoint, used, config)
