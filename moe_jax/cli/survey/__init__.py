"""What `moe-jax check` and `moe-jax tune` share: named workloads, and ways to run them safely."""
