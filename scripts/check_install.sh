#!/usr/bin/env bash
# Install the last commit into a new environment, from a wheel and from its git URL, and use it elsewhere.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"${PYTHON:-python3}" -m venv env
PATH=$work/env/bin:$PATH
export NUMBA_CACHE_DIR=$work/cache

use() { # a folder to work in
  nnlm init "$1"
  nnlm train "$1/config.yaml" --set training.epochs=1
  nnlm eval "$1/run"
  compgen -G 'env/lib/*/site-packages/nnlm/backend/cuda/*.cu' >/dev/null
}

git clone --quiet "$root" source
pip wheel --quiet --no-deps ./source
pip install --quiet nnlm-*.whl
use "from a wheel"
if nnlm export "from a wheel/run" wheel.onnx 2>message; then exit 1; fi
grep -F "pip install 'nnlm[export]'" message
pip install --quiet 'nnlm[export]'
nnlm export "from a wheel/run" wheel.onnx

pip uninstall --quiet --yes nnlm
pip install --quiet "nnlm[export] @ git+file://localhost$work/source"
use "from git"
nnlm export "from git/run" git.onnx
echo "both installs work"
