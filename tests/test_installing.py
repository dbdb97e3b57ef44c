"""What the wheel holds."""

import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from nnlm.errors import InputError, import_extra

ROOT = Path(__file__).parents[1]


def test_the_wheel_has_every_file_of_the_package(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    files = [path for path in (ROOT / "nnlm").rglob("*.*") if "__pycache__" not in path.parts]
    assert {".cu", ".cuh", ".yaml"} < {path.suffix for path in files}
    assert {str(path.relative_to(ROOT)) for path in files} <= set(zipfile.ZipFile(wheel).namelist())


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(InputError, match=r"needs onnx.*pip install 'nnlm\[export\]'"):
        import_extra("onnx", "export")
