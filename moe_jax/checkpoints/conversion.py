"""Turns stored tensors into the decoder's weights, on one device or on a mesh."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from moe_jax import ops, quant
from moe_jax.checkpoints import host_packing
from moe_jax.checkpoints.sources import Source, host_rows, row_widths
from moe_jax.checkpoints.weights import Part, Role, StoredWeight
from moe_jax.models.distributed.sharding import Partition, Sharding
from moe_jax.ops.core import tuning
from moe_jax.quant import QArray
from moe_jax.quant.layouts import Format
from moe_jax.quant.qarray import CODE_DTYPES, encode
from moe_jax.quant.weight_quantizer import DEFAULT_GROUP, quantize_weights, weight_format


@dataclasses.dataclass(frozen=True)
class Recipe:
    dtype: np.dtype  # Of float weights.
    quantize: str | None
    group_size: int | None
    device_kind: str | None = None
    # Layouts follow the tuning table, so a new table needs new traces.
    table: tuning.Snapshot = dataclasses.field(default_factory=tuning.snapshot)

    @property
    def group(self) -> int:
        """How many inputs share a scale."""
        return (self.group_size or DEFAULT_GROUP) if self.quantize else 1

    def format_of(self, weight: StoredWeight) -> Format | None:
        """What the weight's rows become; None for floats."""
        stored = weight.stored
        if self.quantize is None or not weight.role.is_product:
            return stored
        is_experts = weight.role is Role.EXPERTS
        wanted = weight_format(self.quantize, self.group, axis=-1, is_experts=is_experts)
        # Widening int4 would gain nothing.
        if stored is None or stored.kind not in (wanted.kind, "int4"):
            return wanted
        return stored if self.group_size in (None, stored.group_size) else wanted

    def dtype_of(self, weight: StoredWeight) -> np.dtype:
        return np.dtype(np.float32) if weight.role is Role.ROUTER else self.dtype


def on_one_device(weight: StoredWeight, source: Source, recipe: Recipe) -> Array | QArray:
    wanted = recipe.format_of(weight)
    if wanted and (shapes := abstract(weight, recipe, None)).layout == "cpu":
        return host_packing.packed(weight, source, wanted, shapes)
    tensors = (_read(part, weight, source, recipe) for part in weight.parts)
    if weight.role is Role.EXPERTS:
        return _join([_convert(_stacked(tensor), wanted, recipe) for tensor in tensors])
    tensor = _joined(list(tensors))
    return _convert(tensor, wanted, recipe) if weight.role.is_product else jax.device_put(tensor)


def on_mesh(
    weight: StoredWeight, source: Source, recipe: Recipe, sharding: Sharding
) -> Array | QArray:
    """Each device converts its own share. Only the experts of this process's devices are read."""
    partition, wanted = weight.partition, recipe.format_of(weight)

    def converted(share_of: Callable[[int], Any]) -> Array | QArray:
        shares = _from_shares(share_of, sharding, partition)
        if not weight.role.is_product:
            return shares
        return _on_each_device(_convert, sharding, partition, wanted, recipe)(shares)

    if weight.role is Role.EXPERTS:
        table = np.asarray(weight.placement.table.addressable_data(0))
        dtype = jnp.result_type(*{source.check(p.name, p.shape).dtype for p in weight.parts})

        def expert(held: np.ndarray, device: int) -> Any:
            if held[device] < 0:
                return _stacked(_zeros(weight.parts[0].share_shape, weight.stored, dtype))
            tensor = _read(weight.parts[held[device]], weight, source, recipe)
            return _stacked(tensor if weight.stored else tensor.astype(dtype, copy=False))

        experts = [converted(functools.partial(expert, held)) for held in table.T]
        return _on_each_device(_join, sharding, partition)(experts)

    tensors = [_read(part, weight, source, recipe) for part in weight.parts]

    def share_of(device: int) -> Any:
        share = _joined([_share(p, t, device) for p, t in zip(weight.parts, tensors, strict=True)])
        return _stacked(share) if partition is Partition.STACKED else share

    return converted(share_of)


def whole(tree: Any, sharding: Sharding) -> Any:
    """A copy on every device."""
    return _from_shares(lambda _: jax.tree.map(np.asarray, tree), sharding, Partition.WHOLE)


def abstract(weight: StoredWeight, recipe: Recipe, sharding: Sharding | None) -> Any:
    """What `on_one_device` or `on_mesh` would give, as shapes."""
    rows, *rest = weight.parts[0].share_shape
    if weight.role is Role.EXPERTS:
        held = weight.placement.table.shape[1] if sharding else len(weight.parts)
        shape = (held, rows, *rest)
    else:
        shape = (sum(part.share_shape[0] for part in weight.parts), *rest)
    if sharding and weight.partition is Partition.STACKED:
        shape = (1, *shape)
    if weight.role.is_product:
        shape = (*shape[:-2], shape[-1], shape[-2])
    share: Any = jax.ShapeDtypeStruct(shape, recipe.dtype_of(weight))
    if wanted := recipe.format_of(weight):
        share = _packed_zeros.eval_shape(shape, wanted, recipe)
    return share if sharding is None else abstract_from_shares(share, sharding, weight.partition)


def abstract_from_shares(
    share: Any, sharding: Sharding, partition: Partition = Partition.WHOLE
) -> Any:
    target = jax.NamedSharding(sharding.mesh, sharding.spec(partition))
    count = 1 if partition is Partition.WHOLE else sharding.num_devices

    def joined(leaf: Any) -> jax.ShapeDtypeStruct:
        rows, *rest = leaf.shape
        return jax.ShapeDtypeStruct((count * rows, *rest), leaf.dtype, sharding=target)

    return jax.tree.map(joined, share)


def _read(part: Part, weight: StoredWeight, source: Source, recipe: Recipe) -> Any:
    """On the host: a product's codes or floats as they are stored, or any other weight finished."""
    tensor = part.read(source, weight.stored)
    if weight.role.is_product:
        return tensor
    return tensor.astype(recipe.dtype_of(weight), order="C", copy=False)


def _share(part: Part, tensor: np.ndarray | QArray, device: int) -> Any:
    """The device's stretch of a tensor, filled up with zeros."""
    if part.split is None:
        return tensor
    axis, size = part.split

    def stretch(array: Any, size: int) -> np.ndarray:
        held = array[(*[slice(None)] * axis, slice(device * size, (device + 1) * size))]
        widths = [(0, size - n if i == axis else 0) for i, n in enumerate(held.shape)]
        return np.pad(held, widths)

    if not isinstance(tensor, QArray) or axis == 0:
        return jax.tree.map(lambda leaf: stretch(leaf, size), tensor)
    width, groups = row_widths(tensor.format, size)
    scales = stretch(tensor.stored_scales, groups) if tensor.group_size else tensor.stored_scales
    return host_rows(stretch(tensor.stored_codes, width), scales, tensor.format, size)


def _zeros(shape: tuple[int, ...], stored: Format | None, dtype: np.dtype) -> np.ndarray | QArray:
    if stored is None:
        return np.zeros(shape, dtype)
    rows, inputs = shape
    width, groups = row_widths(stored, inputs)
    codes = np.zeros((rows, width), CODE_DTYPES[stored.kind])
    return host_rows(codes, np.zeros((rows, groups), stored.scale_dtype), stored, inputs)


def _stacked(tensor: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[None], tensor)


def _joined(tensors: list[Any]) -> Any:
    return jax.tree.map(lambda *a: np.concatenate(a), *tensors) if len(tensors) > 1 else tensors[0]


def _from_shares(share_of: Callable[[int], Any], sharding: Sharding, partition: Partition) -> Any:
    """Joins the devices' arrays along their first axis. It asks only for this process's."""
    target = jax.NamedSharding(sharding.mesh, sharding.spec(partition))
    count = 1 if partition is Partition.WHOLE else sharding.num_devices
    indices: Any = target.addressable_devices_indices_map((count,))
    numbers = {device: index.start or 0 for device, (index,) in indices.items()}
    shares = {number: share_of(number) for number in set(numbers.values())}

    def joined(*arrays: Array) -> Array:
        rows, *rest = arrays[0].shape
        return jax.make_array_from_single_device_arrays((count * rows, *rest), target, list(arrays))

    return jax.tree.map(joined, *(jax.device_put(shares[n], d) for d, n in numbers.items()))


@functools.lru_cache(maxsize=32)
def _on_each_device(function: Any, sharding: Sharding, partition: Partition, *static: Any) -> Any:
    spec = sharding.spec(partition)
    mapped = jax.shard_map(
        lambda x: function(x, *static), mesh=sharding.mesh, in_specs=spec, out_specs=spec
    )
    return jax.jit(mapped)


@jax.jit
def _join(experts: list[Array | QArray]) -> Array | QArray:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *experts)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _convert(rows: Array | QArray, wanted: Format | None, recipe: Recipe) -> Array | QArray:
    """A product's weight, from the checkpoint's orientation and precision to the decoder's."""
    if isinstance(rows, QArray) and rows.format != wanted:
        rows = quant.dequantize(rows)
    if not isinstance(rows, QArray):
        if wanted is None:
            return rows.swapaxes(-1, -2).astype(recipe.dtype)
        # Quantizing rows as they are stored, then transposing the codes, takes half the time.
        rows = jax.lax.optimization_barrier(quantize_weights(rows, wanted))
    assert isinstance(rows, QArray)
    codes, scales = rows.codes.swapaxes(-1, -2), rows.scales.swapaxes(-1, -2)
    return _packed(codes, scales, rows.format, recipe.device_kind)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _packed_zeros(shape: tuple[int, ...], format: Format, recipe: Recipe) -> QArray:
    *leading, inputs, outputs = shape
    scales = jnp.zeros((*leading, row_widths(format, inputs)[1], outputs), jnp.float32)
    return _packed(jnp.zeros(shape, CODE_DTYPES[format.kind]), scales, format, recipe.device_kind)


def _packed(codes: Array, scales: Array, format: Format, device_kind: str | None) -> QArray:
    matrix = encode(codes, scales, dataclasses.replace(format, axis=-2))
    return ops.pack(matrix, device_kind=device_kind)
