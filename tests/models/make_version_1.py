"""How checkpoints/version_1 was written: int8, int4, fp8 and float matrices, in two shards.

The folder stands for the files that users have saved, so it is never written again.
"""

import sys
from pathlib import Path

import numpy as np

import moe_jax as mj
from moe_jax.checkpoints.saving import writer
from moe_jax.nn.basic import Frozen
from tests.models.helpers import CHECKPOINTS, expected, forward

if __name__ == "__main__":
    folder, source = Path(sys.argv[1]), CHECKPOINTS / "deepseek_v3"
    floats, model = mj.load(source), mj.load(source, quantize="int4", group_size=8)
    dense, attention = floats.blocks[0].ffn, floats.blocks[1].attention
    fp8 = mj.quantize(dense.gate_up.kernel[...], "fp8", axis=-2, group_size=16)
    by_row = mj.quantize(attention.out.kernel[...], "int8", axis=-2)
    model.blocks[0].ffn.gate_up.kernel = Frozen(fp8)
    model.blocks[0].ffn.down.kernel = dense.down.kernel
    model.blocks[1].attention.out.kernel = Frozen(by_row)
    writer.SHARD_BYTES = 24_000
    mj.save(model, folder)
    tokens = expected(source)[0][:, :8]
    np.savez(folder / "expected.npz", tokens=tokens, logits=forward(model, tokens))
