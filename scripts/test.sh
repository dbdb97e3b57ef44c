#!/usr/bin/env bash
# Run the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh test
unset PYTHONDONTWRITEBYTECODE  # many tests start nnlm, and each would compile its imports again
export OPENBLAS_NUM_THREADS=1  # each worker has one core, and idle threads of NumPy would spin on the others
.venv/bin/pytest --numprocesses auto --maxprocesses 4 "$@"
