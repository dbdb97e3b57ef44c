"""The table of scripts/gpu_check.sh, with a stand-in for the programs that need a card."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/gpu_check.sh"
LABELS = "nnlm", "PyTorch eager", "PyTorch compiled", "PyTorch captured"
STAND_IN = f"""#!/bin/sh
case "$*" in
    -c*) echo "$CARD" ;;
    *tables.py*) exec '{sys.executable}' "$@" ;;
    *profile*) echo "310 launches move 7,600.0 MB" ;;
    *billion-words*) echo "  950,000 tokens/s, in 41,000 MB of the GPU's memory" ;;
    *test_on_cuda*) echo "1 failed, 6 passed, 2 deselected in 3.1s"; exit 1 ;;
    *pytest*) echo "12 passed in 1.0s" ;;
esac
"""


@pytest.fixture
def check(tmp_path):
    """Runs the stages, and gives the exit code and the table's cells by their row's first."""
    python = tmp_path / "python"
    python.write_text(STAND_IN)
    python.chmod(0o755)

    def run(*stages, **variables):
        own = {"PYTHON": str(python), "RESULTS": str(tmp_path), "CARD": "NVIDIA H100"} | variables
        job = subprocess.run([SCRIPT, *stages], env=os.environ | own, capture_output=True, text=True)
        rows = [line[2:-2].split(" | ") for line in job.stdout.splitlines() if line.startswith("| ")]
        return job.returncode, {row[0]: row[1:] for row in rows}

    return run


@pytest.mark.parametrize(
    ("speeds", "verdicts"),
    [
        ((12e6, 4e6, 9e6, 8e6), ["met", "met", "met"]),
        ((10e6, 3.4e6, 5e6, 8e6), ["**not met**"] * 3),
        ((12e6, 1e6, "failed", 5e6), ["met", "not known", "met"]),
        ((12e6, "failed", "failed", 10e6), ["not known", "**not met**", "met"]),
        (("failed", 1e6, 2e6, 3e6), ["not known"] * 3),
    ],
)
def test_a_target_is_met_only_with_all_its_figures(check, tmp_path, speeds, verdicts):
    race = {"workload": "ptb-fast", "precision": "bfloat16", "tokens": 64_000}
    records = [race | {"speeds": dict(zip(LABELS, own, strict=True))} for own in (["not run"] * 4, speeds)]
    (tmp_path / "races.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    *cells, targets = check("rivals")[1]["`ptb-fast`, 64,000 a step, `bfloat16`"]
    assert [target.split(": ")[1] for target in targets.split("; ")] == verdicts
    assert cells.count("failed") == speeds.count("failed")
    assert "11M" not in str(check("rivals", CARD="NVIDIA A100"))


def test_a_failed_stage_costs_only_its_own_row_and_runs_add_up(check):
    assert check("commands", "tests", "profile")[0] == 1
    code, table = check("billion")
    assert code == 0 and next(iter(table)) == "NVIDIA H100"
    assert table["Stage `commands`"][0] == "failed (1 failed, 6 passed)"
    assert table["Stage `tests`"][0] == "passed (12 passed)"
    assert table["Stage `billion`"][0] == "950,000 tokens/s, in 41,000 MB"
    assert table["Stage `profile`"][-1] == "At most 7.5 GB: **not met**"
    assert table["Stage `nccl`"][0] == "not run"


def test_the_table_comes_out_without_time_and_has_no_stale_figure(check):
    check("profile")
    code, table = check("profile", TIME_LIMIT="0")
    assert code == 1
    assert table["Stage `profile`"] == ["not run", "", "", "", "", "At most 7.5 GB: not known"]
