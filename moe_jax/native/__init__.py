"""C++ SIMD kernels for the CPU, reached through XLA's foreign function interface."""
