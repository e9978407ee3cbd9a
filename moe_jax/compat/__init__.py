"""Other projects' signatures and byte formats."""

from moe_jax.compat.fastdeploy import noaux_tc

__all__ = ["noaux_tc"]
