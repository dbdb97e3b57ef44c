#!/usr/bin/env bash
# Decode LibriSpeech recordings with wav2vec2 and a language model of novels: tune on dev, and report WER on test.
# DATA_FOLDER holds librispeech-ctc/{audio.tar,dev.ref,test.ref} and novels/novels.{train,valid}.txt.xz.
# The archive has a KEY.flac for each line of the references, which are 'KEY lower-case words'.
# Stage 0 needs PyTorch and transformers. It downloads facebook/wav2vec2-base-960h, or loads what $RECOGNIZER names.
# A trigram and a network are trained on the novels, unless $NGRAM and $LM name others.
# Stages: 0 make the posteriors, 1 train the language models, 2 decode.
set -euo pipefail
extras=(speech)
# shellcheck source=recipes/common.sh
. "$(dirname "$0")/../common.sh"

speech=$data/librispeech-ctc
ngram=${NGRAM:-$out/trigram.arpa.gz}
lm=${LM:-$out/lm}

if [ "$stage" -le 0 ]; then
  "$python" "$(dirname "$0")/posteriors.py" "${RECOGNIZER:-facebook/wav2vec2-base-960h}" "$speech" "$out/scores"
fi

if [ "$stage" -le 1 ] && [ -z "${NGRAM:-}" ]; then
  nnlm ngram "$data/novels/novels.train.txt.xz" --order 3 --prune 0 2 3 -o "$ngram" >&2
fi
if [ "$stage" -le 1 ] && [ -z "${LM:-}" ]; then
  train "$root/configs/novels.yaml" --output "$lm" \
    --set "data.train=$data/novels/novels.train.txt.xz" --set "data.valid=$data/novels/novels.valid.txt.xz"
fi

decode() { # a name, then options
  echo "== $1"
  nnlm decode --tokens "$out/scores/tokens.txt" "$out/scores/test.npz" --ref "$speech/test.ref" \
    --tune "$out/scores/dev.npz" --tune-ref "$speech/dev.ref" \
    --output "$out/$1.txt" --ctm "$out/$1.ctm" --frame-shift 20 "${@:2}"
}
decode ngram --ngram "$ngram"
decode both --ngram "$ngram" --lm "$lm"
