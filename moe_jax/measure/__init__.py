"""Named workloads, one timer, and ways to run kernels safely: for `check`, `tune` and `bench`."""
