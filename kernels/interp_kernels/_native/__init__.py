"""C++ for CPUs: the headers that both kernels share, and the build on first use."""
