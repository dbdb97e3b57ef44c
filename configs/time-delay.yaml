# A time-delay network: two layers that each see a few past frames of the one below, and no feedback.
model:
  layers:
    - {name: low, type: linear, size: 16, activation: tanh, from: [input, input@-1, input@-2, input@-3]}
    - {type: linear, size: 16, activation: tanh, from: [low, low@-4, low@-8, low@-12]}
    - {type: mse}
data:
  train: ../data/series/train.h5
  normalize: mean-variance
training:
  batch_size: 1
  chunk_size: 128
  epochs: 100
