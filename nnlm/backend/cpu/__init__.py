"""BLAS and Numba kernels on one team of threads."""
