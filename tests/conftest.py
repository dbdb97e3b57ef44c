"""The devices that tests run on, and the folders that they work in."""

import gc
import importlib.util
import shutil
import sys
from contextlib import chdir
from types import ModuleType

import numpy as np
import pytest
from cuda_twin import TwinDriver
from operation_bench import Bench
from runs import train, write_project

from nnlm.backend.cpu.device import CpuDevice
from nnlm.backend.cuda import CudaDevice, open_cuda
from nnlm.compiler import workers
from nnlm.errors import KENLM_COMPILES

workers._IDLE_SECONDS = 3600  # new kernels turn up all along, and each new compiler would import Numba again


def _skip_without_kenlm(*_):
    pytest.skip("KenLM does not compile on this Python")


# A test then skips once it uses KenLM, also by way of a command. On older Pythons, its absence is a failure.
if not KENLM_COMPILES and not importlib.util.find_spec("kenlm"):
    sys.modules["kenlm"] = stand_in = ModuleType("kenlm")
    stand_in.Config = stand_in.Model = _skip_without_kenlm


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run only the CUDA tests, on GPU 0 and not its twin")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the half million objects of pytest and PyTorch out of later garbage collections.

    `init` and a recovering run each ask for several, which would take a quarter of a second each.
    """
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before -m chooses by the marks
def pytest_collection_modifyitems(config, items):
    def uses_cuda(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        return "cuda" in (*item.fixturenames, given.get("device"), given.get("bench", [None])[0])

    for item in items:
        if item.path.parent.name == "system" or uses_cuda(item):  # the twin of a GPU is slow
            item.add_marker("slow")
    if config.getoption("--gpu"):
        items[:] = filter(uses_cuda, items)


@pytest.fixture(scope="session")
def cpu():
    return CpuDevice(2)


@pytest.fixture(scope="session")
def cuda(request):
    return open_cuda(0) if request.config.getoption("--gpu") else CudaDevice(TwinDriver())


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(
    params=[("cpu", np.float32), ("cuda", np.float32), ("cuda", np.float64)],
    ids=lambda param: f"{param[0]}-{param[1].__name__}",
)
def bench(request, cpu):
    """Not the CPU in float64, which would compile every kernel again; gradient checks run those."""
    device, real = request.param
    return Bench(request.getfixturevalue(device), real, cpu)


@pytest.fixture
def unpruned(monkeypatch):
    """A text's probability is the sum over every one of its cuts."""
    monkeypatch.setattr("nnlm.lm.cuts._BEAM", np.inf)
    monkeypatch.setattr("nnlm.lm.cuts._MOST_CUTS", 10**6)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working folder of the test's own, which holds a tiny project."""
    write_project(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def _first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write_project(folder)
    with chdir(folder):
        train()
    return folder / "run"


@pytest.fixture
def trained(project, _first_run):
    """The project's finished run."""
    return shutil.copytree(_first_run, project / "run")
