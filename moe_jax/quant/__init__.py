"""Quantized arrays, the quantizer and physical layouts."""

from moe_jax.quant.qarray import QArray, Weight, is_integer, to_layout
from moe_jax.quant.quantizer import dequantize, quantize

__all__ = ["QArray", "Weight", "dequantize", "is_integer", "quantize", "to_layout"]
