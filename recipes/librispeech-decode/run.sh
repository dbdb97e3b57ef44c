#!/usr/bin/env bash
# Decode LibriSpeech recordings with wav2vec2 and a language model of novels: tune on dev, and report WER on test.
# DATA_FOLDER holds librispeech-ctc/{audio.tar,dev.ref,test.ref} and novels/trigram.arpa.gz, or $NGRAM names another
# n-gram. The archive has a KEY.flac for each line of the references, which are 'KEY lower-case words'.
# Stage 0 needs PyTorch and transformers. It downloads facebook/wav2vec2-base-960h, or loads what $RECOGNIZER names.
# The network is trained on novels/novels.{train,valid}.txt.xz, unless $LM names one.
# Stages: 0 make the posteriors, 1 train the network, 2 decode.
set -euo pipefail
extras=(ngram speech)
# shellcheck source=recipes/common.sh
. "$(dirname "$0")/../common.sh"

speech=$data/librispeech-ctc
ngram=${NGRAM:-$data/novels/trigram.arpa.gz}
lm=${LM:-$out/lm}

if [ "$stage" -le 0 ]; then
  "$python" "$(dirname "$0")/posteriors.py" "${RECOGNIZER:-facebook/wav2vec2-base-960h}" "$speech" "$out/scores"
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
