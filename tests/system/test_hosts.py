"""Four ranks on two hosts, which are namespaces that only TCP joins."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/check_hosts.py"
NO_NAMESPACES = 77


@pytest.mark.skipif(os.geteuid() != 0, reason="in a user's namespaces, every rank would compile afresh")
def test_hosts_without_a_shared_folder_train_as_one_rank_does_and_resume_after_losing_one():
    check = subprocess.run([sys.executable, SCRIPT, "tcp", "unshared"], capture_output=True, text=True)
    if check.returncode == NO_NAMESPACES:
        pytest.skip(check.stderr.strip())
    assert check.returncode == 0, check.stdout + check.stderr
    for finding in ("of one rank's", "is missing", "has other content", "resumed to the same bits"):
        assert finding in check.stdout
