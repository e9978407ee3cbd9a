"""Other projects' signatures and byte formats."""

from moe_jax.compat.cann import from_nz, to_nz
from moe_jax.compat.fastdeploy import noaux_tc
from moe_jax.compat.ffn_context import FfnContext
from moe_jax.compat.ktransformers import kt_pack, kt_unpack
from moe_jax.compat.torch_npu import ffn_worker_batching

__all__ = [
    "FfnContext",
    "ffn_worker_batching",
    "from_nz",
    "kt_pack",
    "kt_unpack",
    "noaux_tc",
    "to_nz",
]
