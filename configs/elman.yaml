# An Elman network, wired from a linear layer and a delay. {type: rnn, size: 16} is the same, fused.
model:
  layers:
    - {name: h, type: linear, size: 16, activation: tanh, from: [input, h@-1]}
    - {type: mse}
data:
  train: ../data/series/train.h5
  normalize: mean-variance
training:
  batch_size: 1
  chunk_size: 128
  epochs: 100
