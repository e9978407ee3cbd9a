"""How checkpoints/version_2 was written: from version_1, which holds the same model.

That is checkpoints/deepseek_v3 in int8 and int4 with groups of 8, but for one matrix in fp8 with
groups of 16, one in int8 with a scale for each row, and one left in float. Both folders stand for
the files that users have saved, so they are never written again.
"""

import sys

import moe_jax as mj
from tests.models.helpers import CHECKPOINTS

if __name__ == "__main__":
    mj.save(mj.load(CHECKPOINTS / "version_1"), sys.argv[1])
