"""How checkpoints/version_2_nsa was written, with the logits that the model then gave.

The folder stands for the NSA models that users have saved, so it is never written again.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from flax import nnx

import moe_jax as mj
from moe_jax.checkpoints.loading import model_config
from moe_jax.models import Decoder
from tests.models.helpers import copy_of, forward

SECTION = {
    "num_kv_heads": 2,
    "block": 6,
    "stride": 2,
    "select_block": 4,
    "num_selected": 4,
    "window": 5,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as parent:
        changes = {"num_attention_heads": 4, "num_hidden_layers": 2, "moe_jax_nsa": SECTION}
        config = model_config(copy_of("deepseek_v3", Path(parent), **changes))
    model, rng = Decoder(config, rngs=nnx.Rngs(0)), np.random.default_rng(0)
    for block in model.blocks:
        for weight in (block.attention.compress_keys, block.attention.compress_values):
            weight[...] += rng.normal(0, 0.3, weight.shape).astype(np.float32)
    mj.save(model, folder := Path(sys.argv[1]))
    tokens = rng.integers(config.vocab_size, size=(2, 40), dtype=np.int32)
    np.savez(folder / "expected.npz", tokens=tokens, logits=forward(model, tokens))
