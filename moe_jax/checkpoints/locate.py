"""Turns a model's name into files: a folder, a shipped config or a hub repository."""

import dataclasses
import os
from pathlib import Path

from moe_jax.checkpoints.hub import Snapshot

_HERE = Path(__file__).parent
# A wheel carries the configs inside the package; a checkout has them at its root.
CONFIGS = _HERE / "configs" if (_HERE / "configs").is_dir() else _HERE.parents[1] / "configs"


@dataclasses.dataclass(frozen=True)
class Location:
    config_path: Path
    folder: Path | None = None  # A bare config has none.
    snapshot: Snapshot | None = None  # It fills the folder of a hub repository.


def shipped_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(CONFIGS.glob("*.json"))}


def locate(name: str | os.PathLike[str], revision: str | None, *, shape_only: bool) -> Location:
    """Only config.json is downloaded, if need be. With `shape_only`, a bare config will do."""
    if not isinstance(name, str | os.PathLike):
        raise ValueError(f"the model must be a hub id or a path, got a {type(name).__name__}")
    path = Path(name).expanduser()
    if path.is_dir() and name != "":
        location = Location(path.resolve() / "config.json", path.resolve())
    elif bare_config := path if path.is_file() else shipped_configs().get(str(name)):
        if not shape_only:
            raise ValueError(
                f"{name} is not a checkpoint: give a folder or a hub id, "
                "or ask for random weights if it is a config"
            )
        location = Location(bare_config)
    elif isinstance(name, str) and "/" in name:
        snapshot = Snapshot(name, revision)
        return Location(snapshot.folder / "config.json", snapshot.folder, snapshot)
    else:
        raise ValueError(
            f"{os.fspath(name)!r} is not a folder, a shipped config "
            f"({', '.join(shipped_configs())}) or a hub id (owner/name)"
        )
    if revision is not None:
        raise ValueError(f"revision={revision!r} needs a hub id, but {name} is on this machine")
    return location
