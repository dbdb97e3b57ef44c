"""What the wheel holds, and the cache of compiled code."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from nnlm.errors import InputError, import_extra

ROOT = Path(__file__).parents[1]
JOB = """
import sys, numba
from nnlm.compiler import compiled

def double(x):
    return 2 * x

function = compiled(numba.njit, double, f"{sys.argv[1]}({sys.argv[1]})")
print(function(100), sum(function.stats.cache_hits.values()))
"""


def test_the_wheel_has_every_file_of_the_package(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    files = [path for path in (ROOT / "nnlm").rglob("*.*") if "__pycache__" not in path.parts]
    assert {".cu", ".cuh", ".yaml"} < {path.suffix for path in files}
    assert {str(path.relative_to(ROOT)) for path in files} <= set(zipfile.ZipFile(wheel).namelist())


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(InputError, match=r"needs onnx.*pip install 'nnlm\[export\]'"):
        import_extra("onnx", "export")


def run_jobs(folder, *types):
    """All at once. The home folder is a file, so not even root can make a cache under it."""
    if not (folder / "job.py").exists():
        (folder / "job.py").write_text(JOB)
    unset = {"HOME": str(folder / "job.py"), "XDG_CACHE_HOME": str(folder / "job.py"), "NUMBA_CACHE_DIR": ""}
    options = {
        "env": os.environ | unset,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
    }
    jobs = [subprocess.Popen([sys.executable, folder / "job.py", each], **options) for each in types]
    return [job.communicate()[0] for job in jobs]


def test_jobs_that_start_at_once_share_a_cache_and_survive_its_damage(tmp_path):
    first = run_jobs(tmp_path, "int8", "float32", "float32")
    assert [output.split()[0] for output in first] == ["-56", "200.0", "200.0"]
    assert run_jobs(tmp_path, "int8", "float32") == ["-56 1\n", "200.0 1\n"]
    for path in tmp_path.rglob("*.nbc"):
        path.write_bytes(path.read_bytes()[:100])
    assert run_jobs(tmp_path, "int8")[0].endswith("-56 0\n")


def test_a_job_runs_where_nothing_can_be_written(tmp_path):
    (tmp_path / "__pycache__").touch()
    (output,) = run_jobs(tmp_path, "int64")
    assert "NUMBA_CACHE_DIR" in output and output.endswith("200 0\n")
