"""Adds adapters into the weights that they change."""

import collections
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from moe_jax import ops
from moe_jax.native import host_memory
from moe_jax.nn.adapter_sites import Site, sites_of
from moe_jax.nn.basic import Frozen
from moe_jax.nn.moe import MoE
from moe_jax.quant import QArray, Weight, dequantize, is_integer
from moe_jax.quant.layouts import Format
from moe_jax.quant.weight_quantizer import (
    DEFAULT_GROUP,
    check_quantize,
    quantize_weights,
    weight_format,
)


def merge_adapters(model: nnx.Module, *, quantize: str | None = None) -> None:
    """Adds each adapter's change to its weight and removes the adapter, in place.

    >>> from moe_jax.nn import add_adapters
    >>> layer = MoE(32, 16, 8, 2, rngs=nnx.Rngs(0))
    >>> add_adapters(layer, 4, rngs=nnx.Rngs(1))
    >>> merge_adapters(layer, quantize="int8")
    >>> layer.gate_adapter, layer.gate.get_value().kind
    (None, 'int8')

    Other weights stay as they are, except that a layer's routed gate, up and down matrices change
    precision together. Layers are merged one at a time. After a failure the rest still have their
    adapters, so the model works, and another call finishes the job.

    Args:
        quantize: "int8" or "int4", as in `load`; integer weights keep their group size. By default
            a merged matrix is float, since quantizing it again can round a small change away.

    Raises:
        ValueError: if there are no adapters, or a merged value would be NaN or Inf.
    """
    check_quantize(quantize)
    layers, dtypes = layers_to_merge(model), _dtypes(model)
    if not all(map(_is_at_hand, jax.tree.leaves([site.weight for s in layers for site in s]))):
        raise ValueError("merge_adapters needs the weights' values, in one process, outside jit")
    while layers:  # A site would keep its old weight alive.
        sites = layers.pop()
        _replace(sites, [_merged(site, quantize, dtypes[id(site.owner)]) for site in sites])


def layers_to_merge(model: nnx.Module) -> list[list[Site]]:
    """The sites of each layer that has an adapter. Kernels want a layer's three stacks alike."""
    layers = ([*own] for _, own in itertools.groupby(sites_of(model), lambda site: id(site.owner)))
    adapted = [sites for sites in layers if any(site.adapter is not None for site in sites)]
    if not adapted:
        raise ValueError(f"this {type(model).__name__} has no adapters to merge")
    for site in itertools.chain(*adapted):
        factors = filter(_is_at_hand, jax.tree.leaves(site.adapter))
        if not all(np.isfinite(factor).all() for factor in factors):
            raise ValueError(f"{site.name} holds NaN or Inf, so nothing was merged")
    return adapted


def _is_at_hand(leaf: Any) -> bool:
    if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
        return False
    return not isinstance(leaf, jax.Array) or leaf.is_fully_addressable


def _dtypes(model: nnx.Module) -> dict[int, np.dtype]:
    """For each module's id, the weights' dtype of the outermost module around it that has one."""
    dtypes: dict[int, np.dtype] = collections.defaultdict(lambda: np.dtype(np.float32))
    for _, module in sorted(nnx.iter_modules(model), key=lambda item: -len(item[0])):
        dtype = getattr(module, "param_dtype", getattr(module, "dtype", None))
        if isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating):
            dtypes |= {id(inner): dtype for _, inner in nnx.iter_modules(module)}
    return dtypes


def _merged(site: Site, quantize: str | None, dtype: np.dtype) -> nnx.Variable:
    """`dtype` is for a quantized weight that becomes float."""
    old, format, old_format = site.weight.get_value(), None, None
    if quantize:
        group = old.group_size if is_integer(old) else DEFAULT_GROUP
        format = weight_format(quantize, group, axis=-2, is_experts=isinstance(site.owner, MoE))
    if isinstance(old, QArray):
        old_format = old.format
    else:
        dtype = jax.dtypes.canonicalize_dtype(old.dtype)
    if site.adapter is None and format == old_format:
        return site.weight
    leaf = jax.tree.leaves(old)[0]
    device = min(leaf.devices(), key=lambda d: d.id) if isinstance(leaf, jax.Array) else None
    stays_float = not (format or old_format)
    sharding = leaf.sharding if getattr(leaf, "committed", False) else None
    if isinstance(sharding, jax.NamedSharding) and not stays_float:
        # A layout keeps only the leading axes.
        sharding = sharding.update(spec=jax.P(*sharding.spec[: old.ndim - 2]))
    with jax.set_mesh(None), jax.default_device(device):
        value = jax.block_until_ready(jax.device_put(_on_host(site, format, dtype), sharding))
    if stays_float:
        return site.weight.replace(value)
    return Frozen(value) if format else nnx.Param(value)


def _on_host(site: Site, format: Format | None, dtype: np.dtype) -> Weight:
    """The merged weight in NumPy arrays. Only one of its matrices is in float32 at a time."""
    adapter, stack = site.adapter, site.weight.get_value().shape[:-2]
    factors = None if adapter is None else (adapter.a[...], adapter.b[...])
    operands, merged = jax.device_get((site.weight.get_value(), factors)), None
    for index in np.ndindex(stack):
        pair = jax.tree.map(lambda leaf: leaf[index], operands)  # noqa: B023
        matrix, is_finite = _sum(*pair, 0.0 if adapter is None else adapter.scale, format, dtype)
        if not is_finite:
            raise ValueError(f"merging {site.name} gives NaN or Inf in {dtype}")
        matrix = ops.pack(matrix)
        if merged is None:
            merged = jax.tree.map(lambda x: host_memory.empty(stack + x.shape, x.dtype), matrix)
        for whole, leaf in zip(jax.tree.leaves(merged), jax.tree.leaves(matrix), strict=True):
            whole[index] = leaf
    assert merged is not None
    return merged


@functools.partial(jax.jit, static_argnums=(3, 4))
def _sum(
    weight: Weight,
    factors: tuple[Array, Array] | None,
    scale: float,
    format: Format | None,
    dtype: np.dtype,
) -> tuple[Weight, Array]:
    total = dequantize(weight) if isinstance(weight, QArray) else weight.astype(jnp.float32)
    if factors is not None:
        total += scale * jnp.matmul(*factors, precision="highest")
    is_finite = (jnp.abs(total) <= float(jnp.finfo(jnp.float32 if format else dtype).max)).all()
    return quantize_weights(total, format) if format else total.astype(dtype), is_finite


def _replace(sites: list[Site], weights: list[nnx.Variable]) -> None:
    """All or nothing, even after Ctrl-C: a change must count neither twice nor not at all."""
    adapters = [site.adapter for site in sites]
    try:
        for site, weight in zip(sites, weights, strict=True):
            setattr(site.owner, site.weight_attribute, weight)
            site.attach(None)
    except BaseException:
        for site, adapter in zip(sites, adapters, strict=True):
            setattr(site.owner, site.weight_attribute, site.weight)
            site.attach(adapter)
        raise
