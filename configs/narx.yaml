# A NARX network, which predicts the next output from past inputs and true past outputs.
# It forecasts with `--closed-loop`.
model:
  warmup: 3
  layers:
    - type: linear
      size: 10
      activation: tanh
      from: [features, features@-1, features@-2, targets@-1, targets@-2, targets@-3]
    - {type: mse}
data:
  train: ../data/series/train.h5
  normalize: mean-variance
training:
  batch_size: 1
  chunk_size: 1024
  accumulate: epoch
  epochs: 300
  validate_epochs: 20
  optimizer: rprop
  schedule: constant
