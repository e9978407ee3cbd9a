"""The fused attention that JAX ships for accelerators: cuDNN's on a GPU, and splash on a TPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from moe_jax.ops.core.target import Target

Attend = Callable[[Array, Array, Array], Array]

_SPLASH_BLOCKS = (512, 256, 128)
_SPLASH_WIDTHS = (64, 128, 192, 256)


def shipped_attention(
    q: Array, k: Array, v: Array, segments: Array | None, *, target: Target, **mask: Any
) -> Attend | None:
    """A differentiable function of q, k and v, or None if neither takes the call."""
    # Their gradients of float16 would underflow. XLA cannot partition splash, nor export cuDNN.
    if q.dtype != jnp.bfloat16 or target.is_sharded or target.is_exported:
        return None
    if target.platform == "tpu":
        is_usual = q.shape[-1] in _SPLASH_WIDTHS and v.shape[-1] in _SPLASH_WIDTHS
        return splash(q, segments, **mask) if is_usual else None
    if target.platform == "cuda" and segments is None and _is_ampere_or_later():
        attend = functools.partial(through_jax_nn, implementation="cudnn", **mask)
        try:  # Its limits depend on the version of cuDNN and on the card, and it checks them.
            jax.eval_shape(lambda *xs: jax.vjp(attend, *xs)[0], q, k, v)
        except (NotImplementedError, RuntimeError, SystemError, ValueError):
            return None
        return attend
    return None


def _is_ampere_or_later() -> bool:
    """JAX leaves this to the compiler, where it would be too late to take another way."""
    return float(getattr(jax.local_devices()[0], "compute_capability", 0)) >= 8


def through_jax_nn(
    q: Array, k: Array, v: Array, *, scale: float, causal: bool, window: int | None, **how: Any
) -> Array:
    # It wants values as wide as keys, and MLA's are narrower.
    width = v.shape[-1]
    v = jnp.pad(v, [(0, 0)] * 3 + [(0, max(k.shape[-1] - width, 0))])
    sides = None if window is None else (window - 1, 0)
    out = jax.nn.dot_product_attention(
        lax.collapse(q, 2, 4), k, v, scale=scale, is_causal=causal, local_window_size=sides, **how
    )
    return out[..., :width].reshape(*q.shape[:-1], width)


def splash(
    q: Any, segments: Array | None, *, scale: float, causal: bool, window: int | None, **how: Any
) -> Attend | None:
    _, length, groups, heads, _ = q.shape
    if not (block := next((size for size in _SPLASH_BLOCKS if length % size == 0), None)):
        return None
    try:
        from jax.experimental.pallas.ops.tpu import splash_attention as library
    except ImportError:  # It is experimental, and may move.
        return None
    square = (length, length)
    mask: Any = library.CausalMask(square) if causal else library.FullMask(square)
    if window is not None:
        mask = library.LocalMask(square, (window - 1, 0), 0)
    names = ("q", "kv", "q_dkv", "kv_dkv", "q_dq", "kv_dq")
    blocks: dict[str, Any] = {f"block_{name}": block for name in names}
    kernel = library.make_splash_mha_single_device(
        library.MultiHeadMask([mask] * (groups * heads)),
        block_sizes=library.BlockSizes(**blocks),
        **how,
    )

    def one_sequence(q: Array, k: Array, v: Array, ids: Array | None) -> Array:
        scaled = (lax.collapse(q, 1, 3).astype(jnp.float32) * scale).astype(q.dtype)
        by_head = (x.swapaxes(0, 1) for x in (scaled, k, v))
        out = kernel(*by_head, None if ids is None else library.SegmentIds(ids, ids))
        return out.swapaxes(0, 1).reshape(*q.shape[:-1], -1)

    return lambda q, k, v: jax.vmap(one_sequence)(q, k, v, segments)
