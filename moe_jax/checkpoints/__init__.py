"""Finding, reading, converting and writing a model's files."""

from moe_jax.checkpoints.adapters.files import load_adapters, save_adapters
from moe_jax.checkpoints.loading import init, load
from moe_jax.checkpoints.saving.writer import save

__all__ = ["init", "load", "load_adapters", "save", "save_adapters"]
