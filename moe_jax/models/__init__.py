"""Whole models: their configs, the decoder, and how it is split over devices."""

from moe_jax.models.decoder import Decoder

__all__ = ["Decoder"]
