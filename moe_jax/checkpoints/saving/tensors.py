"""Turns the decoder's weights back into a checkpoint's tensors, by reading `weights` backwards."""

import dataclasses
import functools
import itertools
import math
import operator
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import Array

from moe_jax.checkpoints.weights import Part, Role, StoredWeight
from moe_jax.models.distributed.sharding import Partition, Sharding
from moe_jax.quant import QArray
from moe_jax.quant.layouts import Format


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Floats, or codes with their scales, on the host. A matrix is [..., out, in]."""

    values: np.ndarray
    scales: np.ndarray | None = None
    format: Format | None = None

    def map(self, function: Any) -> "Tensor":
        scales = None if self.scales is None else function(self.scales)
        return Tensor(function(self.values), scales, self.format)

    def dequantized(self, dtype: np.dtype) -> np.ndarray:
        assert self.scales is not None and self.format is not None
        inputs = self.values.shape[-1]
        values = self.scales.astype(np.float32).take(
            np.arange(inputs) // (self.format.group_size or inputs), axis=-1
        )
        values *= self.values.astype(np.float32)
        return values.astype(dtype, copy=False)


@dataclasses.dataclass(frozen=True)
class Outline:
    """What is known of a tensor before it is fetched: the dtype of floats, or its rows' format."""

    shape: tuple[int, ...]
    dtype: str | None = None
    format: Format | None = None


def outlines(weights: Iterable[tuple[StoredWeight, Any]]) -> dict[str, Outline]:
    """Of each tensor that `tensors` would give. Shapes may stand in for the values."""
    found: dict[str, Outline] = {}
    for weight, value in weights:
        dtype, format = None, None
        if not isinstance(value, QArray):
            dtype = jax.dtypes.canonicalize_dtype(value.dtype).name
        elif weight.role.is_product and value.axis == -2:
            format = dataclasses.replace(value.format, axis=-1)
        else:
            name = weight.parts[0].name
            raise ValueError(f"{name} is quantized in a way that a checkpoint cannot hold")
        for part in weight.parts:
            outline = Outline(part.shape, dtype, format)
            if found.setdefault(part.name, outline) != outline:
                raise ValueError(f"the weights that make up {part.name} differ in precision")
    return found


def tensors(
    weights: Iterable[tuple[StoredWeight, Array | QArray]], sharding: Sharding | None
) -> Iterator[tuple[str, Tensor]]:
    """Each tensor and its name, as soon as the weights that share it have all come."""
    unfinished: dict[str, tuple[Tensor, int]] = {}
    for weight, value in weights:
        for part, piece in _pieces(weight, value, sharding):
            if part.name not in unfinished:
                unfinished[part.name] = _empty(part, piece), 0
            tensor, filled = unfinished.pop(part.name)
            _window(part, tensor.values)[...] = piece.values
            if tensor.scales is not None:
                _window(part, tensor.scales)[...] = piece.scales
            if (filled := filled + piece.values.size) == tensor.values.size:
                yield part.name, tensor
            else:
                unfinished[part.name] = tensor, filled
    assert not unfinished, list(unfinished)


def _empty(part: Part, piece: Tensor) -> Tensor:
    values = np.empty(part.shape, piece.values.dtype)
    if piece.scales is None:
        return Tensor(values)
    scales = np.empty((*part.shape[:-1], piece.scales.shape[-1]), piece.scales.dtype)
    return Tensor(values, scales, piece.format)


def _window(part: Part, array: np.ndarray) -> np.ndarray:
    """The place in `array` that the part is read from, to write through."""
    if part.rows is not None:
        array = array.reshape(-1, array.shape[-1])[part.rows.start : part.rows.stop]
    return part.view(array)


def _pieces(
    weight: StoredWeight, value: Array | QArray, sharding: Sharding | None
) -> Iterator[tuple[Part, Tensor]]:
    """Each part's view, free of packing, padding and placement."""
    name = weight.parts[0].name
    shares = _shares(value, weight.partition, sharding) if sharding else [value]
    if weight.role is Role.EXPERTS:
        yield from _experts(weight, shares, sharding)
        return
    index = 0 if sharding and weight.partition is Partition.STACKED else None
    held = [_fetch(share, index, is_matrix=weight.role is Role.MATRIX) for share in shares]
    ends = list(itertools.accumulate(part.share_shape[0] for part in weight.parts))
    _check_shape(name, held[0].values.shape, (ends[-1], *weight.parts[0].share_shape[1:]))
    for part, start, end in zip(weight.parts, [0, *ends], ends, strict=False):
        rows = operator.itemgetter(slice(start, end))
        yield part, _joined(part, [tensor.map(rows) for tensor in held])


def _experts(
    weight: StoredWeight, shares: list[Array | QArray], sharding: Sharding | None
) -> Iterator[tuple[Part, Tensor]]:
    table = np.arange(len(weight.parts))[None]
    if sharding:
        table = np.asarray(weight.placement.table)
    first = weight.parts[0]
    _check_shape(first.name, shares[0].shape, (table.shape[1], *first.view_shape[::-1]))
    for expert, part in enumerate(weight.parts):
        piece, *replicas = (
            _fetch(shares[device], int(index), is_matrix=True)
            for device, index in np.argwhere(table == expert)
        )
        if any(replica.values.tobytes() != piece.values.tobytes() for replica in replicas):
            warnings.warn("an expert's replicas differ; only the first is saved", stacklevel=1)
        yield part, piece


def _check_shape(name: str, actual: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if actual != wanted:
        raise ValueError(f"the weight for {name} has shape {actual}; the config implies {wanted}")


def _shares(
    value: Array | QArray, partition: Partition, sharding: Sharding
) -> list[Array | QArray]:
    """What each device holds, in order. Of a weight that all hold, one copy."""
    # Training under automatic axes, or restoring, may have laid it out otherwise.
    planned = jax.NamedSharding(sharding.mesh, sharding.spec(partition))
    leaves, tree = jax.tree.flatten(jax.device_put(value, planned))
    count = 1 if partition is Partition.WHOLE else None
    by_leaf = [{s.index[0].start or 0: s.data for s in leaf.addressable_shards} for leaf in leaves]
    in_order = [[held[start] for start in sorted(held)][:count] for held in by_leaf]
    return [jax.tree.unflatten(tree, share) for share in zip(*in_order, strict=True)]


def _joined(part: Part, shares: list[Tensor]) -> Tensor:
    """The devices' shares side by side, less the zeros that the last ones hold."""
    if part.split is None or part.share_shape == part.view_shape:
        return shares[0]
    axis, size = part.split
    shape, format = part.view_shape, shares[0].format
    shares = shares[: math.ceil(shape[axis] / size)]
    values = np.concatenate([share.values for share in shares], axis)[tuple(map(slice, shape))]
    if format is None:
        return Tensor(values)
    scales: list[Any] = [share.scales for share in shares]
    group = format.group_size or shape[1]
    if axis == 1 and size % group:
        # The devices have cut a group, which only a scale that they agree on can survive.
        agreed = all(held.tobytes() == scales[0].tobytes() for held in scales)
        if group < shape[1] or not agreed:
            raise ValueError(f"{part.name} has groups that depend on the mesh")
    joined = np.concatenate(scales, axis)[: shape[0], : math.ceil(shape[1] / group)]
    return Tensor(values, joined, format)


def _fetch(value: Array | QArray, index: int | None, *, is_matrix: bool) -> Tensor:
    with jax.set_mesh(None):  # A share is on one device, whatever mesh the caller has set.
        values, scales = jax.device_get(_unpacked(value, index, is_matrix))
    return Tensor(values, scales, value.format if isinstance(value, QArray) else None)


@functools.partial(jax.jit, static_argnums=2)
def _unpacked(value: Any, index: int | None, is_matrix: bool) -> tuple[Array, Array | None]:
    """Always a copy: an array that is fetched itself keeps its host copy for good."""
    if index is not None:
        value = jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, index, keepdims=False), value)
    if isinstance(value, QArray):
        return value.codes.mT, value.scales.mT.astype(value.scale_dtype)
    return value.mT if is_matrix else value.copy(), None
