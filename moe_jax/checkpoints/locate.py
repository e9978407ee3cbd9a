"""Turns a model's name into files: a folder, a shipped config or a hub repository."""

import os
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from moe_jax.checkpoints.companions import TOKENIZER_FILES

_HERE = Path(__file__).parent
# A wheel carries the configs inside the package; a checkout has them at its root.
CONFIGS = _HERE / "configs" if (_HERE / "configs").is_dir() else _HERE.parents[1] / "configs"


def shipped_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(CONFIGS.glob("*.json"))}


def find_config(
    name: str | os.PathLike[str], *, shape_only: bool, revision: str | None = None
) -> Path:
    """The model's config.json, downloaded if need be. With `shape_only`, a bare config will do."""
    path = Path(name).expanduser()
    if path.is_dir() and name != "":
        return path / "config.json"
    bare_config = path if path.is_file() else shipped_configs().get(str(name))
    if bare_config is None:
        companions = [] if shape_only else ["generation_config.json", *TOKENIZER_FILES]
        return (
            _download(name, revision, ["config.json", *companions], progress=False) / "config.json"
        )
    if not shape_only:
        raise ValueError(
            f"{name} is not a checkpoint: give a folder or a hub id, "
            "or ask for random weights if it is a config"
        )
    return bare_config


def find_weights(name: str | os.PathLike[str], *, revision: str | None, progress: bool) -> Path:
    """The checkpoint's folder, downloaded if need be. Code and pickles are never fetched."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path.resolve()
    return _download(
        name, revision, ["model*.safetensors", "*.json", "chat_template.jinja"], progress=progress
    )


class _HiddenBar(tqdm):
    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **options | {"disable": True})


def _download(
    name: str | os.PathLike[str], revision: str | None, patterns: list[str], *, progress: bool
) -> Path:
    # Imported here because it is slow to import and most users of the package never need it.
    import huggingface_hub
    from huggingface_hub.errors import HFValidationError

    unknown = f"{os.fspath(name)!r} is not a folder, a shipped config"
    if not isinstance(name, str) or "/" not in name:
        raise ValueError(f"{unknown} ({', '.join(shipped_configs())}) or a hub id (owner/name)")
    bar = None if progress else _HiddenBar
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=patterns, tqdm_class=bar
            )
        )
    except HFValidationError:
        raise ValueError(f"{unknown} or a hub id (owner/name)") from None
    except Exception as error:  # The hub's HTTP client has exceptions of its own.
        raise ValueError(f"{unknown} or a repository that could be downloaded: {error}") from error
