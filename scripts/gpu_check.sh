#!/usr/bin/env bash
# gpu_check.sh [STAGE...]                 on a GPU machine: run these stages, or all, going on after a failure
# gpu_check.sh --bundle [PYTHON VERSION]  on a networked machine: fill wheelhouse/ for an offline GPU node
#
# The stages, most telling first: rivals, commands, tests, tailored, billion, profile, nccl, sanitizer.
# The last output is a table of their results. docs/reference/gpu.md explains them, and these variables:
#   TIME_LIMIT  seconds after which the stages are stopped
#   RESULTS     a folder that keeps the results, so that several runs fill one table
#   BENCHMARK   the workloads and options of `rivals`
#   PYTHON      the interpreter; by default .venv's, or else python3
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

all_stages=(rivals commands tests tailored billion profile nccl sanitizer)
[[ $# -gt 0 ]] || set -- "${all_stages[@]}"
for stage; do
    [[ " ${all_stages[*]} " == *" $stage "* ]] || { echo "there is no stage '$stage'" >&2 && exit 2; }
done
[[ ${TIME_LIMIT:-0} =~ ^(0|[1-9][0-9]*)$ ]] || { echo "TIME_LIMIT must be a whole number of seconds" >&2 && exit 2; }

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
if compgen -G 'wheelhouse/*.whl' >/dev/null; then  # the node's own environment is left as it is
    "$python" -m pip install --quiet --no-index --no-deps --target "$scratch/site" wheelhouse/*.whl
    PYTHONPATH=$scratch/site:$PYTHONPATH
fi

card=$("$python" -c '
import sys
from nnlm.backend.cuda import open_cuda
from nnlm.errors import InputError
try:
    print(open_cuda(0).description.removeprefix("cuda:0, "))
except InputError as error:
    sys.exit(str(error))
')
results=${RESULTS:-$scratch}
mkdir -p "$results"
for stage; do
    echo "not run" >"$results/$stage.outcome"
done
trap '"$python" scripts/bench/tables.py "$card" "$results" "${all_stages[@]}"; rm -rf "$scratch"' EXIT

out_of_time() { [[ -n ${TIME_LIMIT:-} && $SECONDS -ge $TIME_LIMIT ]]; }

limited() {
    if [[ -z ${TIME_LIMIT:-} ]]; then
        "$@"
    else  # this ends the command's own processes too
        timeout --signal KILL $((TIME_LIMIT > SECONDS ? TIME_LIMIT - SECONDS : 1)) "$@"
    fi
}

pytest=("$python" -m pytest --gpu --tb=short)
parallel=(--numprocesses auto --maxprocesses 12)
benchmark=("$python" scripts/benchmark.py --device cuda --rounds 3 --seconds 0.4)
read -ra races <<<"${BENCHMARK:-ptb-fast ptb-nce 80k-nce --precision bfloat16 --batch-size 2000 --batch-size 250}"
nccl="collectives_of_one_rank or one_rank_exchanges"  # apart from the other tests, since NCCL can hang

run_stage() {
    case $1 in
        rivals)
            TORCHINDUCTOR_COMPILE_THREADS=1 limited "${benchmark[@]}" --tailored --patience 200 \
                --record "$results/races.jsonl" "${races[@]}"
            ;;
        commands) limited "${pytest[@]}" --numprocesses 2 tests/system/test_on_cuda.py ;;
        tests) limited "${pytest[@]}" "${parallel[@]}" -k "not ($nccl)" tests/{backend,layers,network,optim,runtime} ;;
        tailored)
            NNLM_CUDA_TAILOR_AFTER=0 limited "${pytest[@]}" "${parallel[@]}" \
                tests/backend/test_fusion.py tests/network/test_steps.py
            ;;
        billion) limited "${benchmark[@]}" billion-words ;;
        profile) limited "${benchmark[@]}" profile --precision bfloat16 ;;
        nccl) limited "${pytest[@]}" -k "$nccl" tests/backend/test_cuda_{launch,programs}.py ;;
        sanitizer)
            NNLM_CUDA_GRAPHS=0 limited compute-sanitizer --error-exitcode 1 "${pytest[@]}" -k float32 \
                tests/backend/test_*_ops.py
            ;;
    esac
}

status=0
for stage; do
    if out_of_time; then status=1 && break; fi
    echo "== $stage"
    start=$SECONDS
    echo "unfinished" >"$results/$stage.outcome"
    if [[ $stage == sanitizer ]] && ! command -v compute-sanitizer >/dev/null; then
        outcome="not installed"
    elif run_stage "$stage" 2>&1 | tee "$results/$stage.log"; then
        outcome=passed
    else
        outcome=$(out_of_time && echo "ran out of time" || echo failed) status=1
    fi
    echo "$outcome" >"$results/$stage.outcome"
    echo "== $stage: $outcome, after $((SECONDS - start)) s"
done
exit $status
