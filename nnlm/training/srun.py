"""Telling tasks of `srun` that train a model each from those that should have been the ranks of one."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnlm.backend.ranks import JOINING
from nnlm.errors import InputError, RunError

_PREFIX = ".srun-"
_WAIT_SECONDS = 5.0  # tasks start together, but not all load Python equally fast


@contextmanager
def alone_among_tasks(folder: Path) -> Iterator[None]:
    """Around the run of a process that MPI has not joined to others. Refuses if a fellow task has its folder.

    Each leaves a mark there. The folder's lock would let one train on, and may not reach other machines.
    """
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "")
    if not tasks.isdecimal() or int(tasks) == 1:
        yield
        return
    job, restart, step, task = (
        os.environ.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "RESTART_COUNT", "STEP_ID", "PROCID")
    )
    fellows = f"{_PREFIX}{job}.{restart}.{step}."
    own = folder / f"{fellows}{task}"
    try:
        own.touch()
    except OSError as error:
        raise RunError(f"cannot write in the run folder {folder}: {error.strerror}") from None
    try:
        deadline, shared = time.monotonic() + _WAIT_SECONDS, False
        while time.monotonic() < deadline:  # to the end, so that a later task finds this one's mark
            shared = shared or any(mark != own for mark in folder.glob(f"{fellows}*"))
            time.sleep(0.05)
        if shared:
            raise InputError(
                f"srun started {tasks} tasks that MPI has not joined, and several would train in {folder}. "
                f"To train one model, {JOINING}. To train one each, give each its own --output"
            )
        for mark in folder.glob(f"{_PREFIX}*"):
            if not mark.name.startswith(fellows):  # of a job that was killed
                mark.unlink(missing_ok=True)
        yield
    finally:
        own.unlink(missing_ok=True)
