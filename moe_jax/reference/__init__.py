"""Each operation in plain jnp: short and plainly right, at any cost in speed.

These take the checked arguments that `moe_jax.ops.backends` describes.
"""
# ruff: noqa: F401

from moe_jax.reference.attention import mla_attention, paged_attention, write_cache
from moe_jax.reference.compression import nsa_compress
from moe_jax.reference.gradients import (
    moe_ffn_backward,
    moe_ffn_keeping,
    transposed_matmul,
    weight_gradient,
)
from moe_jax.reference.indexed_attention import choose_tokens, mla_selected_attention
from moe_jax.reference.permute import combine, dispatch
from moe_jax.reference.products import grouped_matmul, matmul, moe_ffn, post_projection
from moe_jax.reference.routing import choose_experts, route
from moe_jax.reference.rowwise import rms_norm, rotate
from moe_jax.reference.sampling import draw
from moe_jax.reference.sequence_attention import sequence_attention, sequence_attention_backward
from moe_jax.reference.sparse_attention import nsa_compressed_attention, nsa_selected_attention
