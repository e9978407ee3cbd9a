"""The decoder's passes over a step's tokens, with a paged cache. They see one device's share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxtyping import Array, Float, Int

from moe_jax.models.block import Block
from moe_jax.nn.paging import LayerCache, StepPlan, plan_step

if TYPE_CHECKING:
    from moe_jax.models.decoder import Decoder

Cache = tuple[LayerCache, ...]


def checked_plan(num_tokens: int, cache: Cache, num_layers: int, *sequences: Any) -> StepPlan:
    """`sequences` are the last arguments of `plan_step`."""
    if len(cache) != num_layers:
        raise ValueError(f"cache has {len(cache)} layers but the model has {num_layers}")
    if len(pages := {layer.pages for layer in cache}) > 1:
        raise ValueError(f"the cache's layers differ in (pages, page size): {sorted(pages)}")
    return plan_step(num_tokens, pages.pop(), *sequences)


def step(
    model: "Decoder", cache: Cache, tokens: Int[Array, " T"], plan: StepPlan, *, return_hidden: bool
) -> tuple[tuple[Float[Array, "N vocab"], Float[Array, "T H"] | None], Cache]:
    x = model.embed(tokens, plan.is_token)
    x, cache = _through(model.blocks, cache, x, plan, only_outputs=not return_hidden)
    outputs, hidden = (plan.output_rows(x), model.norm(x)) if return_hidden else (x, None)
    return (model.logits(plan.blank_other_outputs(outputs)), hidden), cache


def mtp_step(
    model: "Decoder",
    cache: Cache,
    next_tokens: Int[Array, " T"],
    hidden: Float[Array, "T H"],
    plan: StepPlan,
) -> tuple[tuple[Float[Array, "N vocab"], Float[Array, "N H"]], Cache]:
    mtp = model.require_mtp()
    x = mtp.stream(model.embed(next_tokens, plan.is_token), hidden)
    x, cache = _through([mtp.block], cache, x, plan, only_outputs=True)
    hidden = mtp.norm(plan.blank_other_outputs(x))
    return (model.project(hidden), hidden), cache


def _through(
    blocks: Sequence[Block], cache: Cache, x: Array, plan: StepPlan, *, only_outputs: bool
) -> tuple[Array, Cache]:
    is_token, new_cache = plan.is_token, []
    for block, pages in zip(blocks, cache, strict=True):
        x, pages, plan = block.attend_cached(pages, x, plan)
        new_cache.append(pages)
        if only_outputs and len(new_cache) == len(cache):
            # Nothing after the last attention looks at other tokens.
            x, is_token = plan.output_rows(x), plan.is_output
        x, _ = block.feed_forward(x, is_token)
    return x, tuple(new_cache)
