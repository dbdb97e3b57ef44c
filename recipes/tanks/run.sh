#!/usr/bin/env bash
# Identify the cascaded tanks from five seeds, and once online with RTRL; give the free-run test RMSE in volts.
# DATA_FOLDER holds cascaded_tanks.csv (Schoukens et al., nonlinearbenchmark.org): uEst, yEst, uVal, yVal.
# Stages: 0 prepare, 1 train, 2 train online, 3 evaluate and plot.
set -euo pipefail
extras=(plot)
# shellcheck source=recipes/common.sh
. "$(dirname "$0")/../common.sh"

if [ "$stage" -le 0 ]; then
  nnlm prepare table "$data/cascaded_tanks.csv" --features uEst --targets yEst -o "$out/train.h5" >&2
  nnlm prepare table "$data/cascaded_tanks.csv" --features uVal --targets yVal -o "$out/test.h5" >&2
fi

if [ "$stage" -le 1 ]; then
  for seed in 0 1 2 3 4; do
    train "$root/configs/tanks.yaml" --output "$out/seed$seed" \
      --set "data.train=$out/train.h5" --set "training.seed=$seed"
  done
fi

if [ "$stage" -le 2 ]; then
  train "$root/configs/tanks-online.yaml" --output "$out/online" --set "data.train=$out/train.h5"
fi

"$python" "$root/recipes/tanks/report.py" "$out"
