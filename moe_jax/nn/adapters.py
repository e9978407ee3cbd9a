"""Low-rank adapters (arXiv 2106.09685): adding them to layers, and keeping them in a file."""

import math
import numbers
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx

from moe_jax.nn.attention import Attention
from moe_jax.nn.basic import MLP, Adapter, Linear, check_sizes
from moe_jax.nn.mla import MLA
from moe_jax.nn.moe import MoE, Router
from moe_jax.nn.nsa import NSA
from moe_jax.parallel.exchange import AllReduce

_FORMAT, _VERSION = "moe-jax adapters", "1"


def add_adapters(
    model: nnx.Module, rank: int, *, rngs: nnx.Rngs, alpha: float | None = None, dense: bool = False
) -> None:
    """Gives each routed expert's gate, up and down matrix a trainable change of low rank, in place.

    >>> layer = MoE(32, 16, 8, 2, rngs=nnx.Rngs(0))
    >>> add_adapters(layer, 4, rngs=nnx.Rngs(1))
    >>> nnx.state(layer, nnx.LoRAParam)["gate_adapter"]["a"].shape
    (8, 32, 4)

    A float or quantized matrix W then acts as `W + alpha / rank * a @ b`. The factors are float32
    `nnx.LoRAParam`s, and b starts at zero.

    Args:
        model: a layer, a loaded model, or any module that holds layers.
        alpha: by default `rank`.
        dense: also adapt attention's projections, shared experts and dense MLPs.
    """
    check_sizes(rank=rank)
    alpha = rank if alpha is None else alpha
    if not isinstance(alpha, numbers.Real) or not 0 < float(alpha) < math.inf:
        raise ValueError(f"alpha must be a positive number, got {alpha!r}")
    sites = [site for site in sites_of(model) if dense or isinstance(site.owner, MoE)]
    if not sites:
        lacks = "moe-jax layer to adapt" if dense else "experts; dense=True adapts other layers"
        raise ValueError(f"this {type(model).__name__} has no {lacks}")
    for site in sites:
        if site.adapter is not None:
            raise ValueError(f"the model already has adapters, such as {site.name}")
    for site in sites:
        a_shape, b_shape = site.factor_shapes(rank)
        bound = a_shape[-2] ** -0.5
        a = jax.random.uniform(rngs.params(), a_shape, jnp.float32, -bound, bound)
        site.attach(Adapter(a, jnp.zeros(b_shape, jnp.float32), float(alpha) / int(rank)))


def save_adapters(model: nnx.Module, path: str | os.PathLike[str]) -> None:
    """Writes the adapters and the routing biases to one safetensors file, atomically.

    Raises:
        ValueError: if `path` holds anything but earlier adapters, which are replaced.
    """
    tensors = {}
    for site in sites_of(model):
        if (adapter := site.adapter) is not None:
            tensors[f"{site.name}.a"] = np.asarray(adapter.a[...], np.float32, order="C")
            tensors[f"{site.name}.b"] = np.asarray(adapter.b[...], np.float32, order="C")
            tensors[f"{site.name}.scale"] = np.asarray(adapter.scale, np.float64)
    if not tensors:
        raise ValueError(f"this {type(model).__name__} has no adapters to save")
    tensors |= {name: np.asarray(bias[...], np.float32) for name, bias in routing_biases(model)}
    path = Path(path).expanduser()
    if path.is_dir():
        raise ValueError(
            f'{path} is a folder; name a file, or call moe_jax.save_adapters with format="peft"'
        )
    if path.exists() and not _is_replaceable(path):
        raise ValueError(f"{path} holds something other than adapters; move it, or save elsewhere")
    path.parent.mkdir(parents=True, exist_ok=True)
    contents = safetensors.numpy.save(tensors, {"format": _FORMAT, "format_version": _VERSION})
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        with open(unfinished := Path(folder, path.name), "wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, unfinished)
        unfinished.replace(path)


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return (file.metadata() or {}).get("format") == _FORMAT
    except safetensors.SafetensorError:
        return path.stat().st_size == 0  # As `tempfile` leaves one.


def load_adapters(model: nnx.Module, path: str | os.PathLike[str]) -> None:
    """Replaces the model's adapters, if it has any, and its routing biases with a file's, in place.

    The model must have the saved one's shapes, but may be quantized differently.

    Raises:
        ValueError: if the file is damaged or does not fit. The model is then unchanged.
    """
    sites, path = list(sites_of(model)), Path(path).expanduser()
    tensors = _read(path)

    def take(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in tensors:
            raise ValueError(f"{path} does not fit this model: it lacks {name}")
        if (found := tensors[name].shape) != shape:
            raise ValueError(f"{path} does not fit this model: {name} is {found}, not {shape}")
        return tensors.pop(name)

    def adapter_at(site: Site) -> Adapter | None:
        if f"{site.name}.a" not in tensors:
            return None
        a_shape, b_shape = site.factor_shapes(np.atleast_1d(tensors[f"{site.name}.a"]).shape[-1])
        a, b = take(f"{site.name}.a", a_shape), take(f"{site.name}.b", b_shape)
        return Adapter(jnp.asarray(a), jnp.asarray(b), float(take(f"{site.name}.scale", ())))

    adapters = {site.name: adapter_at(site) for site in sites}
    stored = ((name, bias) for name, bias in routing_biases(model) if name in tensors)
    biases = [(bias, take(name, bias.shape)) for name, bias in stored]
    if tensors:
        raise ValueError(f"{path} does not fit this model, which has no place for {min(tensors)}")
    replace_adapters(model, adapters, biases)


def replace_adapters(
    model: nnx.Module,
    adapters: Mapping[str, Adapter | None],
    biases: Iterable[tuple[nnx.Variable, np.ndarray]],
) -> None:
    """Gives each site the adapter of its name, or none, and these biases their values."""
    for site in list(sites_of(model)):
        site.attach(adapters.get(site.name))
    for bias, values in biases:
        bias.set_value(jnp.asarray(values, jnp.float32))


def _read(path: Path) -> dict[str, np.ndarray]:
    if not path.is_file():
        advice = "; moe_jax.load_adapters also reads PEFT folders" if path.is_dir() else ""
        raise ValueError(f"{path} is not a file{advice}")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise ValueError(f"{path} was not written by save_adapters")
            if (version := metadata.get("format_version")) != _VERSION:
                raise ValueError(
                    f"{path} has format version {version}, but this moe-jax reads only {_VERSION}"
                )
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or not a safetensors file: {error}") from error


class Site(NamedTuple):
    """Where a matrix, or a stack of them, can have an adapter."""

    name: str
    owner: MoE | Linear
    attribute: str
    weight: nnx.Variable

    @property
    def adapter(self) -> Adapter | None:
        return getattr(self.owner, self.attribute)

    @property
    def weight_attribute(self) -> str:
        return self.attribute.removesuffix("_adapter") if isinstance(self.owner, MoE) else "kernel"

    def factor_shapes(self, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        *stack, inputs, outputs = self.weight.get_value().shape
        return (*stack, inputs, rank), (*stack, rank, outputs)

    def attach(self, adapter: Adapter | None) -> None:
        if adapter is not None:
            self._place(adapter)
            setattr(self.owner, self.attribute, nnx.data(adapter))
        elif self.adapter is not None:
            delattr(self.owner, self.attribute)

    def _place(self, adapter: Adapter) -> None:
        """On a mesh, an expert's factors lie on the devices that hold it."""
        weight = jax.tree.leaves(self.weight)[0]
        sharding = (
            None if isinstance(weight, jax.core.Tracer) else getattr(weight, "sharding", None)
        )
        if isinstance(sharding, jax.NamedSharding):
            by_expert = sharding.update(spec=jax.P(*sharding.spec[: adapter.a.ndim - 2]))
            for factor in (adapter.a, adapter.b):
                factor.set_value(jax.device_put(factor.get_value(), by_expert))


def _check_layout(node: Any) -> None:
    """Factors are stored whole and in the experts' order, so the weights must be too."""
    held = node.exchange if isinstance(node, MoE) else None
    exchange = None if held is None else held.get_value()
    is_narrow = isinstance(node, Linear) and len(node.kernel.get_value().shape) > 2
    if is_narrow or isinstance(exchange, AllReduce):
        raise ValueError(
            'a model loaded with mesh= cannot have adapters unless the mesh has an axis "data"'
        )
    if exchange is None or isinstance(
        table := exchange.placement.table, jax.core.Tracer | jax.ShapeDtypeStruct
    ):
        return
    if not np.array_equal(np.asarray(table).ravel(), np.arange(exchange.placement.num_experts)):
        raise ValueError(
            "adapters need experts that divide evenly among the devices, with no placements"
        )


def sites_of(model: nnx.Module) -> Iterator[Site]:
    if not isinstance(model, nnx.Module):
        raise ValueError(f"model must be a Flax NNX module, got {type(model).__name__}")
    for path, node in nnx.iter_graph(model):
        _check_layout(node)
        if isinstance(node, MoE):
            for matrix in ("gate", "up", "down"):
                attribute = f"{matrix}_adapter"
                yield Site(_name(*path, attribute), node, attribute, getattr(node, matrix))
        elif isinstance(node, MLP | MLA | Attention | NSA):
            for key, child in sorted(vars(node).items()):
                if isinstance(child, Linear):
                    yield Site(_name(*path, key, "adapter"), child, "adapter", child.kernel)


def routing_biases(model: nnx.Module) -> Iterator[tuple[str, nnx.Variable]]:
    for path, node in nnx.iter_graph(model):
        if isinstance(node, Router) and node.bias is not None:
            yield _name(*path, "bias"), node.bias


def _name(*path: Any) -> str:
    return ".".join(map(str, path))
