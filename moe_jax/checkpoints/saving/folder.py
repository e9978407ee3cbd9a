"""Replaces the checkpoint in a folder at one stroke, and touches nothing else there.

Swapping the folder for another would strand its other files, and cannot be done to a mount point
or the current directory. Renaming files one by one would show a mixture of old and new. So, for a
moment, each file is a link through one more link, which a single rename turns:

    folder/NAME -> .moe-jax-save/current/NAME        .moe-jax-save/current -> old, then new

A link that leads nowhere is an absent file. Wherever the process dies, any reader finds one whole
checkpoint, and the next save tidies up.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from moe_jax.checkpoints.companions import TOKENIZER_FILES
from moe_jax.models.config import MODEL_TYPES, Fields, read_json

CONFIG, SINGLE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_WORK = ".moe-jax-save"


@contextlib.contextmanager
def replacing_checkpoint(folder: Path, companions: dict[str, bytes]) -> Iterator[Path]:
    """Yields a folder to write into, whose files become `folder`'s checkpoint if all goes well.

    `companions` are the small files known in advance. They are written here.
    """
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, not a folder")
    if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--"):
        raise ValueError(f"{folder} belongs to the Hugging Face cache; save somewhere else")
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        _settle(folder)
        try:
            earlier = _earlier_files(folder, companions)
            new = folder / _WORK / "new"
            new.mkdir(parents=True)
            if earlier:  # Before the long part, since not every file system has links.
                _hold(folder, earlier)
            for name, content in companions.items():
                (new / name).write_bytes(content)
            yield new
            _commit(folder, earlier)
            _settle(folder)
        finally:  # Also if settling itself is interrupted.
            _settle(folder)
            for path in created:
                with contextlib.suppress(OSError):  # Only a failure leaves it empty.
                    path.rmdir()


def holds_checkpoint(folder: Path) -> bool:
    """Whether there are weights, and the config of a model type that `load` knows."""
    try:
        is_known = read_json(folder / CONFIG).get("model_type") in MODEL_TYPES
    except ValueError:
        return False
    return is_known and any(map(_is_weights, os.listdir(folder)))


def _is_weights(name: str) -> bool:
    return name in (SINGLE, INDEX) or bool(_SHARD.fullmatch(name))


def _earlier_files(folder: Path, companions: dict[str, bytes]) -> set[str]:
    """The files to replace or remove. Any other file that is in the way is refused."""
    present = set(os.listdir(folder))
    earlier = {name for name in present if _is_weights(name) or name in (CONFIG, *companions)}

    def differs(name: str) -> bool:
        return not (folder / name).is_file() or (folder / name).read_bytes() != companions[name]

    if holds_checkpoint(folder):
        with contextlib.suppress(ValueError):
            shards = Fields(read_json(folder / INDEX), INDEX).section("weight_map").values.values()
            earlier |= {n for n in map(str, shards) if n.endswith(".safetensors")} & present
        # Another tokenizer's leftovers, its chat template above all, would apply to this one.
        if any(map(differs, earlier & companions.keys() & set(TOKENIZER_FILES))):
            earlier |= present & set(TOKENIZER_FILES)
        foreign = [name for name in earlier if (folder / name).is_dir()]
    else:
        foreign = [name for name in earlier if name not in companions or differs(name)]
    if foreign:
        raise ValueError(
            f"{folder / min(foreign)} would be overwritten, and is no part of a checkpoint that "
            "moe-jax can load; move it, or save somewhere else"
        )
    return earlier


def _hold(folder: Path, names: set[str]) -> None:
    """Gives the earlier files second names, behind `current`."""
    old = folder / _WORK / "old"
    old.mkdir()
    try:
        for name in names:
            if (folder / name).is_symlink():
                os.symlink((folder / name).resolve(), old / name)
            else:
                os.link(folder / name, old / name)
        _point(folder, folder / _WORK / "current", old.name)
    except OSError as error:
        raise OSError(
            error.errno,
            f"cannot make the links that replace the checkpoint in {folder} safely "
            f"({error.strerror}); save to a new folder",
        ) from error
    _sync(old, old.parent)


def _commit(folder: Path, earlier: set[str]) -> None:
    work = folder / _WORK
    new, current = work / "new", work / "current"
    _sync(*new.iterdir(), new)
    if earlier:
        for name in sorted(earlier.union(os.listdir(new))):
            _point(folder, folder / name, _through_current(name))
        _sync(folder)
        _point(folder, current, new.name)
    else:
        os.replace(new, current)
    _sync(work)


def _settle(folder: Path) -> None:
    """Puts in place whichever files are current, and removes the rest. It can be run again."""
    work = folder / _WORK
    if not work.exists():
        return
    current = work / "current"
    held = os.listdir(current) if current.exists() else []
    links = {p.name for p in folder.iterdir() if _target(p) == _through_current(p.name)}
    for name in links.difference(held):
        os.unlink(folder / name)
    # A first save needs no links: the folder is no checkpoint until it has its config.
    for name in sorted(held, key=lambda name: name == CONFIG):
        if name in links or not (current.is_symlink() or os.path.lexists(folder / name)):
            os.replace(current / name, folder / name)
    _sync(folder)
    shutil.rmtree(work)


def _through_current(name: str) -> str:
    return f"{_WORK}/current/{name}"


def _target(path: Path) -> str | None:
    return os.readlink(path) if path.is_symlink() else None


def _point(folder: Path, link: Path, target: str) -> None:
    """Makes `link` a symbolic link, with no moment at which it is missing."""
    os.symlink(target, spare := folder / _WORK / "link")
    os.replace(spare, link)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(*paths: Path) -> None:
    for path in paths:
        with _opened(path) as descriptor:
            os.fsync(descriptor)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock dies with its process, so whatever is found under it has been abandoned."""
    import fcntl  # Windows has none, and can still load.

    with _opened(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another save to {folder} is under way") from None
        yield
