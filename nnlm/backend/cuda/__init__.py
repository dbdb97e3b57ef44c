"""cuBLAS and CUDA kernels, through CuPy."""
