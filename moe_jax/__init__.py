"""The DeepSeek-style decoder block as JAX functions that mean the same on CPU, GPU and TPU."""

from moe_jax.quant import QArray, dequantize, quantize

__all__ = ["QArray", "dequantize", "quantize"]
