#!/usr/bin/env bash
# Transcribe LibriSpeech recordings with Whisper, and rescore its lists with models of novels: tune on dev, and report WER on test.
# DATA_FOLDER holds librispeech-ctc/{audio.tar,dev.ref,test.ref} and novels/novels.{train,valid}.txt.xz.
# The archive has a KEY.flac for each line of the references, which are 'KEY words'.
# Stage 0 needs PyTorch and transformers. It downloads openai/whisper-tiny, or loads what $RECOGNIZER names.
# A trigram and a network are trained on the novels, unless $NGRAM and $LM name others.
# Stages: 0 make the lists, 1 train the language models, 2 rescore.
set -euo pipefail
extras=(speech)
# shellcheck source=recipes/common.sh
. "$(dirname "$0")/../common.sh"

ngram=${NGRAM:-$out/trigram.arpa.gz}
lm=${LM:-$out/lm}

if [ "$stage" -le 0 ]; then
  "$python" "$(dirname "$0")/make_lists.py" "${RECOGNIZER:-openai/whisper-tiny}" "$data/librispeech-ctc" "$out/lists"
fi

if [ "$stage" -le 1 ] && [ -z "${NGRAM:-}" ]; then
  nnlm ngram "$data/novels/novels.train.txt.xz" --order 3 --prune 0 2 3 -o "$ngram" >&2
fi
if [ "$stage" -le 1 ] && [ -z "${LM:-}" ]; then
  train "$root/configs/novels-context.yaml" --output "$lm" \
    --set "data.train=$data/novels/novels.train.txt.xz" --set "data.valid=$data/novels/novels.valid.txt.xz"
fi

rescore() { # a name, a model, then options
  echo "== $1"
  nnlm rescore "$2" "$out/lists/test.jsonl" --tune "$out/lists/dev.jsonl" \
    --output "$out/$1.txt" --nbest "$out/$1.jsonl" "${@:3}"
}
rescore ngram "$ngram"
rescore network "$lm"
rescore context "$lm" --context
