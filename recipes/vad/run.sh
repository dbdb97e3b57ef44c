#!/usr/bin/env bash
# Train a small voice activity detector, and measure it on other speakers in other noise.
# DATA_FOLDER is as for recipes/fireredvad/run.sh, whose offline model labels the speech.
# With silero-vad installed (pip install --no-deps silero-vad), the last stage compares with that.
# Stages: 0 split the data, 1 label, 2 train, 3 evaluate.
set -euo pipefail
extras=(export speech)
# shellcheck source=recipes/common.sh
. "$(dirname "$0")/../common.sh"
here=$root/recipes/vad

prepare() {
  nnlm prepare audio "$@" --frame-length 32 --frame-shift 32 --window hamming >&2
}

if [ "$stage" -le 0 ]; then
  mkdir -p "$out"
  for archive in read-speech noise; do tar -xf "$data/$archive.tar" -C "$out"; done
  rm -rf "${out:?}/data" # files of another split would leak into this one
  "$python" "$here/make_data.py" "$out/read-speech" "$out/noise" "$out/data"
fi

# The regions are model-labelled: they are what FireRedVAD finds before noise is added.
if [ "$stage" -le 1 ]; then
  "$python" "$root/recipes/fireredvad/convert.py" "$data/fireredvad/fireredvad_vad.onnx" \
    "$data/fireredvad/cmvn.ark" "$root/recipes/fireredvad/offline.yaml" "$out/labeller.h5"
  for split in train valid test; do
    nnlm detect "$out/labeller.h5" "$out/data/clean/$split" -o "$out/data/$split.regions"
  done
  prepare "$out/data/clean/train" --regions "$out/data/train.regions" --allow-unmarked --keep-audio \
    -o "$out/data/train.h5"
  prepare "$out/data/0dB/valid" --regions "$out/data/valid.regions" --allow-unmarked -o "$out/data/valid.h5"
fi

if [ "$stage" -le 2 ]; then
  # One thread, which leaves a core for augmentation.
  train "$here/dfsmn.yaml" --output "$out/dfsmn" --threads 1 --set "data.train=$out/data/train.h5" \
    --set "data.valid=$out/data/valid.h5" --set "data.augment.noise.path=$out/data/noise"
fi

for condition in clean 10dB 0dB; do
  echo "== $condition"
  nnlm detect "$out/dfsmn" "$out/data/$condition/test" --references "$out/data/test.regions" \
    --allow-unmarked -o "$out/$condition.regions"
done
if "$python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("silero_vad"))'; then
  "$python" "$here/compare.py" "$out/dfsmn" "$out/data" test
fi
