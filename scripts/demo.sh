#!/usr/bin/env bash
# Train and evaluate a small FSMN on the language reference that ships with Python.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh
.venv/bin/nnlm init exp/demo
.venv/bin/nnlm train exp/demo/config.yaml
.venv/bin/nnlm eval exp/demo/run
