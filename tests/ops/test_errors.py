"""Bad arguments raise a ValueError that names the argument and its value."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj


def f(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def i(*shape):
    return np.ones(shape, np.int32)


def q(*shape, axis=-2, **options):
    return jax.eval_shape(lambda: mj.quantize(jnp.ones(shape), "int8", axis=axis, **options))


def attend(**changes):
    cache = f(3, 4, 2, 8)
    arguments = {"q": f(2, 4, 8), "k_cache": cache, "v_cache": cache, "block_table": i(2, 3)}
    return mj.paged_attention(**arguments | {"kv_lens": i(2), "scale": 1.0} | changes)


def mla(rope_cache, latent=None, **options):
    caches = latent or f(3, 4, 8), rope_cache
    return mj.mla_attention(f(2, 4, 8), f(2, 4, 2), *caches, i(2, 1), i(2), scale=1, **options)


def choose(**changes):
    arguments = {"weights": f(2, 4), "k_cache": f(3, 4, 8), "block_table": i(2, 1), "top_k": 2}
    return mj.choose_tokens(f(2, 4, 8), kv_lens=i(2), **arguments | changes)


def ffn(**changes):
    arguments = {"routing": mj.Routing(i(2, 1), f(2, 1)), "down": f(3, 5, 4)}
    return mj.moe_ffn(f(2, 4), gate=f(3, 4, 5), up=f(3, 4, 5), **arguments | changes)


def codes(values, kind, scales=(1,)):
    return mj.QArray.from_codes(np.array(values), f(*scales), kind, axis=0)


HUGE_CACHE = jax.ShapeDtypeStruct((2**19, 4096, 1), jnp.bfloat16)
MOVED = mj.Dispatch(f(4, 3), i(2), i(2, 2))

CASES = {
    "logits must have shape [T, E], got (8,)": lambda: mj.route(f(8), 2),
    "logits must be float32, bfloat16 or float16, got int32": lambda: mj.route(i(1, 8), 2),
    "logits must be an array, got NoneType": lambda: mj.route(None, 2),
    "bias must have shape [E] with E=8 as in logits": lambda: mj.route(f(1, 8), 2, bias=f(7)),
    "top_k must be a positive integer known at trace time, got 0": lambda: mj.route(f(1, 8), 0),
    "top_k=9 is more than the 8 experts": lambda: mj.route(f(1, 8), 9),
    "top_k=3 is more than the 2 experts": lambda: mj.route(f(1, 8), 3, num_groups=4, top_groups=1),
    "num_groups=3 does not divide the 8": lambda: mj.route(f(1, 8), 2, num_groups=3),
    "top_groups=3 is more than": lambda: mj.route(f(1, 8), 2, num_groups=2, top_groups=3),
    "'top2' needs two experts": lambda: mj.route(f(1, 8), 2, num_groups=8, top_groups=4),
    "scoring must be one of": lambda: mj.route(f(1, 8), 2, scoring="tanh"),
    "group_score must be one of": lambda: mj.route(f(1, 8), 2, group_score="sum"),
    "scale must be a finite number": lambda: mj.route(f(1, 8), 2, scale=np.nan),
    "got 'cuda'": lambda: mj.route(f(1, 8), 2, implementation="cuda"),
    "scores_with_bias must have shape": lambda: mj.compat.noaux_tc(f(1, 8), f(8), 2, 1, 2, 1.0),
    "experts must be integers, got float32": lambda: mj.dispatch(f(2, 3), f(2, 1), 2),
    "experts must have shape [T, K] with T=2": lambda: mj.dispatch(f(2, 3), i(3, 1), 2),
    "num_experts must be a positive": lambda: mj.dispatch(f(2, 3), i(2, 1), -1),
    "x must be quantized along its last axis": lambda: mj.dispatch(q(2, 3), i(2, 1), 2),
    "group_size=4 needs quantize": lambda: mj.dispatch(f(2, 3), i(2, 1), 2, group_size=4),
    "y must have 4 rows": lambda: mj.combine(f(3, 3), MOVED, f(2, 2)),
    "weights must have shape [T, K] with K=2": lambda: mj.combine(f(4, 3), MOVED, f(2, 1)),
    "dispatch must be a Dispatch": lambda: mj.combine(f(4, 3), i(2, 2), f(2, 2)),
    "kind must be one of": lambda: mj.quantize(f(2), "int3", axis=0),
    "axis 2 is out of range": lambda: mj.quantize(f(2, 2), "int8", axis=2),
    "group_size must be a positive": lambda: mj.quantize(f(2), "int8", axis=0, group_size=0),
    "rounding must be": lambda: mj.quantize(f(2), "int8", axis=0, rounding="up"),
    "x must be a float array, got int32": lambda: mj.quantize(i(2), "int8", axis=0),
    "q must be a QArray": lambda: mj.dequantize(f(2)),
    "int4 codes must lie in -8..7, got 0..15": lambda: codes([0, 15], "int4"),
    "int8 codes must be integers": lambda: codes([0.5], "int8"),
    "fp8 codes must be float8_e4m3fn": lambda: codes([1], "fp8"),
    "scales must have shape (1,)": lambda: codes([1, 2], "int8", scales=(2,)),
    "w must be quantized along its input axis": lambda: mj.matmul(f(2, 4), q(4, 4, axis=-1)),
    "along its input axis, -2, got axis -1": lambda: mj.pack(q(4, 4, axis=-1)),
    "w must be float32, bfloat16 or float16": lambda: mj.matmul(f(2, 4), f(4, 4, dtype=np.int8)),
    "with I=5 as in w, got (2, 4)": lambda: mj.matmul(f(2, 4), f(5, 4)),
    "a sum of 131072 terms": lambda: mj.matmul(f(1, 131_072), q(131_072, 1)),
    "activation_group=2, but x": lambda: mj.matmul(q(2, 4, axis=-1), q(4, 4), activation_group=2),
    "out_dtype must be": lambda: mj.matmul(f(2, 4), f(4, 4), out_dtype=jnp.int32),
    "group_sizes must have shape [E] with E=3": lambda: mj.grouped_matmul(
        f(2, 4), q(3, 4, 4), i(2)
    ),
    "down must have shape [E, F, H] with F=5": lambda: ffn(down=f(3, 4, 5)),
    "routing must be a Routing, got tuple": lambda: ffn(routing=(i(2, 1), f(2, 1))),
    "with N*V=6 as in w_uv": lambda: mj.post_projection(f(1, 2, 4), f(2, 4, 3), f(5, 4)),
    "rows must have shape [T, D0] with D0=3": lambda: mj.write_cache(f(2, 2, 3), f(1, 4), i(1)),
    "do not fit a cache of int32": lambda: mj.write_cache(i(2, 2), f(1), i(1)),
    "must fit in int32": lambda: jax.eval_shape(mj.write_cache, HUGE_CACHE, f(1, 1), i(1)),
    "q has 3 heads, not a multiple of k_cache's 2": lambda: attend(q=f(2, 3, 8)),
    "there are 3 queries and 2 kv_lens": lambda: attend(q=f(3, 4, 8)),
    "kv_lens must have shape [B] with B=2": lambda: attend(kv_lens=i(3)),
    "block_table must be integers": lambda: attend(block_table=f(2, 3)),
    "window must be a positive": lambda: attend(window=0),
    "q_lens holds 2, which is more than max_q_len=1": lambda: attend(q_lens=[2, 0], max_q_len=1),
    "scale must be a finite number known at trace": lambda: jax.jit(attend)(scale=1.0),
    "rope_cache must have shape [P, S, R] with S=4": lambda: mla(f(3, 5, 2)),
    "got float32 and float16": lambda: mla(f(3, 4, 2, dtype=np.float16)),
    "got int8[3, 4, 8] with axis=-2": lambda: mla(f(3, 4, 2), q(3, 4, 8)),
    "and group_size=4": lambda: mla(f(3, 4, 2), q(3, 4, 8, axis=-1, group_size=4)),
    "rope_cache must be an array, got QArray": lambda: mla(q(3, 4, 2, axis=-1)),
    "indices must be integers": lambda: mla(f(3, 4, 2), indices=f(2, 1)),
    "indices must have shape [T, K] with T=2": lambda: mla(f(3, 4, 2), indices=i(3, 1)),
    "weights must have shape [T, J] with J=4": lambda: choose(weights=f(2, 3)),
    "k_cache must be an array, got QArray": lambda: choose(k_cache=q(3, 4, 8, axis=-1)),
    "starts must have shape [T] with T=2": lambda: choose(starts=i(3)),
    "top_k must be a positive integer known at trace time, got -1": lambda: choose(top_k=-1),
    "queries x top_k must fit in int32": lambda: choose(top_k=2**30),
    "a quantized cache must be int8": lambda: mj.write_cache(q(2, 2, axis=-1), f(1), i(1)),
    "D0=8 as in cache, got (1, 4)": lambda: mj.write_cache(q(3, 4, 8, axis=-1), f(1, 4), i(1)),
}


@pytest.mark.parametrize("message", CASES)
def test_error(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        CASES[message]()
