"""How a decoder is split over a mesh.

Each device runs a narrow decoder: some of the heads, experts, MLP columns and vocabulary, with
all of the tokens. One sum over the devices ends each attention and each FFN.
"""

import dataclasses
import enum
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array

from moe_jax.models.config import AttentionConfig, Config, MLAConfig
from moe_jax.parallel.meshes import Axes, checked_axes, size_of, split_rows

_EXPERT_AXIS = "expert"


@dataclasses.dataclass(frozen=True)
class Share:
    """The sizes that one device holds. Where they do not divide, the last devices hold zeros."""

    attention: MLAConfig | AttentionConfig
    dense_width: int
    shared_width: int
    vocab_size: int

    @classmethod
    def of(cls, config: Config, devices: int = 1, group_size: int = 1) -> "Share":
        """No quantization group is cut, so the codes are the same on any number of devices."""

        def share(count: int, width: int = 1) -> int:
            step = group_size // math.gcd(group_size, width)
            return min(-(-count // (devices * step)) * step, count)

        attention = config.attention
        if isinstance(attention, MLAConfig):
            heads = share(attention.num_heads, attention.v_dim)
            attention = dataclasses.replace(attention, num_heads=heads)
        else:
            ratio = attention.num_heads // attention.num_kv_heads
            heads = share(attention.num_kv_heads, ratio * attention.head_dim)
            attention = dataclasses.replace(attention, num_heads=ratio * heads, num_kv_heads=heads)
        shared_width = share(config.moe.num_shared * config.moe.width)
        vocab_size = -(-config.vocab_size // devices)
        return cls(attention, share(config.dense_width), shared_width, vocab_size)


class Spread(enum.Enum):
    """How a variable lies on the devices. It is the variable's `spread` metadata."""

    WHOLE = enum.auto()
    SPLIT = enum.auto()  # Along its first axis.
    STACKED = enum.auto()  # A first axis counts the devices, since a packed matrix cannot be cut.


@dataclasses.dataclass(frozen=True)
class Sharding:
    mesh: Mesh
    axes: Axes
    share: Share

    @classmethod
    def of(cls, config: Config, mesh: Mesh, group_size: int) -> "Sharding":
        if not isinstance(mesh, Mesh):
            raise ValueError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}")
        names = mesh.axis_names
        axes = checked_axes(mesh, _EXPERT_AXIS if _EXPERT_AXIS in names else names)
        return cls(mesh, axes, Share.of(config, size_of(mesh, axes), group_size))

    @property
    def num_devices(self) -> int:
        return size_of(self.mesh, self.axes)

    @property
    def cache_spec(self) -> jax.P:
        """Keys and values are split by head. MLA's latent serves every head, so all hold it."""
        is_latent = isinstance(self.share.attention, MLAConfig)
        return jax.P() if is_latent else jax.P(None, None, self.axes)

    def spec(self, spread: Spread) -> jax.P:
        return jax.P() if spread is Spread.WHOLE else jax.P(self.axes)

    def agreed(self, values: np.ndarray) -> np.ndarray:
        """The first device's values, on every process."""
        if not self.mesh.is_multi_process:
            return values
        names = self.mesh.axis_names

        def first(values: Array) -> Array:
            return lax.psum(jnp.where(lax.axis_index(names) == 0, values, 0), names)

        everywhere = jax.shard_map(first, mesh=self.mesh, in_specs=jax.P(), out_specs=jax.P())
        return np.asarray(jax.jit(everywhere)(values))

    def run(
        self, method: Callable[..., Any], model: nnx.Module, cache: Any, *args: Any
    ) -> tuple[Any, Any]:
        """Runs `method(model, cache, *args) -> (result, cache)` on each device's narrow model."""
        variables, tree = jax.tree.flatten(model, is_leaf=lambda x: isinstance(x, nnx.Variable))
        spreads = [variable.get_metadata()["spread"] for variable in variables]

        def on_device(variables: list[nnx.Variable], cache: Any, args: Any) -> tuple[Any, Any]:
            narrow = (
                jax.tree.map(lambda leaf: leaf[0], v) if spread is Spread.STACKED else v
                for v, spread in zip(variables, spreads, strict=True)
            )
            return method(jax.tree.unflatten(tree, narrow), cache, *args)

        return jax.shard_map(
            on_device,
            mesh=self.mesh,
            in_specs=([*map(self.spec, spreads)], self.cache_spec, jax.P()),
            out_specs=(jax.P(), self.cache_spec),
        )(variables, cache, split_rows(args, self.mesh, ()))
