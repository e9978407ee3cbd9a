"""The ops of training as calls into the library, in the order that `src/ops` takes operands."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jax.typing import DTypeLike
from jaxtyping import Array

from moe_jax.native.calls import Tiles, call, describe
from moe_jax.quant import AnyWeight, QArray, Weight, to_layout
from moe_jax.reference.gradients import Wanted, wanted_parts


def transposed_matmul(
    dy: Array, w: Weight, group_sizes: Array | None, *, out_dtype: DTypeLike, tiles: Tiles
) -> Array:
    leaves, attributes = _describe_packed(weights=w)
    out = ShapeDtypeStruct((len(dy), w.shape[-2]), out_dtype)
    return call("transposed_matmul", out, *leaves, _sizes(group_sizes, dy), dy, **attributes)


def weight_gradient(
    x: Array, dy: Array, group_sizes: Array | None, *, out_dtype: DTypeLike, tiles: Tiles
) -> Array:
    stack = () if group_sizes is None else group_sizes.shape
    out = ShapeDtypeStruct((*stack, x.shape[1], dy.shape[1]), out_dtype)
    return call("weight_gradient", out, _sizes(group_sizes, dy), x, dy)


def moe_ffn_backward(*operands: Any, wanted: Wanted, tiles: Tiles, **_: Any) -> tuple[Any, ...]:
    x, experts, weights, kept, dy, gate, up, down = operands
    leaves, attributes = _describe_packed(gate=gate, up=up, down=down)
    like, tree = jax.tree.flatten((x, weights, *wanted_parts((gate, up, down), wanted)))
    results = call(
        "moe_ffn_backward",
        _shapes(*like),
        *leaves,
        *(x, experts, weights, kept, dy),
        wanted=np.array(wanted, np.int64).ravel(),
        **attributes,
    )
    return jax.tree.unflatten(tree, results)


def attention(q: Array, k: Array, v: Array, ids: Array | None, **options: Any) -> Any:
    out = ShapeDtypeStruct((*q.shape[:-1], v.shape[-1]), q.dtype)
    lse = ShapeDtypeStruct(q.shape[:-1], jnp.float32)
    return _attention("sequence_attention", (out, lse), q, k, v, ids, **options)


def attention_backward(*operands: Any, **options: Any) -> Any:
    q, k, v, ids, out, lse, d_out = operands
    means = (out.astype(jnp.float32) * d_out).sum(-1)
    more = lse, means, d_out
    return _attention(
        "sequence_attention_backward", _shapes(q, k, v), q, k, v, ids, *more, **options
    )


def _attention(
    name: str, results: Any, *operands: Any, scale: float, causal: bool, window: Any, tiles: Tiles
) -> Any:
    q, k, v, ids, *more = operands
    ids = jnp.zeros(q.shape[:2], jnp.int32) if ids is None else ids
    mask = {"causal": causal, "window": window or q.shape[1]}
    return call(name, results, q, k, v, ids, *more, scale=np.float32(scale), **mask)


def _describe_packed(**weights: AnyWeight) -> tuple[list[Array], dict[str, Any]]:
    """A transposed product reads across all panels, so it cannot pack them as it goes."""

    def packed(w: Weight) -> Weight:
        return to_layout(w, "cpu") if isinstance(w, QArray) else w

    tree_map = functools.partial(jax.tree.map, packed, is_leaf=lambda w: isinstance(w, QArray))
    return describe(None, **{name: (tree_map(w), jnp.float32) for name, w in weights.items()})


def _sizes(group_sizes: Array | None, rows: Array) -> Array:
    return jnp.array([len(rows)], jnp.int32) if group_sizes is None else group_sizes


def _shapes(*arrays: Array) -> tuple[ShapeDtypeStruct, ...]:
    return tuple(ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
