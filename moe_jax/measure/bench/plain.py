"""The workloads as a competent user would write them with `jnp` and `lax` alone.

On a CPU each takes the fastest of several forms that were tried there, which keeps what it widens
small enough for the cache. Elsewhere each is a few large batched products. Weights are stored
ahead of time in whichever way suits the form.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Int8

from moe_jax.measure.cases import Operands
from moe_jax.measure.values import place
from moe_jax.quant import QArray

# The codes are [E, G, O, group], or [E, G, group, O] where they are swept for a single row.
Grouped = tuple[Int8[Array, "E G _ _"], Float[Array, "E G O"]]


def contender(case: Any, operands: Operands) -> Callable[[], Any]:
    """The jitted call, given the case's operands with their weights unpacked."""
    function: Callable[..., Any]
    if case.op == "route":
        function = functools.partial(route, case.top_k, case.num_groups, case.top_groups)
    elif case.op == "moe_ffn":
        x, routing, *weights = operands
        grouped = (_grouped(w, _is_swept(_capacity(routing.experts, w.shape[0]))) for w in weights)
        function, operands = moe_ffn, (x, routing.experts, routing.weights, *grouped)
    elif case.op == "post_projection":
        attention, w_uv, w_o = operands
        w_uv = _stored(w_uv.astype(jnp.float32)) if _on_cpu() else w_uv
        function, operands = post_projection, (attention, w_uv, _stored(w_o.codes.T), w_o.scales)
    else:
        function, operands = mla_attention, operands[:-1]
    return functools.partial(jax.jit(lambda *args: function(*args)), *operands)


def route(
    top_k: int, groups: int, top_groups: int, logits: Float[Array, "T E"], bias: Float[Array, " E"]
) -> tuple[Int[Array, "T K"], Float[Array, "T K"]]:
    scores = jax.nn.sigmoid(logits)
    biased = (scores + bias).reshape(len(scores), groups, -1)
    # Two maxima are faster than `top_k(biased, 2)`.
    is_best = jnp.arange(biased.shape[-1]) == biased.argmax(-1, keepdims=True)
    group_scores = biased.max(-1) + jnp.where(is_best, -jnp.inf, biased).max(-1)
    is_kept = (lax.top_k(group_scores, top_groups)[1][..., None] == jnp.arange(groups)).any(1)
    candidates = jnp.where(is_kept[..., None], biased, -jnp.inf).reshape(scores.shape)
    experts = lax.top_k(candidates, top_k)[1]
    weights = jnp.take_along_axis(scores, experts, axis=1)
    return experts, weights / weights.sum(-1, keepdims=True)


def moe_ffn(
    x: Float[Array, "T H"],
    experts: Int[Array, "T K"],
    weights: Float[Array, "T K"],
    gate: Grouped,
    up: Grouped,
    down: Grouped,
) -> Float[Array, "T H"]:
    """It relies on the even load, so it pays for no padding and visits no idle expert."""
    capacity = _capacity(experts, len(gate[0]))
    order = jnp.argsort(experts.ravel())
    used = experts.ravel()[order][::capacity]
    rows = x[order // experts.shape[1]].reshape(len(used), capacity, -1)

    def run_expert(task: tuple[Array, Array]) -> Array:
        expert, rows = task
        hidden = jax.nn.silu(_product(rows, gate, expert)) * _product(rows, up, expert)
        return _product(hidden, down, expert)

    y = _for_each(run_expert, (used, rows)).reshape(experts.size, -1)
    slots = y[jnp.argsort(order)].reshape(*experts.shape, -1)
    return (slots * weights[..., None]).sum(1).astype(x.dtype)


def post_projection(
    attention: Float[Array, "T N L"],
    w_uv: Float[Array, "N L V"],
    w_o: Int8[Array, "H NV"],
    w_o_scales: Float[Array, "1 H"],
) -> Float[Array, "T H"]:
    values = jnp.einsum("tnl,nlv->tnv", attention, w_uv).astype(attention.dtype)
    codes, scales = _quantize(values.reshape(len(values), -1))
    sums = jnp.einsum("ti,oi->to", codes, w_o, preferred_element_type=jnp.int32)
    return (sums * scales * w_o_scales).astype(attention.dtype)


def mla_attention(
    q_latent: Float[Array, "B N L"],
    q_rope: Float[Array, "B N R"],
    latent_cache: Float[Array, "P S L"],
    rope_cache: Float[Array, "P S R"],
    block_table: Int[Array, "B pages"],
    kv_lens: Int[Array, " B"],
) -> Float[Array, "B N L"]:
    scale = (q_latent.shape[-1] + q_rope.shape[-1]) ** -0.5
    dtype = jnp.float32 if _on_cpu() else q_latent.dtype

    def contract(spec: str, a: Array, b: Array) -> Array:
        return jnp.einsum(spec, a.astype(dtype), b.astype(dtype), preferred_element_type="float32")

    def attend(sequence: tuple[Array, ...]) -> Array:
        q, q_r, pages, length = sequence
        caches = latent_cache, rope_cache
        if _on_cpu():  # or XLA would widen the whole cache ahead of the loop
            caches, pages = lax.optimization_barrier((caches, pages))
        latent, rope = (lax.collapse(cache[pages], 0, 2) for cache in caches)
        logits = scale * (contract("nl,sl->sn", q, latent) + contract("nr,sr->sn", q_r, rope))
        logits = jnp.where(jnp.arange(len(logits))[:, None] < length, logits, -jnp.inf)
        return contract("sn,sl->nl", jax.nn.softmax(logits, axis=0), latent).astype(q.dtype)

    return _for_each(attend, (q_latent, q_rope, block_table, kv_lens))


def _product(x: Float[Array, "M I"], w: Grouped, expert: Array) -> Float[Array, "M O"]:
    w_codes, w_scales = w
    _, groups, columns = w_scales.shape
    codes, scales = _quantize(x.reshape(len(x), groups, -1))
    if not _on_cpu():
        left = (codes * scales).astype(jnp.bfloat16)
        right = (w_codes[expert] * w_scales[expert][..., None]).astype(jnp.bfloat16)
        return jnp.einsum("mgi,goi->mo", left, right, preferred_element_type=jnp.float32)
    if is_swept := _is_swept(len(x)):
        codes = codes.astype(jnp.float32)

    def add_group(group: Array, total: Array) -> Array:
        left, right = codes[:, group], w_codes[expert, group]
        if is_swept:
            exact = sum(left[:, i, None] * right[i] for i in range(len(right)))
        else:
            exact = jnp.einsum("mi,oi->mo", left, right, preferred_element_type=jnp.int32)
        return total + exact * scales[:, group] * w_scales[expert, group]

    return lax.fori_loop(0, groups, add_group, jnp.zeros((len(x), columns), jnp.float32))


def _capacity(experts: Array, num_experts: int) -> int:
    return max(experts.size // num_experts, 1)


def _is_swept(rows: int) -> bool:
    """For one row on a CPU, a fused sum of scaled weight rows beats any of XLA's products."""
    return rows == 1 and _on_cpu()


def _quantize(x: Array) -> tuple[Array, Array]:
    scales = jnp.abs(x).max(-1, keepdims=True).astype(jnp.float32) / 127
    return jnp.rint(x / scales).astype(jnp.int8), scales


def _grouped(w: QArray, is_swept: bool) -> Grouped:
    """A byte for each code, int4 too: XLA takes longer to split nibbles than to read them."""
    scales = jax.jit(lambda w: w.scales)(w)  # which leaves the codes undecoded
    experts, groups, columns = scales.shape
    first = jax.tree.map(lambda leaf: leaf[0], w)  # `RepeatedValues` gives all the same codes.
    codes = first.codes.reshape(groups, -1, columns)
    codes = codes if is_swept else codes.swapaxes(1, 2)
    return place(codes, jax.ShapeDtypeStruct((experts, *codes.shape), codes.dtype)), scales


def _stored(x: Array) -> Array:
    return place(x, x)


def _for_each(function: Callable[[Any], Array], tasks: Any) -> Array:
    return lax.map(function, tasks) if _on_cpu() else jax.vmap(function)(tasks)


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"
