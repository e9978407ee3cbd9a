"""Keeps compiled steps on disk from one run of a program to the next."""

import contextlib
import os
import re
import warnings
from pathlib import Path
from typing import Any

import jax
import platformdirs

_UNREADABLE = r"Error reading persistent compilation cache entry for '([\w.-]+)'"


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache, in the user's cache folder unless they have named another.

    This changes settings for the whole process, so it is for commands, not for the library.
    """
    if jax.config.values["jax_compilation_cache_dir"] is None:
        _use_the_users_cache_folder()
    if folder := jax.config.values["jax_compilation_cache_dir"]:
        _replace_unreadable_entries(Path(folder))


def _use_the_users_cache_folder() -> None:
    try:
        folder = platformdirs.user_cache_path("moe-jax", appauthor=False) / "compiled"
        if not folder.is_absolute():
            return
        # What is read from here is run, so it is the user's alone.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return  # A missing or read-only home costs time and nothing else.
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        # JAX's default of a second would leave out the small programs, which add up.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _replace_unreadable_entries(folder: Path) -> None:
    """A full disk or a killed process leaves an entry cut short, and JAX never overwrites one.

    It warns, compiles, and then writes the entry if there is none. The warning names only the
    function, so all of that function's entries go.
    """
    show = warnings.showwarning

    def remove_or_show(message: Warning | str, *args: Any, **keywords: Any) -> None:
        if unreadable := re.match(_UNREADABLE, str(message)):
            with contextlib.suppress(OSError):
                if entries := list(folder.glob(f"{unreadable[1]}-*-cache")):
                    for entry in entries:
                        entry.unlink()
                    return
        show(message, *args, **keywords)

    warnings.filterwarnings("always", _UNREADABLE)
    warnings.showwarning = remove_or_show
