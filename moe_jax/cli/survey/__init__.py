"""What `moe-jax check`, `tune` and `bench` share: named workloads, and ways to run them safely."""
