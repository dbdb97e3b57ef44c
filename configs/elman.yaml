# An Elman network, wired from a linear layer and a delay, and trained online: an RTRL update at every frame.
model:
  layers:
    - {name: h, type: linear, size: 8, activation: tanh, from: [input, h@-1]}
    - {type: mse}
data:
  train: ../data/series/train.h5
  normalize: mean-variance
training:
  gradient: rtrl
  batch_size: 1
  chunk_size: 1
  epochs: 30
  log_every: 5000
  checkpoint_every: null
  optimizer: {learning_rate: 1e-3, weight_decay: 0}
