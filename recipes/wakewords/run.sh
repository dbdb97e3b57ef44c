#!/usr/bin/env bash
# Train one spotter for six wake words. Count its misses in noise, and its false alarms in read speech.
# DATA_FOLDER holds archives of Opus files: wakewords.tar (Picovoice's wake-word benchmark, as wakewords/WORD/...),
# read-speech.tar (LibriSpeech, as read-speech/SPEAKER/...) and noise.tar (ESC-10, as noise/CLASS/FOLD-...).
# It also holds more voices to train against: an4.tar, as for recipes/an4/run.sh, and librispeech-ctc/audio.tar,
# as for recipes/librispeech-decode/run.sh.
# Stages: 0 prepare, 1 train, 2 evaluate.
set -euo pipefail
extras=(plot speech)
# shellcheck source=recipes/common.sh
. "$(dirname "$0")/../common.sh"
here=$root/recipes/wakewords
threshold=0.86 # set on the validation set

if [ "$stage" -le 0 ]; then
  mkdir -p "$out/more-speech"
  for archive in wakewords read-speech noise; do tar -xf "$data/$archive.tar" -C "$out"; done
  for archive in an4 librispeech-ctc/audio; do tar -xf "$data/$archive.tar" -C "$out/more-speech"; done
  rm -rf "${out:?}/data" # files of another split would leak into this one
  "$python" "$here/make_data.py" "$out/wakewords" "$out/read-speech" "$out/more-speech" "$out/noise" "$out/data"
  for split in train valid; do
    nnlm prepare audio "$out/data/$split" --labels "$out/data/$split.labels" --keep-audio \
      --frame-length 32 --frame-shift 20 -o "$out/data/$split.h5" >&2
  done
fi

if [ "$stage" -le 1 ]; then
  # One thread, which leaves a core for augmentation.
  train "$here/dfsmn.yaml" --output "$out/dfsmn" --threads 1 --set "data.train=$out/data/train.h5" \
    --set "data.valid=$out/data/valid.h5" --set "data.augment.noise.path=$out/data/noise"
fi

for split in valid test; do
  detect=(nnlm detect "$out/dfsmn" --threshold "$threshold" --labels "$out/data/$split.labels")
  for part in words speech; do
    echo "== $split, $part"
    "${detect[@]}" "$out/data/$split/$part" -o "$out/$split.$part.events"
  done
  "${detect[@]}" "$out/data/$split" --json >"$out/$split.json"
done
nnlm plot "$out/valid.json" "$out/test.json" -o "$out/misses.png"
