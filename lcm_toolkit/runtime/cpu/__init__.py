"""oneDNN kernels, for any network on a CPU."""
