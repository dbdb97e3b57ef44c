"""What only a process of its own shows: its imports, its pipes, its locale and its end."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from language_rig import Reference
from pytest import approx
from runs import ONE_CORE, into_closed_pipe, start

pytestmark = pytest.mark.usefixtures("project")


def test_help_imports_nothing_heavy():
    output, imports = start("--help", python=["-X", "importtime"]).communicate()
    assert "Commands:" in output
    assert not re.findall(r"\| +(numba|cupy|h5py|numpy|pydantic)\b", imports)


def test_a_closed_pipe_is_quiet():
    assert into_closed_pipe("info", "config.yaml") == ("", 141)


def test_a_failure_while_resampling_ends_with_one_message():
    """As in the `nnlm` process, cycles of references are not collected at the end."""
    script = """
import atexit, gc, numpy
atexit.register(gc.freeze)
from nnlm.data.speech.frontend import Filterbank, Frontend
blocks = Filterbank(Frontend(sample_rate=16000)).extract([numpy.zeros(900, "f")], 8000, 0)
cycle = [next(blocks), blocks]
cycle.append(cycle)
del blocks, cycle
raise SystemExit("one message")
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stderr == b"one message\n"


def test_the_command_loads_its_libraries_late():
    code = "import sys, nnlm.cli.main; print({'h5py', 'numba', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_pipe_is_answered_line_by_line(trained):
    lines = ["a b c", "", "d zebra a", "é"]
    command = [sys.executable, "-m", "nnlm", "score", "run", *ONE_CORE]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        for line, end, expected in zip(lines, ["\n", "\r\n"] * 3, Reference().totals(lines), strict=False):
            process.stdin.write((line + end).encode())
            assert float(process.stdout.readline()) == approx(expected, rel=1e-5)
    assert process.returncode == 0


def test_scoring_into_a_closed_pipe_is_quiet(trained):
    assert into_closed_pipe("score", "run", "test.txt", *ONE_CORE) == ("device: cpu, 1 thread\n", 141)


def test_a_name_that_the_locale_cannot_spell_is_escaped(monkeypatch):
    Path("plant.csv").write_text("流量,level\n1,2\n3,4\n", "utf-8")
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")
    with start("prepare", "table", "plant.csv", "--targets=level", "-o", "plant.h5") as process:
        assert r"features: \u6d41\u91cf;" in process.communicate()[0]
    assert process.returncode == 0
