"""Keeps adapters and routing biases in a safetensors file."""

import os
import shutil
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx

from moe_jax.nn.adapter_sites import MTP_PREFIX, Site, routing_biases, sites_of
from moe_jax.nn.adapters import replace_adapters
from moe_jax.nn.basic import Adapter

_FORMAT, _VERSION = "moe-jax adapters", "1"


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
    if not any(site.name.startswith(MTP_PREFIX) for site in sites):
        tensors = {name: t for name, t in tensors.items() if not name.startswith(MTP_PREFIX)}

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
