"""Whole models: their configs, the decoder, and reading and writing checkpoints."""

from moe_jax.models.decoder import Decoder
from moe_jax.models.loading import load
from moe_jax.models.saving import save

__all__ = ["Decoder", "load", "save"]
