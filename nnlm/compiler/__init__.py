"""Python functions as machine code. Numba runs in processes of its own, and only for what is not cached."""
