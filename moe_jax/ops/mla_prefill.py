"""Latent attention for steps with a long prefill. It is private, and trusts its arguments."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.ops import xla
from moe_jax.ops.cached_attention import mla_attention
from moe_jax.ops.core.apply import apply
from moe_jax.ops.core.call import Implementation, Op
from moe_jax.ops.core.explain import explain
from moe_jax.ops.core.gradient import pull_through
from moe_jax.ops.core.target import Target
from moe_jax.ops.xla.latent_forms import long_tile
from moe_jax.quant import QArray

_SHORTEST_PREFILL = 256  # Shorter steps may be decoding, which must have no loop.


def mla_prefill(
    q_nope: Float[Array, "T N D"],
    q_rope: Float[Array, "T N R"],
    w_uk: Float[Array, "N D L"],
    w_uv: Float[Array, "N L V"],
    latent_cache: Float[Array, "P S L"] | QArray,
    rope_cache: Float[Array, "P S R"],
    block_table: Int[Array, "B W"],
    kv_lens: Int[Array, " B"],
    *,
    scale: float,
    q_lens: Int[Array, " B"],
    max_q_len: int | None = None,
    implementation: Implementation = None,
) -> Float[Array, "T N V"]:
    """`mla_attention` of `q_nope @ w_uk`, times `w_uv`, for each head."""
    operands = (q_nope, q_rope, w_uk, w_uv, latent_cache, rope_cache, block_table, kv_lens, q_lens)
    options: dict[str, Any] = {"scale": float(scale), "max_q_len": _longest(q_nope, max_q_len)}
    return apply(_MLA_PREFILL, *operands, implementation=implementation, **options)


def is_worth_expanding(
    q_nope: Array, q_rope: Array, w_uk: Array, w_uv: Array, *caches: Any, **options: Any
) -> bool:
    """Whether a call of `mla_prefill` may have a long sequence, and would replace no kernel."""
    longest = _longest(q_nope, options["max_q_len"])
    if options["q_lens"] is None or longest < _SHORTEST_PREFILL:
        return False
    queries, fewest = long_tile(longest, q_rope, w_uk, w_uv)
    if fewest > queries or Target.expected_for([q_nope]).platform == "cpu":
        return False
    q_latent = jax.ShapeDtypeStruct((*q_nope.shape[:2], w_uk.shape[-1]), q_nope.dtype)
    choices = explain(mla_attention, q_latent, q_rope, *caches, **options)
    return all(choice.implementation == "xla" for choice in choices)


def _longest(q: Array, max_q_len: int | None) -> int:
    return min(max_q_len or len(q), len(q))


def _absorbed(implementation: Implementation, *operands: Any, **options: Any) -> Array:
    q_nope, q_rope, w_uk, w_uv, *paged, q_lens = operands
    project = functools.partial(jnp.einsum, "tni,nio->tno", precision="highest")
    q_latent = project(q_nope, w_uk)
    options |= {"q_lens": q_lens, "implementation": implementation}
    return project(mla_attention(q_latent, q_rope, *paged, **options), w_uv)


def _pull_back(
    run: Callable[..., Any], operands: Any, kept: Any, d_out: Array, *, wanted: Any, **options: Any
) -> Any:
    return pull_through(functools.partial(_absorbed, "xla", **options), operands, d_out)


def _results(q_nope: Any, q_rope: Any, w_uk: Any, w_uv: Any, *_: Any, **options: Any) -> Any:
    return jax.ShapeDtypeStruct((*q_nope.shape[:2], w_uv.shape[-1]), q_nope.dtype)


_MLA_PREFILL = Op(
    "mla_prefill",
    _results,
    functools.partial(_absorbed, "reference"),
    xla.mla_prefill,
    pull_back=_pull_back,
)
