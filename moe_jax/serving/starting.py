"""Starts an engine from a checkpoint as soon as can be."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from moe_jax.checkpoints.loading import LoadPlan
from moe_jax.models.memory import smallest_cache_tokens
from moe_jax.serving.engine import DEFAULT_PAGE_SIZE, Engine, check_settings
from moe_jax.serving.loop import Loop
from moe_jax.serving.mtp_runner import runner_for


def start(
    plan: LoadPlan,
    prompt_length: int,
    *,
    max_batch: int,
    quantize_cache: Any,
    speculate: Any = None,
) -> Engine:
    """While the weights are read, compiles the first step of a prompt that will run alone.

    That needs only their shapes, and JAX keeps the program for the engine. If it fails, the engine
    meets the same fault and reports it.
    """
    check_settings(max_batch, DEFAULT_PAGE_SIZE, None, quantize_cache, speculate)
    shapes = jax.tree.map(lambda leaf: leaf, plan.model)  # A copy, which loading leaves alone.
    runner = runner_for(shapes, DEFAULT_PAGE_SIZE, quantize_cache, speculate)
    loop = Loop(runner, max_batch, None, speculate)
    with ThreadPoolExecutor(1) as pool:
        # It allocates a cache, and loading has made sure of room for the smallest only.
        if 0 < prompt_length <= smallest_cache_tokens(shapes):
            pool.submit(loop.compile_first_step, prompt_length)
        model = plan.fill()
    return Engine(model, max_batch=max_batch, quantize_cache=quantize_cache, speculate=speculate)
