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
from moe_jax.models.checkpoint import Source
from moe_jax.models.names import Role, Weight
from moe_jax.models.sharding import Sharding, Spread
from moe_jax.quant import QArray
from moe_jax.quant.layouts import Kind

_INT8_GROUP, _INT4_GROUP = 128, 32


@dataclasses.dataclass(frozen=True)
class Recipe:
    dtype: np.dtype
    quantize: str | None
    group_size: int | None
    device_kind: str | None = None

    @property
    def dense_group(self) -> int:
        """How many inputs share a scale outside the routed experts."""
        return (self.group_size or _INT8_GROUP) if self.quantize else 1


def on_one_device(weight: Weight, source: Source, recipe: Recipe) -> Array | QArray:
    if weight.role is Role.EXPERTS:
        return _join(
            [_convert(part.read(source)[None], weight.role, recipe) for part in weight.parts]
        )
    return _convert(_joined([part.read(source) for part in weight.parts]), weight.role, recipe)


def on_mesh(weight: Weight, source: Source, recipe: Recipe, sharding: Sharding) -> Array | QArray:
    """Each device converts its own share. Only the experts of this process's devices are read."""
    spread = weight.spread

    def converted(share_of: Callable[[int], np.ndarray]) -> Array | QArray:
        shares = _from_shares(share_of, sharding, spread)
        return _on_each_device(_convert, sharding, spread, weight.role, recipe)(shares)

    if weight.role is Role.EXPERTS:
        table = np.asarray(weight.owner.placement.get_value().table.addressable_data(0))
        dtype = jnp.result_type(*{source.check(part.name, part.shape) for part in weight.parts})

        def expert(held: np.ndarray, device: int) -> np.ndarray:
            if held[device] < 0:
                return np.zeros((1, *weight.parts[0].share_shape), dtype)
            return weight.parts[held[device]].read(source)[None].astype(dtype, copy=False)

        experts = [converted(functools.partial(expert, held)) for held in table.T]
        return _on_each_device(_join, sharding, spread)(experts)

    tensors = [part.read(source) for part in weight.parts]

    def share_of(device: int) -> np.ndarray:
        share = _joined([p.share(t, device) for p, t in zip(weight.parts, tensors, strict=True)])
        return share[None] if spread is Spread.STACKED else share

    return converted(share_of)


def whole(tree: Any, sharding: Sharding) -> Any:
    """A copy on every device."""
    return jax.tree.map(
        lambda leaf: _from_shares(lambda _: np.asarray(leaf), sharding, Spread.WHOLE), tree
    )


def _from_shares(
    share_of: Callable[[int], np.ndarray], sharding: Sharding, spread: Spread
) -> jax.Array:
    """Joins the devices' arrays along their first axis. It asks only for this process's."""
    target = jax.NamedSharding(sharding.mesh, sharding.spec(spread))
    count = 1 if spread is Spread.WHOLE else sharding.num_devices
    indices: Any = target.addressable_devices_indices_map((count,))
    numbers = {device: index.start or 0 for device, (index,) in indices.items()}
    shares = {number: share_of(number) for number in set(numbers.values())}
    arrays = [jax.device_put(shares[number], device) for device, number in numbers.items()]
    rows, *rest = arrays[0].shape
    return jax.make_array_from_single_device_arrays((count * rows, *rest), target, arrays)


def abstract(weight: Weight, recipe: Recipe, sharding: Sharding | None) -> Any:
    """What `on_one_device` or `on_mesh` would give, as shapes."""
    rows, *rest = weight.parts[0].share_shape
    if weight.role is Role.EXPERTS:
        held = weight.owner.placement.get_value().table.shape[1] if sharding else len(weight.parts)
        shape = (held, rows, *rest)
    else:
        shape = (sum(part.share_shape[0] for part in weight.parts), *rest)
    if sharding and weight.spread is Spread.STACKED:
        shape = (1, *shape)
    share = _convert.eval_shape(jax.ShapeDtypeStruct(shape, recipe.dtype), weight.role, recipe)
    return share if sharding is None else abstract_from_shares(share, sharding, weight.spread)


def abstract_from_shares(share: Any, sharding: Sharding, spread: Spread) -> Any:
    target = jax.NamedSharding(sharding.mesh, sharding.spec(spread))
    count = 1 if spread is Spread.WHOLE else sharding.num_devices

    def joined(leaf: Any) -> jax.ShapeDtypeStruct:
        rows, *rest = leaf.shape
        return jax.ShapeDtypeStruct((count * rows, *rest), leaf.dtype, sharding=target)

    return jax.tree.map(joined, share)


def _joined(pieces: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(pieces) if len(pieces) > 1 else pieces[0]


@functools.lru_cache(maxsize=32)
def _on_each_device(function: Any, sharding: Sharding, spread: Spread, *static: Any) -> Any:
    spec = sharding.spec(spread)
    mapped = jax.shard_map(
        lambda x: function(x, *static), mesh=sharding.mesh, in_specs=spec, out_specs=spec
    )
    return jax.jit(mapped)


@jax.jit
def _join(experts: list[Array | QArray]) -> Array | QArray:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *experts)


@functools.partial(jax.jit, static_argnames=("role", "recipe"))
def _convert(tensor: Array, role: Role, recipe: Recipe) -> Array | QArray:
    """From the checkpoint's orientation and precision to the decoder's."""
    if role is Role.ROUTER:
        return tensor.astype(jnp.float32)
    if role is Role.PLAIN:
        return tensor.astype(recipe.dtype)
    if recipe.quantize is None:
        return tensor.swapaxes(-1, -2).astype(recipe.dtype)
    is_int4 = recipe.quantize == "int4" and role is Role.EXPERTS
    kind: Kind = "int4" if is_int4 else "int8"
    group = recipe.group_size or (_INT4_GROUP if is_int4 else _INT8_GROUP)
    # Quantizing rows as they are stored, then transposing the codes, takes half the time.
    rows = jax.lax.optimization_barrier(quant.quantize(tensor, kind, axis=-1, group_size=group))
    codes, scales = rows.codes.swapaxes(-1, -2), rows.scales.swapaxes(-1, -2)
    matrix = QArray.from_codes(codes, scales, kind, axis=-2, group_size=group)
    return ops.pack(matrix, device_kind=recipe.device_kind)
