"""What the wheel holds, and what is said of the parts that an install lacks."""

import logging
import sys
import tomllib
import zipfile
from pathlib import Path
from unittest.mock import Mock

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

from nnlm.backend import select
from nnlm.backend.ranks import Ranks
from nnlm.errors import KENLM_COMPILES, InputError, import_extra

ROOT = Path(__file__).parents[2]


def test_the_wheel_has_every_file_of_the_package(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    files = [path for path in (ROOT / "nnlm").rglob("*.*") if "__pycache__" not in path.parts]
    assert {".cu", ".cuh", ".yaml"} < {path.suffix for path in files}
    assert {str(path.relative_to(ROOT)) for path in files} <= set(zipfile.ZipFile(wheel).namelist())


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(InputError, match=r"needs onnx.*pip install 'nnlm\[export\]'"):
        import_extra("onnx", "export")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ImportError", "ImportError"),  # all that onnxruntime 1.18.0 says under NumPy 2
        ("raise ValueError('numpy.dtype size changed')", "numpy.dtype size changed"),
        ("import ctypes; ctypes.CDLL('libabsent.so')", "libabsent.so"),
        ("import its_dependency", "No module named 'its_dependency'"),
    ],
)
def test_a_broken_extra_is_not_called_missing(tmp_path, monkeypatch, source, cause):
    (tmp_path / "broken.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=f"broken is installed, but fails .*{cause}.*--upgrade broken$"):
        import_extra("broken.part", "export")


@pytest.mark.parametrize(("compiles", "advice"), [(True, r"nnlm\[ngram\]"), (False, "Python 3.11 or 3.12")])
def test_kenlm_is_advised_only_where_it_compiles(monkeypatch, compiles, advice):
    monkeypatch.setitem(sys.modules, "kenlm", None)
    monkeypatch.setattr("nnlm.errors.KENLM_COMPILES", compiles)
    with pytest.raises(InputError, match=advice):
        import_extra("kenlm", "ngram")


def test_the_extra_brings_kenlm_where_it_compiles():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    marker = Requirement(*extras["ngram"]).marker
    assert marker.evaluate() == KENLM_COMPILES
    assert [marker.evaluate({"python_version": each}) for each in ("3.12", "3.13")] == [True, False]


def test_auto_says_why_an_installed_cupy_is_not_used(tmp_path, monkeypatch, caplog):
    (tmp_path / "cupy.py").write_text("raise ImportError('libcuda.so.1 is absent')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    with caplog.at_level(logging.INFO, "nnlm"):
        select.open_device("auto", 1)
    (message,) = caplog.messages
    assert message.startswith("device: cpu, 1 thread; no GPU is used") and "libcuda.so.1 is absent" in message


@pytest.mark.parametrize("has_driver", [True, False])
def test_auto_advises_cupy_only_beside_a_driver(tmp_path, monkeypatch, caplog, has_driver):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(select, "_DRIVER", tmp_path / "nvidiactl")
    if has_driver:
        select._DRIVER.touch()
    with caplog.at_level(logging.INFO, "nnlm"):
        select.open_device("auto", 1)
    (message,) = caplog.messages
    assert "nnlm[cuda13]" in message if has_driver else message == "device: cpu, 1 thread"


def test_auto_says_that_ranks_would_share_a_gpu(monkeypatch, caplog):
    monkeypatch.setattr("nnlm.backend.cuda.open_cuda", Mock())
    monkeypatch.setattr(Ranks, "count_on_node", lambda *_: 2)
    with caplog.at_level(logging.INFO, "nnlm"):
        assert select.open_device("auto", 1).uses_host_memory is True
    assert "not every rank has a working one of its own" in caplog.text
