"""Compiled kernels on one team of threads."""
