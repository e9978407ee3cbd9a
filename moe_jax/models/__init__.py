"""Whole models: their configs, the decoder, and reading checkpoints."""

from moe_jax.models.decoder import Decoder
from moe_jax.models.loading import load

__all__ = ["Decoder", "load"]
