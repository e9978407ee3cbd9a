"""The private names of JAX that the ops use. Most of the ops work on a jax that has dropped one."""

import contextlib
from typing import Any

import numpy as np

# Switches shard_map's checks of varying axes. No public switch reaches inside a shard_map.
check_vma: Any
try:
    from jax._src.config import _check_vma as check_vma
except ImportError:
    check_vma = None


def unchecked_axes() -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if check_vma is None else check_vma(False)


def has_mapped_explicit_axis() -> bool:
    """Whether an enclosing vmap maps an axis that is sharded, which shard_map then cannot take."""
    try:
        from jax._src.core import get_axis_env

        return bool(get_axis_env().explicit_mesh_axis_names)
    except (AttributeError, ImportError):
        return False


def tile_assignment(sharding: Any, ndim: int) -> np.ndarray | None:
    """The devices' numbers, laid out like their tiles, with copies along a last axis."""
    tiled = sharding._to_xla_hlo_sharding(ndim)
    if not tiled.is_tiled():
        return None
    counts = tiled.tile_assignment_dimensions()[:ndim]
    return np.reshape(tiled.tile_assignment_devices(), (*counts, -1))


BACKEND_LOGGER = "jax._src.xla_bridge"  # It warns of a GPU that has no plugin.
