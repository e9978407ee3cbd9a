"""One catalogue of workloads and one timer, for `check`, `tune`, `bench` and the benchmarks."""
