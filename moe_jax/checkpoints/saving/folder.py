"""Replaces the checkpoint in a folder at one stroke, and touches nothing else there.

Swapping the folder for another would strand its other files, and cannot be done to a mount point
or the current directory. Renaming files one by one would show a mixture of old and new. So, for a
moment, each file is a link through one more link, which a single rename turns:

    folder/NAME -> .moe-jax-save/current/NAME        .moe-jax-save/current -> old, then new

A link that leads nowhere is an absent file. Wherever the process dies, any reader finds one whole
checkpoint, and the next save tidies up.
"""

import contextlib
import functools
import operator
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

CONFIG = "config.json"
_WORK = ".moe-jax-save"


@contextlib.contextmanager
def replacing_checkpoint(folder: Path, find_earlier: Callable[[], set[str]]) -> Iterator[Path]:
    """Yields a folder to write into, whose files become `folder`'s checkpoint if all goes well.

    `find_earlier` names the files to replace or remove, or raises to refuse. It is called once no
    other save can change them.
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
            earlier = find_earlier()
            new = folder / _WORK / "new"
            new.mkdir(0o700, parents=True)  # Until its files have their permissions.
            if earlier:  # Before the long part, since not every file system has links.
                _hold(folder, earlier)
            yield new
            _set_modes(folder, earlier)
            _commit(folder, earlier)
            _settle(folder)
        finally:  # Also if settling itself is interrupted.
            _settle(folder)
            for path in created:
                with contextlib.suppress(OSError):  # Only a failure leaves it empty.
                    path.rmdir()


def _hold(folder: Path, names: set[str]) -> None:
    """Gives the earlier files second names, behind `current`."""
    old = folder / _WORK / "old"
    old.mkdir()
    try:
        for name in names:
            (old / name).parent.mkdir(exist_ok=True)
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
    _sync(*{(old / name).parent for name in names}, old, old.parent)


def _set_modes(folder: Path, earlier: set[str]) -> None:
    """A file keeps its mode. One with a new name gets what all the earlier ones allowed."""
    new = folder / _WORK / "new"
    present = (name for name in earlier if (folder / name).exists())
    modes = {name: stat.S_IMODE((folder / name).stat().st_mode) for name in present}
    # safetensors makes its files private, so the work folder shows what the umask gives.
    usual = new.parent.stat().st_mode & 0o666
    common = functools.reduce(operator.and_, modes.values()) if modes else usual
    for name in _files(new):
        (new / name).chmod(modes.get(name, common))
    shutil.copymode(new.parent, new)


def _commit(folder: Path, earlier: set[str]) -> None:
    work = folder / _WORK
    new, current = work / "new", work / "current"
    _sync(*new.rglob("*"), new)
    if earlier:
        names = earlier | _files(new)
        for name in sorted(names):
            (folder / name).parent.mkdir(exist_ok=True)
            _point(folder, folder / name, _through_current(name))
        _sync(*{(folder / name).parent for name in names})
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
    held = _files(current)
    names = held | _files(work / "old") | _files(work / "new")
    links = {name for name in names if _target(folder / name) == _through_current(name)}
    for name in links - held:
        os.unlink(folder / name)
    # A first save needs no links: the folder is no checkpoint until it has its config.
    for name in sorted(held, key=lambda name: (name == CONFIG, name.endswith(CONFIG))):
        if name in links or not (current.is_symlink() or os.path.lexists(folder / name)):
            (folder / name).parent.mkdir(exist_ok=True)
            os.replace(current / name, folder / name)
    for subfolder in {(folder / name).parent for name in names} - {folder}:
        with contextlib.suppress(OSError):  # It stays unless it is empty.
            _sync(subfolder)
            subfolder.rmdir()
    _sync(folder)
    shutil.rmtree(work)


def _files(root: Path) -> set[str]:
    """Their paths from `root`, which may be absent."""
    return {path.relative_to(root).as_posix() for path in root.rglob("*") if not path.is_dir()}


def _through_current(name: str) -> str:
    return "../" * name.count("/") + f"{_WORK}/current/{name}"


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
