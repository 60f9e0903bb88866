"""What the kernels that numba compiles have in common."""
