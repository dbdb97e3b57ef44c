#!/usr/bin/env bash
# Run the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh test
.venv/bin/python -m compileall -q nnlm  # many tests start nnlm, and Python may be told to cache nothing
.venv/bin/pytest --numprocesses auto --maxprocesses 4 "$@"
