#!/usr/bin/env bash
# Train a wake word from a typed PHRASE, and write it as a .tflite file for openWakeWord and Home Assistant.
# It needs espeak-ng, and uses flite if that is installed. What DATA_FOLDER lacks is fetched from public sources.
#   --language CODE   as in `espeak-ng --voices`; the default is en-us
#   --recordings DIR  your own recordings of the phrase, one in each file
#   --negatives DIR   your own recordings without it, of any length
#   --cache DIR       for downloads, and all else that other phrases reuse; the default is ~/.cache/nnlm/phrase
# Stages: 0 synthesize, 1 train, 2 train again with the false alarms, 3 set the threshold and export.
set -euo pipefail
extras=(phrase)
synopsis="[--language CODE] [--recordings DIR] [--negatives DIR] [--cache DIR] PHRASE [DATA_FOLDER]"
language=en-us
cache=${XDG_CACHE_HOME:-$HOME/.cache}/nnlm/phrase
own=() common=()
while [ $# -gt 0 ] && [ "$1" != -- ]; do
  case $1:${2:-} in
    --language: | --cache: | --recordings: | --negatives:) echo "$1 needs a value" >&2 && exit 2 ;;
    --language:*) language=$2 && shift ;;
    --cache:*) cache=$2 && shift ;;
    --recordings:* | --negatives:*) own+=("$1=$2") && shift ;;
    --stage:* | --output:*) common+=("$1" "${2:-}") && shift $(($# > 1)) ;;
    *) if [[ $1 == -* || -n ${phrase+given} ]]; then common+=("$1"); else phrase=$1; fi ;;
  esac
  shift
done
set -- ${common[@]+"${common[@]}"} "$@"
# shellcheck source=recipes/common.sh
. "$(dirname "$0")/../common.sh"
if [ -z "${phrase+given}" ]; then usage >&2 && exit 2; fi
here=$root/recipes/phrase
make_data=("$python" "$here/make_data.py")

label=$("${make_data[@]}" label "--phrase=$phrase" "--language=$language")
out=$out/$label
if [ -e "$out" ] && [ ! -e "$out/phrase.txt" ]; then
  echo "$out exists, and is not this recipe's. Choose another --output" >&2 && exit 2
fi
mkdir -p "$out"
printf '%s\n' "$phrase" >"$out/phrase.txt"

# JSON is YAML too, whatever the paths hold.
train_on() {
  local run=$out/$1 corpora
  shift
  corpora=$("$python" -c 'import json, sys
pairs = zip(sys.argv[1::2], sys.argv[2::2])
print(json.dumps([{"path": path, "weight": float(weight)} for path, weight in pairs], ensure_ascii=False))' "$@")
  rm -rf "${run:?}" # it learned from clips that have been replaced
  train "$here/fsmn.yaml" --output "$run" --threads 1 --set "data.train=$corpora" >&2
}
clips=("$out/data/phrase.h5" 1 "$out/data/near-misses.h5" 0.3 "$out/data/shared/negatives.h5" 1)

if [ "$stage" -le 0 ]; then
  "${make_data[@]}" clips "--phrase=$phrase" "--language=$language" "--data=${data:-$cache}" "--cache=$cache" \
    "--output=$out/data" ${own[@]+"${own[@]}"}
fi

if [ "$stage" -le 1 ]; then
  train_on first "${clips[@]}"
fi

if [ "$stage" -le 2 ]; then
  reports=()
  for corpus in "$out/data/shared/train.h5" "$out/data/own-negatives.h5"; do
    [ -e "$corpus" ] || continue
    reports+=("$out/first/$(basename "$corpus" .h5).json")
    nnlm detect "$out/first" "$corpus" --threshold 0.05 --json >"${reports[${#reports[@]} - 1]}"
    clips+=("$corpus" 0.5)
  done
  "${make_data[@]}" false-alarms "--output=$out/data" "${reports[@]}"
  train_on fsmn "${clips[@]}" "$out/data/false-alarms.h5" 1
fi

nnlm detect "$out/fsmn" "$out/data/shared/threshold.h5" --threshold 0.02 --min-gap 1 --json >"$out/held-out.json"
threshold=$("${make_data[@]}" threshold "--report=$out/held-out.json")
nnlm export "$out/fsmn" "$out/$label.tflite" --format openwakeword --threshold "$threshold" >&2
echo "$threshold" >"$out/threshold"
echo "$out/$label.tflite"
