"""One small call of each op, for the tests that treat all ops alike."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import pytest

import moe_jax as mj
from moe_jax.quant import Adapted
from tests.ops.harness import as_int8, normal, paged, random_routing, weight


@dataclasses.dataclass(frozen=True)
class Example:
    """`op(*floats, implementation=...)` returns float arrays only."""

    op: Callable
    floats: tuple


def _route():
    def op(logits, bias, **how):
        routing = mj.route(logits, 3, bias=bias, num_groups=4, top_groups=2, scale=2.5, **how)
        return routing.weights, routing.scores

    return Example(op, (normal(0, 6, 16), normal(1, 16, scale=0.1)))


def _dispatch():
    experts = random_routing(0, 6, 2, 3).experts
    return Example(lambda x, **how: mj.dispatch(x, experts, 3, **how).rows, (normal(1, 6, 128),))


def _combine():
    moved = mj.Dispatch(None, np.array([5]), np.array([[3, 0], [-1, 1], [2, 4]]))
    y, weights = normal(0, 6, 128), normal(1, 3, 2)
    y[5], weights[1, 0] = np.nan, np.nan
    return Example(lambda y, w, **how: mj.combine(y, moved, w, **how), (y, weights))


def _matmul():
    return Example(mj.matmul, (normal(0, 6, 128), weight(1, 128, 64)))


def _grouped_matmul():
    x = normal(0, 8, 128)
    x[7] = np.nan
    sizes = np.array([5, 0, 2])
    return Example(
        lambda x, w, **how: mj.grouped_matmul(x, w, sizes, **how), (x, weight(1, 3, 128, 64))
    )


def _moe_ffn():
    routing = random_routing(0, 6, 2, 3)

    def op(x, weights, *ws, **how):
        return mj.moe_ffn(x, mj.Routing(routing.experts, weights), *ws, **how)

    ws = [weight(i, 3, 128, 128) for i in range(3)]
    return Example(op, (normal(3, 6, 128), routing.weights, *ws))


def _frozen_moe_ffn():
    routing = random_routing(0, 6, 2, 3)
    gate, up = (weight(i, 3, 128, 128, kind="int8") for i in range(2))
    down = weight(2, 3, 128, 128, kind="int4", group_size=32)

    def op(x, weights, **how):
        return mj.moe_ffn(x, mj.Routing(routing.experts, weights), gate, up, down, **how)

    return Example(op, (normal(3, 6, 128), routing.weights))


def _adapted_moe_ffn():
    routing = random_routing(0, 6, 2, 3)
    frozen = [weight(i, 3, 32, 32, kind=kind) for i, kind in enumerate(["int8", "fp8", "fp8"])]

    def op(x, weights, *factors, **how):
        ws = (Adapted(w, *factors[2 * i : 2 * i + 2], 0.5) for i, w in enumerate(frozen))
        return mj.moe_ffn(x, mj.Routing(routing.experts, weights), *ws, **how)

    factors = (weight(i, 3, *((4, 32) if i % 2 else (32, 4))) for i in range(6))
    return Example(op, (normal(3, 6, 32), routing.weights, *factors))


def _attention():
    options = {"scale": 0.3, "segment_ids": np.arange(14).reshape(2, 7) // 5, "window": 4}
    floats = normal(0, 2, 7, 4, 8), normal(1, 2, 7, 2, 8), normal(2, 2, 7, 2, 6)
    return Example(lambda *xs, **how: mj.attention(*xs, **options, **how), floats)


def _post_projection():
    floats = (normal(0, 6, 2, 128), weight(1, 2, 128, 128), weight(2, 256, 128))
    return Example(mj.post_projection, floats)


def _write_cache():
    slots = np.array([5, -1, 0])
    floats = (normal(0, 3, 2, 4), normal(1, 3, 4))
    return Example(lambda cache, rows, **how: mj.write_cache(cache, rows, slots, **how), floats)


def _mla_attention():
    *caches, table, kv_lens = paged(0, [300, 0, 5], 64, (128,), (64,))
    options = {"scale": 0.1, "q_lens": np.array([3, 1, 1]), "return_lse": True}
    queries = normal(1, 6, 16, 128), normal(2, 6, 16, 64)
    queries[0][5] = np.nan
    return Example(
        lambda *xs, **how: mj.mla_attention(*xs, table, kv_lens, **options, **how),
        (*queries, *caches),
    )


def _int8_mla_attention():
    example = _mla_attention()
    *queries, latent, rope = example.floats
    latent = as_int8(latent)
    return Example(
        lambda q, r, rope, **how: example.op(q, r, latent, rope, **how), (*queries, rope)
    )


def _mla_selected_attention():
    example = _mla_attention()
    indices = np.random.default_rng(0).integers(-1, 310, (6, 128))
    indices[4, 0] = 3
    return Example(functools.partial(example.op, indices=indices), example.floats)


def _choose_tokens():
    """The positions multiply the queries, so that there is a gradient to take."""
    cache, table, kv_lens = paged(0, [300, 0, 5], 64, (128,))
    options = {"top_k": 128, "q_lens": np.array([3, 1, 1])}

    def op(q, weights, cache, **how):
        return q[:, 0] * mj.choose_tokens(q, weights, cache, table, kv_lens, **options, **how)

    return Example(op, tuple(map(np.rint, (normal(1, 6, 32, 128), normal(2, 6, 32), cache))))


def _paged_attention():
    *caches, table, kv_lens = paged(0, [30, 5], 4, (2, 8), (2, 6))
    options = {"scale": 0.3, "q_lens": np.array([4, 2]), "window": 7}
    return Example(
        lambda *xs, **how: mj.paged_attention(*xs, table, kv_lens, **options, **how),
        (normal(1, 6, 4, 8), *caches),
    )


def _nsa_compress():
    x = normal(0, 24, 2, 64)
    x[[9, 10, 11, 23]] = np.nan
    return Example(
        lambda x, w, **how: mj.nsa_compress(x, w, np.array([10, 2, 11]), stride=2, **how)[0],
        (x, normal(1, 5, 2)),
    )


def _nsa_compress_cache():
    cache, table, kv_lens = paged(0, [9, 3], 4, (2, 4))
    paging = (np.array([[2, 0], [1, -1]]), table, kv_lens)
    options = {"stride": 2, "q_lens": np.array([5, 1]), "num_tokens": 6}
    return Example(
        lambda *xs, **how: mj.nsa_compress_cache(*xs, *paging, **options, **how),
        (normal(1, 3, 2, 2, 4), cache, normal(2, 3, 2)),
    )


def _nsa_compressed_attention():
    *caches, table, _ = paged(0, [14, 1], 4, (2, 8), (2, 6))
    options = {"block": 4, "stride": 2, "select_block": 4, "num_selected": 4, "scale": 0.3}
    options |= {"kv_lens": np.array([30, 5]), "q_lens": np.array([3, 3])}
    return Example(
        lambda *xs, **how: mj.nsa_compressed_attention(*xs, table, **options, **how)[0],
        (normal(1, 6, 4, 8), *caches),
    )


def _nsa_selected_attention():
    *caches, table, kv_lens = paged(0, [30, 5], 4, (2, 8), (2, 6))
    blocks = np.random.default_rng(1).integers(0, 5, (6, 2, 3))
    options = {"scale": 0.3, "q_lens": np.array([4, 2]), "select_block": 6}
    return Example(
        lambda *xs, **how: mj.nsa_selected_attention(*xs, table, kv_lens, blocks, **options, **how),
        (normal(1, 6, 4, 8), *caches),
    )


_MAKERS = [
    _route,
    _dispatch,
    _combine,
    _matmul,
    _grouped_matmul,
    _moe_ffn,
    _frozen_moe_ffn,
    _adapted_moe_ffn,
    _attention,
    _post_projection,
    _write_cache,
    _mla_attention,
    _int8_mla_attention,
    _mla_selected_attention,
    _choose_tokens,
    _paged_attention,
    _nsa_compress,
    _nsa_compress_cache,
    _nsa_compressed_attention,
    _nsa_selected_attention,
]
EXAMPLES = {make.__name__[1:]: make for make in _MAKERS}


def each_op(*names):
    """Parametrizes `make`, which builds the Example."""
    names = names or list(EXAMPLES)
    return pytest.mark.parametrize("make", [EXAMPLES[name] for name in names], ids=names)
