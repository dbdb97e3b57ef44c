#!/usr/bin/env bash
# Spoken digits: classify single ones with a DFSMN, also for an unseen speaker, and transcribe strings with CTC.
# DATA_FOLDER holds recordings/ or recordings.tar.gz of github.com/Jakobovski/free-spoken-digit-dataset.
# Stages: 0 prepare, 1 train on digits, 2 train without one speaker, 3 train on strings, 4 evaluate.
set -euo pipefail
extras=(speech)
# shellcheck source=recipes/common.sh
. "$(dirname "$0")/../common.sh"

if [ "$stage" -le 0 ]; then
  recordings=$data/recordings
  if [ ! -d "$recordings" ]; then
    mkdir -p "$out"
    tar -xzf "$data/recordings.tar.gz" -C "$out"
    recordings=$out/recordings
  fi
  "$python" "$root/recipes/fsdd/make_lists.py" "$recordings" "$out/data"
  for folder in "$out"/data/*/; do
    folder=${folder%/}
    targets=--labels
    [[ $(basename "$folder") != strings-* ]] || targets=--transcripts
    nnlm prepare audio "$folder/wav.scp" "$targets" "$folder/text" -o "$folder.h5" >&2
  done
fi

train_on() { # config, run, prefix of the corpora
  train "$root/configs/$1" --output "$out/$2" \
    --set "data.train=$out/data/$3train.h5" --set "data.valid=$out/data/$3valid.h5"
}
[ "$stage" -gt 1 ] || train_on fsdd-dfsmn.yaml digits ""
[ "$stage" -gt 2 ] || train_on fsdd-dfsmn.yaml others others-
[ "$stage" -gt 3 ] || train_on fsdd-ctc.yaml strings strings-

nnlm eval "$out/digits" "$out/data/test.h5"
nnlm eval "$out/others" "$out/data/held-out.h5"
nnlm eval "$out/strings" "$out/data/strings-test.h5"
nnlm predict "$out/strings" "$out/data/strings-test/wav.scp" -o "$out/strings/test.txt"
