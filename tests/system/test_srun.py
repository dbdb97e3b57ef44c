"""Tasks of `srun` that MPI has not joined, with the variables that Slurm 22.05 gives them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from runs import metrics, refusal, train, train_arguments

pytestmark = pytest.mark.usefixtures("project")

STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}


@pytest.fixture
def as_first_task(monkeypatch):
    monkeypatch.setattr("nnlm.training.folder._WAIT_SECONDS", 0.01)
    for name, value in (STEP | {"SLURM_PROCID": "0"}).items():
        monkeypatch.setenv(name, value)
    Path("run").mkdir()


def test_all_tasks_with_one_folder_are_refused():
    command = [sys.executable, "-m", "nnlm", *train_arguments()]
    variables = [os.environ | STEP | {"SLURM_PROCID": number} for number in "01"]
    for task in [subprocess.Popen(command, env=own, stderr=subprocess.PIPE, text=True) for own in variables]:
        log = task.communicate(timeout=60)[1]
        assert task.returncode == 2 and "--mpi=pmi2" in log and "its own --output" in log
    assert not list(Path("run").glob("*"))


def test_a_late_task_is_refused(as_first_task):
    Path("run/.srun-7.0.0.1").touch()
    assert "MPI has not joined" in refusal(*train_arguments())


def test_a_task_with_its_own_folder_trains_also_after_its_job_was_killed(as_first_task, monkeypatch):
    Path("run/.srun-7.0.0.1").touch()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    train(max_steps=2)
    assert metrics()[-1]["step"] == 2 and not list(Path("run").glob(".srun*"))
