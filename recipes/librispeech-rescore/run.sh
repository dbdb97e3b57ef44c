#!/usr/bin/env bash
# Train a forward, a backward and a streamed language model on novels, tune on dev_other, and rescore LibriSpeech's test_other n-best lists.
# DATA_FOLDER holds novels/novels.{train,valid}.txt.xz and librispeech-nbest/{dev_other,test_other}.
# The baseline is a 4-gram of the same text, or the n-gram that $NGRAM names.
# Stage 4 needs PyTorch and transformers. It downloads distilbert/distilgpt2, or loads what $OUTSIDE_LM names.
# Stages: 0 prepare, 1 train, 2 make the 4-gram, 3 rescore, 4 add an outside model's scores, 5 rescore with those.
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

rescore() { # a name, then a model if there is one, and options
  echo "== $1"
  nnlm rescore "${@:2}" "$lists/test_other" --tune "$lists/dev_other" --output "$out/$1.txt"
}
compare() {
  "$python" "$root/recipes/compare.py" "$lists/test_other/ref" "$@"
}

lists=$data/librispeech-nbest
if [ "$stage" -le 3 ]; then
  rescore normalized "$out/lm"
  rescore unnormalized "$out/lm" --unnormalized
  rescore both-ways "$out/lm" --unnormalized --also "$out/backward"
  rescore context "$out/lm" --unnormalized --also "$out/backward" --context
  rescore streamed "$out/streamed" --unnormalized --context
  rescore interpolated "$out/lm" --ngram "$ngram" --ngram-fit "$valid"
  rescore 4gram "$ngram"
  compare "$out"/{4gram,unnormalized,both-ways,context,streamed}.txt
fi

# A further cost has to lie beside the others, so these stages work on a copy of the lists.
lists=$out/lists
if [ "$stage" -le 4 ]; then
  for set in dev_other test_other; do
    mkdir -p "$lists/$set"
    cp -fL "$data/librispeech-nbest/$set"/{text,ac_cost,ref}* "$lists/$set"
    "$python" "$(dirname "$0")/outside_scores.py" "${OUTSIDE_LM:-distilbert/distilgpt2}" \
      "$lists/$set" "$lists/$set/outside_cost"
  done
fi

rescore outside
rescore together "$out/streamed" --unnormalized --context
compare "$out"/{outside,together}.txt
