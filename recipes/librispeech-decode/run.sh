#!/usr/bin/env bash
# Decode LibriSpeech recordings with wav2vec2 and a language model of novels: tune on dev, and report WER on test.
# DATA_FOLDER holds librispeech-ctc/{audio.tar,dev.ref,test.ref} and novels/novels.{train,valid}.txt.xz.
# That archive has a KEY.flac for each line of the references, which are 'KEY lower-case words'.
# A second, larger set is mixed from read-speech.tar (LibriSpeech's folders) and noise.tar (.opus clips).
# Stage 1 needs PyTorch and transformers. It downloads facebook/wav2vec2-base-960h, or loads what $RECOGNIZER names.
# A trigram and a network are trained on the novels, unless $NGRAM and $LM name others.
# Stages: 0 gather the sets, 1 make the posteriors, 2 train the language models, 3 decode.
set -euo pipefail
extras=(speech)
# shellcheck source=recipes/common.sh
. "$(dirname "$0")/../common.sh"

here=$(dirname "$0")
ngram=${NGRAM:-$out/trigram.arpa.gz}
lm=${LM:-$out/lm/run}

if [ "$stage" -le 0 ]; then
  mkdir -p "$out/small"
  cp -fL "$data/librispeech-ctc"/{audio.tar,dev.ref,test.ref} "$out/small"
  for archive in read-speech noise; do tar -xf "$data/$archive.tar" -C "$out"; done
  "$python" "$here/make_noisy.py" "$out/read-speech" "$out/noise" "$out/noisy"
fi

if [ "$stage" -le 1 ]; then
  for set in small noisy; do
    "$python" "$here/posteriors.py" "${RECOGNIZER:-facebook/wav2vec2-base-960h}" "$out/$set" "$out/$set"
  done
fi

if [ "$stage" -le 2 ] && [ -z "${NGRAM:-}" ]; then
  nnlm ngram "$data/novels/novels.train.txt.xz" --order 3 --prune 0 2 3 -o "$ngram" >&2
fi
if [ "$stage" -le 2 ] && [ -z "${LM:-}" ]; then
  [ -f "$out/lm/config.yaml" ] || nnlm init "$out/lm" --minutes 7.8 \
    --text "$data/novels/novels.train.txt.xz" --valid "$data/novels/novels.valid.txt.xz" >&2
  train "$out/lm/config.yaml"
fi

decode() { # a name, then options
  echo "== $set, $1"
  nnlm decode --tokens "$out/$set/tokens.txt" "$out/$set/test.npz" --ref "$out/$set/test.ref" \
    --tune "$out/$set/dev.npz" --tune-ref "$out/$set/dev.ref" --output "$out/$set/$1.txt" "${@:2}"
}
for set in small noisy; do
  decode trigram --ngram "$ngram" --ctm "$out/$set/trigram.ctm"
  decode network --lm "$lm" --unnormalized --context
  "$python" "$root/recipes/compare.py" "$out/$set/test.ref" "$out/$set"/{trigram,network}.txt
done
