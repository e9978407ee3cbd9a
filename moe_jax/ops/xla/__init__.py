"""Each operation as efficient XLA, for any device.

These take the checked arguments that `moe_jax.ops.backends` describes, and `target=`.
"""
# ruff: noqa: F401

from moe_jax.ops.xla.attention import (
    mla_attention,
    mla_attention_backward,
    paged_attention,
    paged_attention_backward,
)
from moe_jax.ops.xla.cache import write_cache
from moe_jax.ops.xla.compression import nsa_compress, nsa_compress_backward
from moe_jax.ops.xla.dense import matmul, post_projection
from moe_jax.ops.xla.experts import grouped_matmul, transposed_matmul, weight_gradient
from moe_jax.ops.xla.ffn import moe_ffn, moe_ffn_backward, moe_ffn_keeping
from moe_jax.ops.xla.indexed_attention import (
    mla_selected_attention,
    mla_selected_attention_backward,
)
from moe_jax.ops.xla.latent_forms import mla_prefill
from moe_jax.ops.xla.permute import combine, dispatch, dispatch_backward
from moe_jax.ops.xla.routing import choose_experts, route, route_backward
from moe_jax.ops.xla.sampling import draw
from moe_jax.ops.xla.sequence_attention import sequence_attention, sequence_attention_backward
from moe_jax.ops.xla.sparse_attention import (
    nsa_compressed_attention,
    nsa_compressed_attention_backward,
    nsa_selected_attention,
    nsa_selected_attention_backward,
)
from moe_jax.ops.xla.token_choice import choose_tokens
