# Strings of spoken digits: a streaming DFSMN with CTC, on every third frame.
model:
  blocks:
    block:
      - {type: dfsmn, size: 192, projection: 96, order: 10, lookahead: 3, dropout: 0.1}
  layers:
    - {type: specaugment, time_width: 3, frequency_width: 5}
    - {block: block, repeat: 4}
    - {type: linear, size: 192, activation: relu}
    - {type: ctc}
data:
  train: ../data/fsdd/strings.h5
  normalize: mean-variance
  splice: {left: 1, right: 1}
  subsample: 3
training:
  batch_size: 16
  epochs: 12
  validate_epochs: 4
  optimizer: {learning_rate: 3e-3}
