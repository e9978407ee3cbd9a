"""Finds and loads the compiled library, and chooses its instruction set."""

import ctypes
import functools
import itertools
import logging
import os
from pathlib import Path

import jax

from moe_jax import native
from moe_jax.native import limits

_FILE = "libmoe_jax_native.so"


def path() -> Path:
    """Where the library is, or would be."""
    if override := os.environ.get("MOE_JAX_NATIVE_LIBRARY"):
        return Path(override)
    # An editable install has two folders, one built by pip and one by `make native`.
    candidates = [Path(folder, _FILE) for folder in native.__path__]
    return max(candidates, key=lambda file: file.stat().st_mtime if file.is_file() else -1)


@functools.cache
def unavailable() -> str | None:
    """Why the kernels cannot run, or None once they are loaded and registered."""
    if not path().is_file():
        return (
            f"the native library is not built (no {path()}); reinstall moe-jax with a C++ "
            "compiler, or run `make native` in a checkout"
        )
    try:
        library = _load()
    except OSError as error:
        return f"the native library does not load: {error}"
    except AttributeError as error:
        return f"the native library is from an older moe-jax ({error}); run `make native`"
    _choose_instruction_set()
    limit_threads(limits.cpu_count())
    for name in library.moe_jax_handlers().decode().split():
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    return None


def requested_instruction_set() -> str:
    return os.environ.get("MOE_JAX_INSTRUCTION_SET", "")


def instruction_sets() -> list[str]:
    """Those that this processor can run, the best first."""
    names = map(_load().moe_jax_instruction_set, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def use_instruction_set(name: str) -> str:
    """Switches every kernel, compiled programs included, and returns the set now in use.

    An empty name means the best that works on this processor.
    """
    chosen = _load().moe_jax_select_instruction_set(name.encode())
    if chosen is None and fault(name):
        raise ValueError(f"MOE_JAX_INSTRUCTION_SET: {name} cannot be used here: {fault(name)}")
    if chosen is None:
        raise ValueError(
            f"MOE_JAX_INSTRUCTION_SET: this processor has no instruction set {name!r}; "
            f"it has {', '.join(instruction_sets())}"
        )
    return chosen.decode()


def fault(name: str) -> str:
    """What an instruction set gets wrong on this processor in a quick test, if anything."""
    return _load().moe_jax_instruction_set_fault(name.encode()).decode()


def _choose_instruction_set() -> None:
    chosen = use_instruction_set(requested_instruction_set())
    if not requested_instruction_set() and (best := instruction_sets()[0]) != chosen:
        logging.getLogger("moe_jax").warning(
            "moe-jax is using the instruction set %s, because %s failed its test here: %s. "
            "Please report this, with the names of your processor and compiler.",
            *(chosen, best, fault(best)),
        )


def limit_threads(count: int) -> None:
    """XLA starts a thread for every core that it sees, which may be more than a quota allows."""
    _load().moe_jax_limit_threads(count)


@functools.cache
def _load() -> ctypes.CDLL:
    library = ctypes.CDLL(str(path()))
    library.moe_jax_handlers.restype = ctypes.c_char_p
    library.moe_jax_select_instruction_set.restype = ctypes.c_char_p
    library.moe_jax_instruction_set.restype = ctypes.c_char_p
    library.moe_jax_instruction_set_fault.restype = ctypes.c_char_p
    return library
