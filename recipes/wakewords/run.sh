#!/usr/bin/env bash
# Train one spotter for six wake words. Count its misses in noise, and its false alarms in read speech.
# DATA_FOLDER holds archives of Opus files: wakewords.tar (Picovoice's wake-word benchmark, as wakewords/WORD/...),
# read-speech.tar (LibriSpeech, as read-speech/SPEAKER/...) and noise.tar (ESC-10, as noise/CLASS/FOLD-...).
# It also holds more voices to train against: an4.tar, as for recipes/an4/run.sh, and librispeech-ctc/audio.tar,
# as for recipes/librispeech-decode/run.sh.
# Stages: 0 prepare, 1 train, 2 set the threshold on the validation set, and test.
set -euo pipefail
extras=(openwakeword plot)
# shellcheck source=recipes/common.sh
. "$(dirname "$0")/../common.sh"
here=$root/recipes/wakewords

if [ "$stage" -le 0 ]; then
  mkdir -p "$out/more-speech"
  for archive in wakewords read-speech noise; do tar -xf "$data/$archive.tar" -C "$out"; done
  for archive in an4 librispeech-ctc/audio; do tar -xf "$data/$archive.tar" -C "$out/more-speech"; done
  rm -rf "${out:?}/data" # files of another split would leak into this one
  "$python" "$here/make_data.py" "$out/wakewords" "$out/read-speech" "$out/more-speech" "$out/noise" "$out/data"
  prepare=(nnlm prepare audio --encoder openwakeword)
  for part in words speech; do
    "${prepare[@]}" "$out/data/train/$part" --labels "$out/data/train-$part.labels" --keep-audio \
      -o "$out/data/$part.h5" >&2
  done
  "${prepare[@]}" "$out/data/valid" --labels "$out/data/valid.labels" -o "$out/data/valid.h5" >&2
fi

if [ "$stage" -le 1 ]; then
  # One thread, which leaves a core for augmentation.
  train "$here/dfsmn.yaml" --output "$out/dfsmn" --threads 1 --set "data.valid=$out/data/valid.h5" \
    --set "data.train.0.path=$out/data/words.h5" --set "data.train.1.path=$out/data/speech.h5" \
    --set "data.augment.noise.path=$out/data/noise"
fi

nnlm detect "$out/dfsmn" "$out/data/valid.h5" --labels "$out/data/valid.labels" --json >"$out/valid.json"
# Of the thresholds with at most one false alarm an hour, take the highest with the fewest misses.
threshold=$("$python" -c '
import json, sys
points = [point for point in json.load(sys.stdin)["curve"] if point["false_alarms_per_hour"] <= 1]
if not points:
    sys.exit("Every threshold gives more than one false alarm an hour in validation")
print(min(reversed(points), key=lambda point: point["misses"])["threshold"])
' <"$out/valid.json")
echo "$threshold" >"$out/threshold"

detect=(nnlm detect "$out/dfsmn" "$out/data/test" --threshold "$threshold" --labels "$out/data/test.labels")
echo "== test, at the validation set's threshold of $threshold"
"${detect[@]}" -o "$out/test.events"
"${detect[@]}" --json >"$out/test.json"
nnlm plot "$out/valid.json" "$out/test.json" -o "$out/misses.png"
