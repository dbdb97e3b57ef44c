# shellcheck shell=bash disable=SC2034,SC2154
# What every recipe starts with. It sets $root, $data, $out, $stage and $python, and defines `train`.
# First, a recipe names any extras that it needs in the array $extras. One with a choice of models sets $model.
# One with arguments of its own takes them out first, and shows them in $synopsis.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
out=exp/$(basename "$(cd "$(dirname "$0")" && pwd)")
stage=0
data=
train_options=()

usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
  echo "Usage: $0 [--stage N] [--output DIR]${model:+ [--model NAME]} ${synopsis:-DATA_FOLDER} [-- OPTIONS FOR nnlm train]"
}

while [ $# -gt 0 ]; do
  case $1 in
    --stage) stage=${2:?--stage needs a number} && shift ;;
    --output) out=${2:?--output needs a folder} && shift ;;
    --model) if [ -z "${model:-}" ]; then usage >&2 && exit 2; fi && model=${2:?--model needs a name} && shift ;;
    -h | --help) usage && exit 0 ;;
    --) shift && train_options=("$@") && break ;;
    *)
      if [[ $1 == -* ]]; then echo "There is no option $1" >&2 && usage >&2 && exit 2; fi
      if [ -n "$data" ]; then echo "Both $data and $1 stand where the data folder should" >&2 && usage >&2 && exit 2; fi
      data=$1
      ;;
  esac
  shift
done
if { [ ! -d "$data" ] && [[ -n $data || ${synopsis:-} != *"[DATA_FOLDER]" ]]; } || [[ ! $stage =~ ^[0-9]+$ ]]; then
  [ -z "$data" ] || [ -d "$data" ] || echo "$data is not a folder" >&2
  usage >&2
  exit 2
fi

# Use the nnlm on the PATH, or else install this checkout into its own environment.
if ! command -v nnlm >/dev/null; then
  "$root/scripts/setup.sh" ${extras[@]+"${extras[@]}"} >&2
  PATH=$root/.venv/bin:$PATH
fi
python=$(dirname "$(command -v nnlm)")/python
[ -x "$python" ] || python=python3
export PYTHONPATH=$root/recipes${PYTHONPATH:+:$PYTHONPATH} # for mixing.py

train() {
  nnlm train "$@" ${train_options[@]+"${train_options[@]}"}
}
