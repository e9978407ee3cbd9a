"""What `moe-jax check` and `tune` share: their options, main loop and table."""
