"""The devices that tests run on."""

import pytest

from cuda_twin import TwinDriver
from nnlm.backend.cpu.device import CpuDevice
from nnlm.backend.cuda import CudaDevice, open_cuda


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="test CUDA on GPU 0 instead of its host twin")


@pytest.fixture(scope="session")
def cpu():
    return CpuDevice(2)


@pytest.fixture(scope="session")
def cuda(request):
    return open_cuda(0) if request.config.getoption("--gpu") else CudaDevice(TwinDriver())


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue(request.param)
