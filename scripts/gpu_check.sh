#!/usr/bin/env bash
# gpu_check.sh [PYTEST ARGUMENTS]         on a GPU machine: run the tests on the GPU, then the benchmark
# gpu_check.sh --bundle [PYTHON VERSION]  on a networked machine: fill wheelhouse/ for an offline GPU node
#
# PYTHON chooses the interpreter; the default is .venv's, or else python3.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)}

if [[ ${1:-} == --bundle ]]; then
    # Only what a node set up for PyTorch, CuPy and Numba tends to lack. EXTRA_WHEELS names more.
    read -ra extra <<<"${EXTRA_WHEELS:-}"
    rm -f wheelhouse/*.whl  # two versions of a package would stop the install
    "$python" -m pip download --quiet --dest wheelhouse --only-binary=:all: \
        --python-version "${2:-3.12}" --implementation cp \
        --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 "pydantic>=2.8" "kaldialign>=0.9" \
        "${extra[@]}"
    rm -f wheelhouse/numpy-*.whl  # it would hide the node's own, which its Numba and CuPy fit
    exit
fi

export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
if compgen -G 'wheelhouse/*.whl' >/dev/null; then
    site=$(mktemp -d)  # the node's own environment is left as it is
    trap 'rm -rf "$site"' EXIT
    "$python" -m pip install --quiet --no-index --no-deps --target "$site" wheelhouse/*.whl
    PYTHONPATH=$site:$PYTHONPATH
fi

"$python" -c '
import sys
from nnlm.backend.cuda import open_cuda
from nnlm.errors import InputError
try:
    print(open_cuda(0).description)
except InputError as error:
    sys.exit(str(error))
'
"$python" -m pytest --gpu tests/backend tests/network "$@"
"$python" scripts/benchmark.py --device cuda
