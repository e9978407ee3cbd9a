"""What a model holds and what it will run, found from its shapes alone."""

import collections
from typing import Any

import jax
import numpy as np

import moe_jax as mj
from moe_jax.models import Decoder
from moe_jax.models.memory import weight_bytes

_PAGE_SIZE, _PREFILL_TOKENS = 64, 512


def weights_by_format(model: Decoder) -> dict[str, list[int]]:
    """The count of values and of bytes, largest first."""
    totals: dict[str, list[int]] = collections.defaultdict(lambda: [0, 0])
    for weight in jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, mj.QArray)):
        if isinstance(weight, mj.QArray):
            kind = f"{weight.kind} by {weight.group_size or 'channel'}"
        else:
            kind = str(weight.dtype)
        totals[kind][0] += int(np.prod(weight.shape, dtype=np.int64))
        totals[kind][1] += weight_bytes(weight)
    return dict(sorted(totals.items(), key=lambda item: -item[1][1]))


def step_choices(model: Decoder, phase: str, quantize_cache: Any) -> list[mj.Choice]:
    """The implementations that one sequence's "decode" or "prefill" step takes."""

    def step(model: Decoder, tokens: Any, table: Any, lens: Any) -> Any:
        cache = model.init_cache(table.size, _PAGE_SIZE, quantize=quantize_cache)
        return model.step(tokens, cache, table, lens, q_lens=None if phase == "decode" else lens)

    count = 1 if phase == "decode" else _PREFILL_TOKENS
    indexer = model.config.layers[0].indexer  # It chooses only among more tokens than it keeps.
    context = _PREFILL_TOKENS + (indexer.top_k if indexer else 0)
    shapes = (count,), (1, context // _PAGE_SIZE), (1,)
    return mj.explain(step, model, *(jax.ShapeDtypeStruct(shape, np.int32) for shape in shapes))
