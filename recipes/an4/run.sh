#!/usr/bin/env bash
# Train a streaming recognizer and a language model on AN4, decode its test set, and export for sherpa-onnx.
# DATA_FOLDER holds an4.tar, with the folders an4/etc and an4/wav of github.com/cmusphinx/an4.
# --model NAME names the run, for a second one with other options: --model seed1 DATA -- --set training.seed=1
# Stages: 0 prepare, 1 train the language model, 2 train the recognizer, 3 decode, 4 export.
set -euo pipefail
extras=(export speech)
model=dfsmn
# shellcheck source=recipes/common.sh
. "$(dirname "$0")/../common.sh"
here=$root/recipes/an4
run=$out/$model

if [ "$stage" -le 0 ]; then
  mkdir -p "$out"
  tar -xf "$data/an4.tar" -C "$out"
  "$python" "$here/make_lists.py" "$out/an4" "$out/data"
  for split in train valid; do
    # These are the features that sherpa-onnx computes.
    nnlm prepare audio "$out/data/$split" --transcripts "$out/data/$split/text" --units chars --keep-audio \
      --high-frequency -400 --no-snip-edges -o "$out/data/$split.h5" >&2
  done
fi

if [ "$stage" -le 1 ]; then
  nnlm train "$here/lm.yaml" --output "$out/lm" --set "data.train=$out/data/train/sentences" \
    --set "data.valid=$out/data/valid/sentences"
fi

if [ "$stage" -le 2 ]; then
  # One thread, which leaves a core for augmentation.
  train "$here/dfsmn.yaml" --output "$run" --threads 1 --set "data.train=$out/data/train.h5" \
    --set "data.valid=$out/data/valid.h5"
fi

if [ "$stage" -le 3 ]; then
  for split in valid test; do
    nnlm decode "$run" "$out/data/$split" --ref "$out/data/$split/text" --lm "$out/lm" \
      --words "$out/data/train/words" --margin 25 --tune "$out/data/valid" --tune-ref "$out/data/valid/text"
  done
fi

nnlm export "$run" "$run.onnx" --format sherpa-ctc
nnlm export "$run" "$run.int8.onnx" --format sherpa-ctc --int8
if "$python" -c 'import sherpa_onnx' 2>/dev/null; then
  "$python" "$here/sherpa_wer.py" "$out/data/test" "$run.onnx" "$run.int8.onnx"
fi
