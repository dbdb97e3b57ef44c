"""A stand-in for the CUDA driver that runs the real .cu source on the host."""

from cuda_twin.driver import TwinDriver

__all__ = ["TwinDriver"]
