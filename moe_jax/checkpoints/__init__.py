"""Finding, reading, converting and writing a model's files."""

from moe_jax.checkpoints.loading import init, load
from moe_jax.checkpoints.saving.writer import save

__all__ = ["init", "load", "save"]
