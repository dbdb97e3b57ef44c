# The cascaded tanks: a small GRU from pump voltage to water level. It never reads the level, so it runs free.
model:
  layers:
    - {type: gru, size: 8}
    - {type: mse}
data:
  train: ../data/tanks/train.h5
  normalize: mean-variance
training:
  batch_size: 1
  chunk_size: 1024            # the whole record, so the gradient is not truncated
  epochs: 800
  validate_epochs: 100
  optimizer: {learning_rate: 0.02, weight_decay: 0.5}
