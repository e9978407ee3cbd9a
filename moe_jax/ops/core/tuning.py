"""The tuning table: which implementation a call takes on a kind of device, and with what tiles.

It is the shipped entries, then those in the user's file, then any overrides. The last entry that
matches a call wins. Ops read it when they are traced, so a function that `jit` has already traced
keeps its choices.
"""

import contextlib
import contextvars
import dataclasses
import fnmatch
import functools
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from platformdirs.unix import Unix

from moe_jax.ops import checks
from moe_jax.ops.core import tuning_v1

__all__ = ["Entry", "override", "path", "store", "table"]

_VERSION = 2
_SHIPPED = Path(__file__).with_name("tuning.json")
_IMPLEMENTATIONS = ("xla", "native", "pallas")


@dataclasses.dataclass(frozen=True)
class Entry:
    """One row of the table.

    Attributes:
        device: a device kind as JAX names it, or a pattern such as "NVIDIA H100*".
        op: the op's name, such as "grouped_matmul", or a pattern.
        regime: the class of calls, as `moe_jax.explain` reports it, or a pattern.
        implementation: what `implementation=None` takes: "xla", "native" or "pallas".
        tiles: the kernel's settings. They also apply when the kernel is asked for by name.
        form: the dtypes, formats and sizes that a Pallas kernel has passed with, as
            `moe_jax.explain` reports them, or a pattern.
    """

    device: str
    op: str
    regime: str
    implementation: str
    tiles: Mapping[str, int] = dataclasses.field(default_factory=dict, hash=False)
    form: str = "*"

    def __post_init__(self) -> None:
        for name in ("device", "op", "regime", "form"):
            if not isinstance(getattr(self, name), str):
                raise ValueError(f"{name} must be a string, got {getattr(self, name)!r}")
        checks.one_of("implementation", self.implementation, _IMPLEMENTATIONS)
        if not isinstance(self.tiles, Mapping) or not all(
            isinstance(name, str) and isinstance(size, int) and size >= 0
            for name, size in self.tiles.items()
        ):
            raise ValueError(f"tiles must map names to whole numbers, got {self.tiles!r}")
        object.__setattr__(self, "tiles", dict(self.tiles))

    @property
    def key(self) -> tuple[str, str, str, str]:
        return self.device, self.op, self.regime, self.form


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """The table at one moment. It hashes by identity, which is cheap for `jit` to check."""

    entries: tuple[Entry, ...]

    def find(self, device: str, op: str, regime: str, form: str) -> Entry | None:
        for entry in reversed(self.entries):
            if all(map(_matches, (device, op, regime, form), entry.key)):
                return entry
        return None

    def in_force(self, device: str) -> Iterator[Entry]:
        """The entries for this kind of device that no later one covers."""
        return (e for e in self.entries if self.find(device, e.op, e.regime, e.form) is e)


def is_pattern(rule: str) -> bool:
    return re.search(r"[*?[]", rule) is not None


def _matches(name: str, rule: str) -> bool:
    return name == rule or fnmatch.fnmatchcase(name, rule)


_overrides = contextvars.ContextVar[tuple[Entry, ...]]("overrides", default=())


def path() -> Path:
    """The user's file: $MOE_JAX_TUNING, or moe-jax/tuning.json in the user's config folder."""
    if (file := _path()) is None:
        raise ValueError("there is no home folder for the tuning table; set MOE_JAX_TUNING")
    return file


def _path() -> Path | None:
    return _path_for(*map(os.environ.get, ("MOE_JAX_TUNING", "XDG_CONFIG_HOME", "HOME")))


@functools.lru_cache(maxsize=8)  # Every op asks.
def _path_for(named: str | None, *environment: str | None) -> Path | None:
    if named:
        return Path(os.path.expanduser(named))
    try:
        return Unix("moe-jax").user_config_path / "tuning.json"  # ~/.config on macOS too
    except RuntimeError:  # No home is known.
        return None


def table() -> tuple[Entry, ...]:
    """The entries now in force, weakest first."""
    return snapshot().entries


@contextlib.contextmanager
def override(*entries: Entry) -> Iterator[None]:
    """Puts entries above all others for the ops traced in this context."""
    token = _overrides.set(_overrides.get() + _checked(entries))
    try:
        yield
    finally:
        _overrides.reset(token)


def store(entries: Iterable[Entry]) -> None:
    """Adds entries to the user's file, replacing those for the same device, op, regime and form."""
    file = path().resolve()
    latest: dict[tuple[str, ...], Entry] = {}
    for entry in _read(file) + _checked(entries):
        latest.pop(entry.key, None)
        latest[entry.key] = entry
    rows = ",\n".join(f"  {json.dumps(dataclasses.asdict(entry))}" for entry in latest.values())
    try:
        write_whole(file, f'{{"version": {_VERSION}, "entries": [\n{rows}\n]}}\n')
    except OSError as error:
        raise OSError(
            f"cannot write the tuning table {file}: {error.strerror}; "
            "MOE_JAX_TUNING can name another file"
        ) from error


def write_whole(file: Path, text: str) -> None:
    """After a crash the file holds the old text or the new."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{file.name}.{uuid.uuid4().hex}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def snapshot() -> Snapshot:
    if file := _path():
        try:
            status = file.stat()
        except OSError:  # The file is absent, or the home is no folder that can be entered.
            pass
        else:
            revision = (status.st_ino, status.st_mtime_ns, status.st_size)
            return _snapshot(file, revision, _overrides.get())
    return _snapshot(None, (), _overrides.get())


@functools.lru_cache(maxsize=64)
def _snapshot(
    file: Path | None, revision: tuple[int, ...], overrides: tuple[Entry, ...]
) -> Snapshot:
    return Snapshot(_read(_SHIPPED) + (_read(file) if file else ()) + overrides)


def _checked(entries: Iterable[Entry]) -> tuple[Entry, ...]:
    entries = tuple(entries)
    for entry in entries:
        if not isinstance(entry, Entry):
            raise ValueError(f"expected a moe_jax.tuning.Entry, got {entry!r}")
    return entries


def _read(file: Path) -> tuple[Entry, ...]:
    try:
        content = json.loads(file.read_bytes())
        if not isinstance(content, dict) or not isinstance(content.get("entries"), list):
            raise ValueError('it must be an object with a "version" and a list of "entries"')
        if (version := content.get("version")) not in (1, _VERSION):
            raise ValueError(f"its version is {version!r}, not 1 or {_VERSION}")
        entries = tuple(Entry(**entry) for entry in content["entries"])
        return tuple(new for old in entries for new in _upgraded(old)) if version == 1 else entries
    except (FileNotFoundError, NotADirectoryError):
        return ()
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"cannot read the tuning table {file}: {error}") from error


def _upgraded(entry: Entry) -> list[Entry]:
    """A version 1 entry of `tune`'s, for each form that was tested. A user's own stays as it is."""
    if entry.implementation != "pallas" or any(map(is_pattern, entry.key[:3])):
        return [entry]
    forms = tuning_v1.tested_forms(entry.op, entry.regime)
    return [dataclasses.replace(entry, form=form) for form in forms] or [entry]
