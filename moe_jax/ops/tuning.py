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
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

__all__ = ["Entry", "override", "path", "store", "table"]

_VERSION = 1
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
    """

    device: str
    op: str
    regime: str
    implementation: str
    tiles: Mapping[str, int] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for name in ("device", "op", "regime"):
            if not isinstance(getattr(self, name), str):
                raise ValueError(f"{name} must be a string, got {getattr(self, name)!r}")
        if self.implementation not in _IMPLEMENTATIONS:
            raise ValueError(
                f"implementation must be one of {_IMPLEMENTATIONS}, got {self.implementation!r}"
            )
        if not isinstance(self.tiles, Mapping) or not all(
            isinstance(name, str) and isinstance(size, int) and size >= 0
            for name, size in self.tiles.items()
        ):
            raise ValueError(f"tiles must map names to whole numbers, got {self.tiles!r}")
        object.__setattr__(self, "tiles", dict(self.tiles))


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """The table at one moment. It hashes by identity, which is cheap for `jit` to check."""

    entries: tuple[Entry, ...]

    def find(self, device: str, op: str, regime: str) -> Entry | None:
        for entry in reversed(self.entries):
            pairs = ((device, entry.device), (op, entry.op), (regime, entry.regime))
            if all(name == rule or fnmatch.fnmatchcase(name, rule) for name, rule in pairs):
                return entry
        return None


_overrides = contextvars.ContextVar[tuple[Entry, ...]]("overrides", default=())


def path() -> Path:
    """The user's file: $MOE_JAX_TUNING, or moe-jax/tuning.json in the user's config folder."""
    config = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    return Path(os.environ.get("MOE_JAX_TUNING") or f"{config}/moe-jax/tuning.json").expanduser()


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
    """Adds entries to the user's file, replacing those for the same device, op and regime."""
    file = path().resolve()
    latest: dict[tuple[str, str, str], Entry] = {}
    for entry in _read(file) + _checked(entries):
        key = (entry.device, entry.op, entry.regime)
        latest.pop(key, None)
        latest[key] = entry
    rows = ",\n".join(f"  {json.dumps(dataclasses.asdict(entry))}" for entry in latest.values())
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{file.name}.{uuid.uuid4().hex}")
    try:
        draft.write_text(f'{{"version": {_VERSION}, "entries": [\n{rows}\n]}}\n', encoding="utf-8")
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def snapshot() -> Snapshot:
    file = path()
    try:
        status = file.stat()
        revision: tuple[int, ...] = (status.st_ino, status.st_mtime_ns, status.st_size)
    except FileNotFoundError:
        revision = ()
    return _snapshot(file, revision, _overrides.get())


@functools.lru_cache(maxsize=64)
def _snapshot(file: Path, revision: tuple[int, ...], overrides: tuple[Entry, ...]) -> Snapshot:
    return Snapshot(_read(_SHIPPED) + _read(file) + overrides)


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
        if content.get("version") != _VERSION:
            raise ValueError(f"its version is {content.get('version')!r}, not {_VERSION}")
        return tuple(Entry(**entry) for entry in content["entries"])
    except FileNotFoundError:
        return ()
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"cannot read the tuning table {file}: {error}") from error
