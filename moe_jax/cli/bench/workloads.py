"""The named workloads: DeepSeek-V3's sizes, with weights as `mj.load` quantizes them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import moe_jax as mj
from moe_jax.measure.attention_cases import MlaAttention
from moe_jax.measure.cases import Case, MoeFfn, Operands, PostProjection, Recipe, Route

INT8, INT4 = Recipe("int8", 128, 128), Recipe("int4", 32, 32)
V3_EXPERTS: dict[str, Any] = {"hidden": 7168, "width": 2048, "experts": 32, "top_k": 8}
V3_ROUTER: dict[str, Any] = {"experts": 256, "top_k": 8, "num_groups": 8, "top_groups": 4}


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvenMoeFfn(MoeFfn):
    """Tokens draw experts from one shuffled deck after another, so all get as many rows."""

    def choose_experts(self, tokens: int, num_experts: int, top_k: int) -> np.ndarray:
        decks = np.random.default_rng(0).random((-(-tokens * top_k // num_experts), num_experts))
        return decks.argsort().astype(np.int32).ravel()[: tokens * top_k].reshape(tokens, top_k)

    def sample(self, rows: Array, *operands: Any) -> Operands:
        """Only the experts that these rows use, since the reference visits all that it gets."""
        x, routing, *weights = super().sample(rows, *operands)
        used = routing.experts.ravel()
        renumbered = mj.Routing(jnp.arange(used.size).reshape(-1, self.top_k), routing.weights)
        return x, renumbered, *jax.tree.map(lambda leaf: leaf[used], weights)


def _post_projection(tokens: int, heads: int) -> Case:
    return PostProjection(tokens=tokens, heads=heads, hidden=7168, recipe=Recipe("int8"))


WORKLOADS: dict[str, Case] = {
    "moe_ffn/1-token-int8": EvenMoeFfn(tokens=1, recipe=INT8, **V3_EXPERTS),
    "moe_ffn/1-token-int4": EvenMoeFfn(tokens=1, recipe=INT4, **V3_EXPERTS),
    "moe_ffn/64-rows-int8": EvenMoeFfn(tokens=256, recipe=INT8, **V3_EXPERTS),
    "post_projection/4x32": _post_projection(4, 32),
    "post_projection/32x128": _post_projection(32, 128),
    "mla_attention/128-heads": MlaAttention(heads=128, lengths=(4096,) * 48),
    "mla_attention/16-heads": MlaAttention(heads=16, lengths=(4096,) * 48),
    "route/4096x256": Route(tokens=4096, **V3_ROUTER),
}


def operations_by_limit(case: Case) -> dict[str, int]:
    """The case's multiplications and additions, as "float" and "int8"."""
    floats = case.operations()
    if getattr(case, "recipe", Recipe()).kind:
        floats = 0
        if isinstance(case, PostProjection):
            floats = 2 * case.tokens * case.heads * case.latent * case.value
    counts = {"float": floats, "int8": case.operations() - floats}
    return {limit: count for limit, count in counts.items() if count}
