"""Decides which of a folder's files a save may replace."""

import contextlib
import dataclasses
import os
import re
from pathlib import Path

import safetensors

from moe_jax.checkpoints.checkpoint import INDEX, SINGLE, Checkpoint
from moe_jax.checkpoints.opening import TOKENIZER_FILES
from moe_jax.checkpoints.saving.config import FILES_KEY, saved_settings
from moe_jax.checkpoints.saving.folder import CONFIG
from moe_jax.checkpoints.saving.tensors import Outline
from moe_jax.checkpoints.schemes import VERSION_KEY, read_schemes
from moe_jax.checkpoints.sources import StoredTensors
from moe_jax.checkpoints.weights import stored_mtp
from moe_jax.models.config import Config, read_config
from moe_jax.models.fields import Fields, read_json
from moe_jax.models.nsa_keys import NSA_KEY

_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_SUFFIX = re.compile(r"_(packed|scale|shape)$")


def weight_files(folder: Path) -> set[str]:
    """The names of the files that hold a checkpoint's weights, or say where they are."""
    present = {path.name for path in folder.glob("*") if path.exists()}
    names = {name for name in present if name in (SINGLE, INDEX) or _SHARD.fullmatch(name)}
    with contextlib.suppress(ValueError):
        shards = Fields(read_json(folder / INDEX), INDEX).section("weight_map").values.values()
        names |= {name for name in map(str, shards) if name.endswith(".safetensors")} & present
    return names


def earlier_files(
    folder: Path,
    config: Config,
    outlines: dict[str, Outline],
    companions: dict[str, bytes],
    *,
    overwrite: bool,
) -> set[str]:
    """The files that saving this model replaces or removes. Any other in the way is refused."""
    if os.path.lexists(folder / "adapter_config.json"):
        raise ValueError(
            f"{folder} holds PEFT adapters, which transformers would add to the saved model; "
            "move them, or save somewhere else"
        )
    small_files = {CONFIG, *companions, *TOKENIZER_FILES}
    present = {name for name in small_files if os.path.lexists(folder / name)}
    earlier = weight_files(folder)
    if earlier and overwrite:
        earlier |= present
    elif earlier:
        try:
            own = _own_files(folder, present, companions)
            saved = read_config(folder / CONFIG)
            source = StoredTensors(Checkpoint(folder), read_schemes(saved.settings))
            _require_same_settings(saved.with_mtp() if stored_mtp(saved, source) else saved, config)
            _require_same_tensors(folder, source, earlier, outlines)
        except ValueError as error:
            raise ValueError(
                f"{folder} holds a checkpoint that is no earlier save of this model: {error}. "
                "Save somewhere else, or pass overwrite=True to replace it"
            ) from None
        earlier |= own
    if in_the_way := _in_the_way(folder, present, earlier, companions):
        raise ValueError(
            f"{folder / min(in_the_way)} is in the way, and is no part of an earlier save; "
            "move it, or save somewhere else"
        )
    return earlier | (present & set(companions))


def _in_the_way(
    folder: Path, present: set[str], earlier: set[str], companions: dict[str, bytes]
) -> set[str]:
    def is_unchanged(name: str) -> bool:
        return (folder / name).is_file() and (folder / name).read_bytes() == companions.get(name)

    others, written = present - earlier, {CONFIG, *companions}
    names = {name for name in others & written if not is_unchanged(name)}
    # What a user has added to one tokenizer, a chat template above all, would apply to another.
    if not all(map(is_unchanged, (earlier | written) & set(TOKENIZER_FILES))):
        names |= others - written
    names |= {name for name in earlier if (folder / name).is_dir()}
    # Files in a linked subfolder belong to whatever it leads to.
    subfolders = {folder / os.path.dirname(name) for name in earlier | written} - {folder}
    return names | {path.name for path in subfolders if path.is_symlink() or path.is_file()}


def _own_files(folder: Path, present: set[str], companions: dict[str, bytes]) -> set[str]:
    """Which of the small files that are present the earlier save wrote."""
    values = read_json(folder / CONFIG)
    if VERSION_KEY not in values:
        raise ValueError("moe-jax did not write it")
    if isinstance(listed := values.get(FILES_KEY), list):
        return present & {CONFIG, *map(str, listed)}
    # Version 1 has no list, so a further file may be either stale or the user's own.
    if further := present - {CONFIG, *companions}:
        raise ValueError(f"it has {min(further)}, which this model lacks")
    return present


def _require_same_settings(earlier: Config, config: Config) -> None:
    if earlier.mtp and not config.mtp:
        raise ValueError("its multi-token-prediction layer, which mtp=True loads, would be lost")
    incidental = ("model_type", "tied_head", "max_length", "eos_tokens", "dtype")
    alike = dataclasses.replace(earlier, **{key: getattr(config, key) for key in incidental})
    if alike != config or earlier.family.architecture != config.family.architecture:
        old, new = saved_settings(earlier), saved_settings(config)
        old, new = ({NSA_KEY: None} | values for values in (old, new))
        keys = [key for key in new if key in old and old[key] != new[key]]
        changes = (f"its {key} is {old[key]}, not {new[key]}" for key in keys)
        raise ValueError("; ".join(changes) or "its settings differ")


def _require_same_tensors(
    folder: Path, source: StoredTensors, files: set[str], outlines: dict[str, Outline]
) -> None:
    for name, wanted in outlines.items():
        storage = source.check(name, wanted.shape)
        format = storage.scheme.format if storage.scheme else None
        found = Outline(wanted.shape, None if format else storage.dtype.name, format)
        if found != wanted:
            raise ValueError(f"its {name} is {_precision(found)}, not {_precision(wanted)}")
    seen: set[str] = set()
    for file in sorted(files - {INDEX}):
        for name in _tensor_names(folder / file):
            if name in seen or _SUFFIX.sub("", name) not in outlines:
                raise ValueError(f"tensor {name} in {file} would be lost")
            seen.add(name)


def _tensor_names(path: Path) -> list[str]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return list(file.keys())
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path.name} is damaged ({error})") from None


def _precision(outline: Outline) -> str:
    if outline.format is None:
        return str(outline.dtype)
    kind, group, scales = outline.format.kind, outline.format.group_size, outline.format.scale_dtype
    return f"{kind} in groups of {group or 'a row'} with {scales} scales"
