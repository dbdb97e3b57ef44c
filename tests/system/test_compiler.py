"""Compiled code: its cache, and the processors that it is made for."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from nnlm.compiler import library

ROOT = Path(__file__).parents[2]
JOB = """
import logging, sys
import numpy as np
from nnlm.compiler import library

logging.basicConfig(level=logging.INFO, format="%(message)s")
x = np.array([100], sys.argv[1])
library.bind("doubling", "double", x)()
print(x[0], "numba" in sys.modules)
"""
# Kernels take their tile's shape from `host` when they are imported.
FOR_ARM = """
import sys
import llvmlite.binding as llvm
from nnlm.compiler import codegen, target

target.host()
llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
arm = target.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
target.host = lambda: arm
for name, *kinds in map(str.split, sys.argv[1:]):
    module = codegen.optimized("nnlm.backend.cpu.kernels", name, ["part", *kinds], arm)
    print(arm.machine().emit_assembly(module), end="\\0")
"""


def run_jobs(folder, *types, cache="cache"):
    """All at once."""
    if not (folder / "job.py").exists():
        (folder / "job.py").write_text(JOB)
        (folder / "doubling.py").write_text("def double(x):\n    x[0] *= 2\n")
    options = {
        "env": os.environ | {"NUMBA_CACHE_DIR": str(folder / cache)},
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
    }
    jobs = [subprocess.Popen([sys.executable, folder / "job.py", each], **options) for each in types]
    return [job.communicate()[0] for job in jobs]


def test_jobs_share_a_cache_that_survives_damage_and_follows_the_source(tmp_path):
    first = run_jobs(tmp_path, "int8", "float32", "float32", "float32")
    assert [output.split()[-2] for output in first] == ["-56", "200.0", "200.0", "200.0"]
    assert "compiling CPU kernels on" in first[0]
    assert "".join(first[1:]).count("compiling CPU kernels on") == 1
    assert run_jobs(tmp_path, "int8", "float32") == ["-56 False\n", "200.0 False\n"]

    for path in tmp_path.rglob("*.o"):
        path.write_bytes(path.read_bytes()[:100])
    (again,) = run_jobs(tmp_path, "int8")
    assert again.startswith("compiling CPU kernels on") and again.endswith("-56 False\n")

    (tmp_path / "doubling.py").write_text("def double(x):\n    x[0] += x[0] + 1\n")
    assert run_jobs(tmp_path, "int8")[0].endswith("-55 False\n")


def test_a_job_runs_where_nothing_can_be_written(tmp_path, monkeypatch):
    """Not even root can make a folder under a file."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "job.py"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "job.py"))
    (tmp_path / "job.py").write_text(
        f"from nnlm.compiler import cache\ncache._BESIDE_PACKAGE = cache.Path(__file__)\n{JOB}"
    )
    (tmp_path / "doubling.py").write_text("def double(x):\n    x[0] *= 2\n")
    (output,) = run_jobs(tmp_path, "int64", cache="job.py")
    assert "cannot be cached" in output and output.endswith("200 False\n")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's placing of memory")
def test_code_finds_its_constants_when_free_pages_lie_far_apart():
    job = subprocess.run(
        [sys.executable, ROOT / "tests/support/far_sections.py"], capture_output=True, text=True
    )
    assert (job.returncode, job.stdout) == (0, "33\n"), job.stderr


@pytest.mark.parametrize(("megabytes", "processes"), [(300, 1), (1024, 2), (64_000, 8)])
def test_compilers_fit_in_a_containers_memory(monkeypatch, megabytes, processes):
    monkeypatch.setattr(library, "usable_cores", lambda: 64)
    monkeypatch.setattr(library, "usable_memory", lambda: megabytes << 20)
    assert library.compiler_processes() == processes


AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
SSE2 = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2"}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
@pytest.mark.parametrize(
    ("processor", "chosen"),
    [
        pytest.param(AVX2, "(test_products and float32) or (test_attention_ops and cpu)", id="avx2"),
        pytest.param(SSE2, "test_attention_ops and cpu", id="sse2"),
    ],
)
def test_vector_code_is_right_on_older_processors(processor, chosen):
    files = "tests/backend/test_products.py", "tests/backend/test_attention_ops.py"
    command = [sys.executable, "-m", "pytest", *files, "-k", chosen]
    job = subprocess.run(command, cwd=ROOT, env=os.environ | processor, capture_output=True, text=True)
    assert job.returncode == 0, job.stdout


def test_vector_code_compiles_to_neon():
    gemm = "gemm" + " float32/2" * 3 + " int64" * 12
    attention = "attention" + " float32/2" * 4 + " int32/1 int64 int64 float32/2"
    job = subprocess.run([sys.executable, "-c", FOR_ARM, gemm, attention], capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    assert [code.count("fmla\tv") > 24 and ".4s" in code for code in job.stdout.split("\0")[:-1]] == [
        True
    ] * 2


def test_compiling_goes_on_after_the_working_folder_is_removed(tmp_path):
    (tmp_path / "doubling.py").write_text("def double(x):\n    x[len(x) - 1] *= 2\n")
    more = "os.chdir('/'); os.rmdir(first)\nlibrary.bind('doubling', 'double', np.ones(1))()"
    job = f"import os\nos.mkdir(first := '{tmp_path}/first'); os.chdir(first)\n{JOB}\n{more}"
    (tmp_path / "job.py").write_text(job)
    assert run_jobs(tmp_path, "int64")[0].endswith("200 False\n")


FOR_XEON = """
from nnlm.compiler import codegen, target

kinds = ["part", *["Operand" + " int64" * 4] * 4, *["int64"] * 13]
module = codegen.optimized("nnlm.backend.cpu.kernels", "bfloat16_gemm", kinds, target.host())
print(target.host().machine().emit_assembly(module))
"""


@pytest.mark.skipif((platform.machine(), sys.platform) != ("x86_64", "linux"), reason="needs Linux on x86")
def test_bfloat16_products_compile_to_amx():
    features = "+avx512f,+avx512bw,+avx512vl,+avx512bf16,+amx-tile,+amx-bf16"
    xeon = {"NUMBA_CPU_NAME": "sapphirerapids", "NUMBA_CPU_FEATURES": features, "NUMBA_OPT": "0"}
    job = subprocess.run(
        [sys.executable, "-c", FOR_XEON], env=os.environ | xeon, capture_output=True, text=True
    )
    assert job.returncode == 0, job.stderr
    assert [job.stdout.count(name) for name in ("ldtilecfg", "tdpbf16ps", "tilerelease")] == [1, 4, 1]
