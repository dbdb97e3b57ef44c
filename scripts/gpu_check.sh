#!/usr/bin/env bash
# gpu_check.sh [STAGE...]                 on a GPU machine: run these stages, or all, going on after a failure
# gpu_check.sh --bundle [PYTHON VERSION]  on a networked machine: fill wheelhouse/ for an offline GPU node
#
# The stages, most telling first: rivals, commands, tests, tailored, billion, profile, sanitizer.
# docs/reference/gpu.md explains them.
# PYTHON chooses the interpreter; the default is .venv's, or else python3. BENCHMARK has more benchmark options.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)}

if [[ ${1:-} == --bundle ]]; then
    # Only what a node set up for PyTorch, CuPy and Numba tends to lack. EXTRA_WHEELS names more.
    read -ra extra <<<"${EXTRA_WHEELS:-}"
    rm -f wheelhouse/*.whl  # two versions of a package would stop the install
    "$python" -m pip download --quiet --dest wheelhouse --only-binary=:all: \
        --python-version "${2:-3.12}" --implementation cp \
        --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
        "py3langid>=0.4" "pydantic>=2.9" "rapidfuzz>=3.9" "sentencex>=1.0.32" "unicode-rbnf>=2.4.1" "${extra[@]}"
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

pytest=("$python" -m pytest --gpu --tb=short)
benchmark=("$python" scripts/benchmark.py --device cuda --rounds 3 --seconds 0.4)
read -ra races <<<"${BENCHMARK:-ptb-fast ptb-nce 80k-nce --precision bfloat16 --batch-size 250 --batch-size 2000}"

run_stage() {
    case $1 in
        rivals) TORCHINDUCTOR_COMPILE_THREADS=1 "${benchmark[@]}" "${races[@]}" ;;
        commands) "${pytest[@]}" --numprocesses 2 tests/system/test_on_cuda.py ;;
        tests) "${pytest[@]}" --numprocesses auto --maxprocesses 12 tests/{backend,layers,network,optim,runtime} ;;
        tailored)
            NNLM_CUDA_TAILOR_AFTER=0 "${pytest[@]}" --numprocesses auto --maxprocesses 12 \
                tests/backend/test_fusion.py tests/network/test_steps.py
            ;;
        billion) "${benchmark[@]}" billion-words ;;
        profile) "${benchmark[@]}" profile --precision bfloat16 ;;
        sanitizer)
            if ! command -v compute-sanitizer >/dev/null; then echo "there is no compute-sanitizer" && return; fi
            NNLM_CUDA_GRAPHS=0 compute-sanitizer --error-exitcode 1 "${pytest[@]}" -k float32 tests/backend/test_*_ops.py
            ;;
        *) echo "there is no stage '$1'" >&2 && return 2 ;;
    esac
}

[[ $# -gt 0 ]] || set -- rivals commands tests tailored billion profile sanitizer
failed=()
for stage; do
    echo "== $stage"
    start=$SECONDS
    run_stage "$stage" || failed+=("$stage")
    echo "== $stage took $((SECONDS - start)) s"
done
[[ ${#failed[@]} -eq 0 ]] || { echo "failed: ${failed[*]}" >&2 && exit 1; }
