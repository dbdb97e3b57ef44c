#!/usr/bin/env bash
# Train a forward, a backward and a streamed language model on novels, tune on dev_other, and rescore LibriSpeech's test_other n-best lists.
# DATA_FOLDER holds novels/novels.{train,valid}.txt.xz and librispeech-nbest/{dev_other,test_other}.
# The baseline is a 4-gram of the same text, or the n-gram that $NGRAM names.
# Stages: 0 prepare, 1 train, 2 make the 4-gram, 3 rescore.
set -euo pipefail
# shellcheck source=recipes/common.sh
. "$(dirname "$0")/../common.sh"

valid=$data/novels/novels.valid.txt.xz
ngram=${NGRAM:-$out/4gram.arpa}

if [ "$stage" -le 0 ]; then
  nnlm prepare text "$data/novels/novels.train.txt.xz" -o "$out/data/train.h5" >&2
  nnlm prepare text "$valid" -o "$out/data/valid.h5" >&2
fi

if [ "$stage" -le 1 ]; then
  corpora=(--set "data.train=$out/data/train.h5" --set "data.valid=$out/data/valid.h5")
  train "$root/configs/novels.yaml" --output "$out/lm" "${corpora[@]}"
  train "$root/configs/novels.yaml" --output "$out/backward" "${corpora[@]}" --set data.reverse=true
  train "$root/configs/novels-context.yaml" --output "$out/streamed" "${corpora[@]}"
fi

if [ "$stage" -le 2 ] && [ -z "${NGRAM:-}" ]; then
  nnlm ngram "$out/data/train.h5" -o "$ngram" >&2
fi

rescore() { # a name, a model, then options
  echo "== $1"
  nnlm rescore "$2" "$data/librispeech-nbest/test_other" --tune "$data/librispeech-nbest/dev_other" \
    --output "$out/$1.txt" "${@:3}"
}
rescore normalized "$out/lm"
rescore unnormalized "$out/lm" --unnormalized
rescore both-ways "$out/lm" --unnormalized --also "$out/backward"
rescore context "$out/lm" --unnormalized --also "$out/backward" --context
rescore streamed "$out/streamed" --unnormalized --context
rescore interpolated "$out/lm" --ngram "$ngram" --ngram-fit "$valid"
rescore 4gram "$ngram"
"$python" "$(dirname "$0")/compare.py" "$data/librispeech-nbest/test_other/ref" \
  "$out"/{4gram,unnormalized,both-ways,context,streamed}.txt
