# The cascaded tanks, learned online: RTRL, with an update at every frame.
model:
  layers:
    - {type: gru, size: 4}
    - {type: mse}
data:
  train: ../data/tanks/train.h5
  normalize: mean-variance
training:
  gradient: rtrl
  batch_size: 1
  chunk_size: 1
  epochs: 60
  log_every: 10000
  checkpoint_every: null
  optimizer: {type: sgd, learning_rate: 0.002}
  clip: none
  schedule: {decay_fraction: 1}
