# Spoken digits: a DFSMN that labels every frame with its utterance's digit.
model:
  blocks:
    block:
      - {type: dfsmn, size: 128, projection: 64, order: 7, lookahead: 3, stride: 2, dropout: 0.1}
  layers:
    - {type: specaugment, time_width: 8, frequency_width: 5}
    - {block: block, repeat: 4}
    - {type: linear, size: 128, activation: relu}
    - {type: softmax}
data:
  train: ../data/fsdd/train.h5
  normalize: mean-variance
training:
  epochs: 30
  validate_epochs: 5
  optimizer: {learning_rate: 4e-3}
