"""The small parts that every layer is made of."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax import ops
from moe_jax.ops.core.call import Implementation, check_implementation
from moe_jax.ops.rowwise import rms_norm
from moe_jax.quant import Adapted, QArray, Weight

DEFAULT_INIT: Initializer = jax.nn.initializers.lecun_normal()


class Frozen(nnx.Variable):
    """State that optimizers leave alone: quantized weights and the routing bias."""


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
            raise ValueError(f"{name} must be a positive integer, got {size!r}")


def check_input(x: Array, hidden: int, leading: tuple[str, ...] | None = None) -> None:
    """Requires floats of shape [*leading, hidden]; `None` allows any leading axes."""
    if x.shape[-1:] != (hidden,) or (leading is not None and x.ndim != len(leading) + 1):
        axes = ", ".join(leading or ("...",))
        raise ValueError(f"x must have shape [{axes}, {hidden}], got {x.shape}")
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"x must have a floating-point dtype, got {x.dtype}")


def use_implementation(layer: nnx.Module, implementation: Implementation) -> None:
    """Sets it in a layer and all its parts."""
    check_implementation(implementation)
    layer.implementation = implementation  # type: ignore[attr-defined]
    for part in vars(layer).values():
        if isinstance(part, nnx.Module):
            use_implementation(part, implementation)


def unless_pallas(implementation: Implementation) -> Implementation:
    """For a layer's ops that have no Pallas kernels."""
    return None if implementation == "pallas" else implementation


def stacked_param(
    count: int,
    shape: tuple[int, int],
    init: Initializer,
    dtype: DTypeLike,
    rngs: nnx.Rngs,
    *,
    transposed: bool = False,
    sharding: jax.NamedSharding | None = None,
) -> nnx.Variable:
    """`count` matrices of this shape, each initialized by itself, and then perhaps transposed."""
    boxes = []

    def matrix(key: Array) -> Array:
        boxes.append(made := init(key, shape, dtype))
        values = getattr(made, "raw_value", made)
        return values.T if transposed else values

    stack = (
        jax.vmap(matrix) if sharding is None else jax.jit(jax.vmap(matrix), out_shardings=sharding)
    )
    values, step = stack(jax.random.split(rngs.params(), count)), -1 if transposed else 1
    first = None if sharding is None else sharding.spec[0]

    def stacked_names(names: Any) -> Any:
        return first, *(None if name == first else name for name in names[::step])

    return _param_like(boxes[0], values, stacked_names)


def column_param(inputs: int, init: Initializer, rngs: nnx.Rngs) -> nnx.Variable:
    """A float32 matrix of one column, which no mesh axis could split."""
    made = init(rngs.params(), (inputs, 1), jnp.float32)
    return _param_like(made, getattr(made, "raw_value", made), lambda names: (names[0], None))


def _param_like(made: Any, values: Array, rename: Callable[[Any], Any]) -> nnx.Variable:
    """Keeps the annotations that `nnx.with_partitioning` has given a matrix."""
    if not isinstance(made, nnx.VariableMetadata):
        return nnx.Param(values)
    metadata = dict(made.metadata)
    for key in ("out_sharding", "sharding_names"):  # The second is an older Flax's.
        if names := metadata.get(key):
            metadata[key] = rename((*names, None)[:2])
    return nnx.Param(dataclasses.replace(made, raw_value=values, metadata=metadata))


def operand(weight: nnx.Variable, dtype: DTypeLike) -> Any:
    """The array or QArray that a product in `dtype` takes."""
    value = weight.get_value()
    # Products widen float16 as they read it, where a cast would copy the weights at every call.
    if isinstance(value, QArray) or (value.dtype == jnp.float16 and dtype == jnp.float32):
        return value
    return value.astype(dtype)


def activation_group(weight: Array | QArray) -> int | None:
    """Activations are quantized in the same groups as the weight that they meet."""
    return weight.group_size if isinstance(weight, QArray) else None


class Adapter(nnx.Module):
    """The change `scale * a @ b` to a matrix, or to each matrix of a stack."""

    def __init__(self, a: Float[Array, "... I R"], b: Float[Array, "... R O"], scale: float):
        self.a = nnx.LoRAParam(a)
        self.b = nnx.LoRAParam(b)
        self.scale = scale


def adapted(weight: Weight, adapter: Adapter | None) -> Any:
    """What a product takes for both."""
    if adapter is None:
        return weight
    return Adapted(weight, adapter.a[...], adapter.b[...], adapter.scale)


class Linear(nnx.Module):
    """A product with a float or quantized matrix, in the dtype of its input."""

    adapter: Adapter | None = None
    bias: nnx.Variable | None = None
    implementation: Implementation = None

    def __init__(
        self, inputs: int, outputs: int, init: Initializer, param_dtype: DTypeLike, rngs: nnx.Rngs
    ):
        self.kernel: nnx.Variable = nnx.Param(init(rngs.params(), (inputs, outputs), param_dtype))

    def __call__(
        self, x: Float[Array, "... I"], out_dtype: DTypeLike | None = None
    ) -> Float[Array, "... O"]:
        kernel = operand(self.kernel, x.dtype)
        product = functools.partial(
            ops.matmul,
            x,
            adapted(kernel, self.adapter),
            activation_group=activation_group(kernel),
            implementation=self.implementation,
        )
        if self.bias is None:
            return product(out_dtype=out_dtype)
        y = product(out_dtype=jnp.float32) + self.bias[...].astype(jnp.float32)
        return y.astype(x.dtype if out_dtype is None else out_dtype)


class RMSNorm(nnx.Module):
    """Normalizes in float32 and rounds once, to `dtype`."""

    axes: tuple[str, ...] = ()
    implementation: Implementation = None

    def __init__(self, size: int, eps: float, dtype: DTypeLike, param_dtype: DTypeLike):
        self.scale: nnx.Variable = nnx.Param(jnp.ones(size, param_dtype))
        self.eps = eps
        self.dtype = dtype

    def split_over(self, axes: tuple[str, ...], whole_size: int) -> None:
        """Inside `shard_map`: the devices of these axes each hold a part of the features."""
        self.axes, self.whole_size = axes, whole_size

    def __call__(self, x: Float[Array, "... H"]) -> Float[Array, "... H"]:
        if not self.axes:
            how = unless_pallas(self.implementation)
            return rms_norm(
                x, self.scale[...], eps=self.eps, out_dtype=self.dtype, implementation=how
            )
        x = x.astype(jnp.float32)
        mean = jax.lax.psum(jnp.sum(x * x, axis=-1, keepdims=True), self.axes) / self.whole_size
        x *= jax.lax.rsqrt(mean + self.eps)
        return (x * self.scale[...].astype(jnp.float32)).astype(self.dtype)


class MLP(nnx.Module):
    """A SiLU-gated feed-forward layer whose gate and up products are one."""

    def __init__(
        self, hidden: int, width: int, init: Initializer, param_dtype: DTypeLike, rngs: nnx.Rngs
    ):
        self.width = width
        self.gate_up = Linear(hidden, 2 * width, init, param_dtype, rngs)
        self.down = Linear(width, hidden, init, param_dtype, rngs)

    def __call__(self, x: Float[Array, "... H"]) -> Float[Array, "... H"]:
        gate, up = jnp.split(self.gate_up(x).astype(jnp.float32), 2, axis=-1)
        return self.down((jax.nn.silu(gate) * up).astype(x.dtype))

    def with_routing(self, x: Array, mask: Array | None) -> tuple[Array, None]:
        """So that it can stand in for an `MoE`."""
        return self(x), None
