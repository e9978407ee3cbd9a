"""Quantized arrays, the quantizer and physical layouts."""

from moe_jax.quant.adapted import Adapted, AnyWeight, base_of
from moe_jax.quant.qarray import QArray, Weight, effective_group, is_integer, to_layout, total_bytes
from moe_jax.quant.quantizer import dequantize, dequantize_columns, quantize

__all__ = [
    "Adapted",
    "AnyWeight",
    "QArray",
    "Weight",
    "base_of",
    "dequantize",
    "dequantize_columns",
    "effective_group",
    "is_integer",
    "quantize",
    "to_layout",
    "total_bytes",
]
