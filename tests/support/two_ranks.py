"""Running a command on two real MPI ranks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from nnlm.network.checkpoint import load_checkpoint

MPIEXEC = shutil.which(
    "mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
)
SGD = "{type: sgd, learning_rate: 0.2, momentum: 0.9}"


def launch(*arguments, program=("-m", "nnlm")):
    command = [MPIEXEC, "-n", "2", sys.executable, *program, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def on_two_ranks(*arguments, code=0, **options):
    job = launch(*arguments, **options)
    out, log = job.communicate(timeout=300)
    assert job.returncode == code, log
    return out, log


def assert_same_weights(first, second):
    one, two = (load_checkpoint(Path(run, "last.h5")).parameters for run in (first, second))
    for name, values in one.items():
        np.testing.assert_allclose(two[name], values, rtol=1e-5, atol=1e-5, err_msg=name)
