#!/usr/bin/env bash
# Convert FireRedVAD's two voice activity detectors, check them against their ONNX files, and fine-tune one.
# DATA_FOLDER holds fireredvad/{cmvn.ark,fireredvad_vad.onnx,fireredvad_stream_vad.onnx}, and archives of Opus files:
# read-speech.tar (LibriSpeech, as read-speech/SPEAKER/...) and noise.tar (ESC-10, as noise/CLASS/FOLD-...).
# --model is the one to fine-tune: streaming (the default) or offline.
# Stages: 0 convert, 1 split the data, 2 compare with onnxruntime, 3 label, 4 fine-tune, 5 evaluate.
set -euo pipefail
extras=(export speech)
model=streaming
# shellcheck source=recipes/common.sh
. "$(dirname "$0")/../common.sh"
here=$root/recipes/fireredvad
theirs=$data/fireredvad
if [[ $model != streaming && $model != offline ]]; then usage >&2 && exit 2; fi

network() {
  if [ "$1" = offline ]; then echo "$theirs/fireredvad_vad.onnx"; else echo "$theirs/fireredvad_stream_vad.onnx"; fi
}
prepare() {
  nnlm prepare audio "$@" --sample-rate 16000 --mel-bins 80 >&2
}

if [ "$stage" -le 0 ]; then
  mkdir -p "$out"
  for name in offline streaming; do
    "$python" "$here/convert.py" "$(network $name)" "$theirs/cmvn.ark" "$here/$name.yaml" "$out/$name.h5"
  done
fi

if [ "$stage" -le 1 ]; then
  for archive in read-speech noise; do tar -xf "$data/$archive.tar" -C "$out"; done
  rm -rf "${out:?}/data" # files of another split would leak into this one
  "$python" "$here/make_data.py" "$out/read-speech" "$out/noise" "$out/data"
fi

if [ "$stage" -le 2 ]; then
  prepare "$out/data/clean/test" -o "$out/data/check.h5"
  for name in offline streaming; do
    "$python" "$here/compare.py" "$(network $name)" "$theirs/cmvn.ark" "$out/$name.h5" "$out/data/check.h5"
  done
fi

# The regions are model-labelled: they are what the offline model finds before noise is added.
if [ "$stage" -le 3 ]; then
  for split in train valid test; do
    nnlm detect "$out/offline.h5" "$out/data/clean/$split" -o "$out/data/$split.regions"
  done
  prepare "$out/data/clean/train" --regions "$out/data/train.regions" --keep-audio -o "$out/data/train.h5"
  prepare "$out/data/noisy/valid" --regions "$out/data/valid.regions" -o "$out/data/valid.h5"
fi

if [ "$stage" -le 4 ]; then
  train "$here/finetune.yaml" --output "$out/$model-tuned" --set "init_from=$out/$model.safetensors" \
    --set "data.train=$out/data/train.h5" --set "data.valid=$out/data/valid.h5" \
    --set "data.augment.noise.path=$out/data/noise"
fi

for name in "$model.h5" "$model-tuned"; do
  for condition in clean noisy; do
    echo "== $name, $condition"
    nnlm detect "$out/$name" "$out/data/$condition/test" --references "$out/data/test.regions" \
      -o "$out/${name%.h5}.$condition.regions"
  done
done
