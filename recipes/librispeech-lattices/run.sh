#!/usr/bin/env bash
# Decode LibriSpeech recordings with PocketSphinx, and rescore its lattices and their 100 best sentences.
# DATA_FOLDER holds librispeech-ctc/{audio.tar,dev.ref,test.ref} and novels/novels.{train,valid}.txt.xz.
# The language model is trained on those novels, or is the run that $LM names.
# Stages: 0 make lattices, 1 list their best sentences, 2 train, 3 rescore.
set -euo pipefail
# shellcheck source=recipes/common.sh
. "$(dirname "$0")/../common.sh"

recipe=$root/recipes/librispeech-lattices
lm=${LM:-$out/lm}

if [ "$stage" -le 0 ]; then
  packages=$out/packages # PocketSphinx is kept out of nnlm's own environment
  [ -d "$packages/pocketsphinx" ] || "$python" -m pip install --quiet --target "$packages" pocketsphinx==5.1.1 soundfile >&2
  for part in dev test; do
    PYTHONPATH=$packages "$python" "$recipe/make_lattices.py" "$data/librispeech-ctc/audio.tar" \
      "$data/librispeech-ctc/$part.ref" "$out/$part/lattices" >"$out/first-pass.$part.txt"
  done
fi

if [ "$stage" -le 1 ]; then
  for part in dev test; do
    "$python" "$recipe/make_lists.py" "$out/$part/lattices" "$out/$part/lists"
  done
fi

if [ "$stage" -le 2 ] && [ -z "${LM:-}" ]; then
  train "$root/configs/novels.yaml" --output "$lm" \
    --set "data.train=$data/novels/novels.train.txt.xz" --set "data.valid=$data/novels/novels.valid.txt.xz"
fi

rescore() { # a name, lists or lattices, then options
  echo "== $1"
  TIMEFORMAT='  %1R s'
  { time nnlm rescore "$lm" "$out/test/$2" --tune "$out/dev/$2" --output "$out/$1.txt" "${@:3}" 2>&3; } 3>&2 2>&1
}
rescore lists lists
rescore lattices lattices
rescore lists-unnormalized lists --unnormalized
rescore lattices-unnormalized lattices --unnormalized
rescore lattices-wide lattices --unnormalized --max-histories 300
