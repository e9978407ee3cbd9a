"""Keeps compiled steps on disk from one run of a program to the next."""

import os
from pathlib import Path

import jax


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache, in the user's cache folder unless they have named another.

    This changes JAX's settings for the whole process, so it is for commands, not for the library.
    """
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = Path(home, "moe-jax", "compiled").expanduser()
    try:
        # What is read from here is run, so it is the user's alone.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return  # A read-only home costs time and nothing else.
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        # JAX's default of a second would leave out the small programs, which add up.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
