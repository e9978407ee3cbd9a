"""The one private name of JAX that the ops use. It is None on a jax that has dropped it."""

import contextlib
from typing import Any

# Switches shard_map's checks of varying axes. No public switch reaches inside a shard_map.
check_vma: Any
try:
    from jax._src.config import _check_vma as check_vma
except ImportError:
    check_vma = None


def unchecked_axes() -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if check_vma is None else check_vma(False)
