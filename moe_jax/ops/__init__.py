"""Public operations: they check arguments and choose an implementation."""

from moe_jax.ops.cached_attention import mla_attention, paged_attention, write_cache
from moe_jax.ops.compression import nsa_compress, nsa_compress_cache
from moe_jax.ops.core.call import Implementation
from moe_jax.ops.packing import pack
from moe_jax.ops.permute import Dispatch, combine, dispatch
from moe_jax.ops.products import grouped_matmul, matmul, moe_ffn, post_projection
from moe_jax.ops.routing import Routing, route
from moe_jax.ops.sequence_attention import attention
from moe_jax.ops.sparse_attention import nsa_compressed_attention, nsa_selected_attention
from moe_jax.ops.token_choice import choose_tokens

__all__ = [
    "Dispatch",
    "Implementation",
    "Routing",
    "attention",
    "choose_tokens",
    "combine",
    "dispatch",
    "grouped_matmul",
    "matmul",
    "mla_attention",
    "moe_ffn",
    "nsa_compress",
    "nsa_compress_cache",
    "nsa_compressed_attention",
    "nsa_selected_attention",
    "pack",
    "paged_attention",
    "post_projection",
    "route",
    "write_cache",
]
