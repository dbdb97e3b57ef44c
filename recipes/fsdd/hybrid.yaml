# Strings of spoken digits: a DFSMN that labels frames with the states of Kaldi's HMMs. kaldi.sh trains it.
model:
  blocks:
    block:
      - {type: dfsmn, size: 192, projection: 96, order: 10, lookahead: 3, dropout: 0.1}
  layers:
    - {type: specaugment, time_width: 3, frequency_width: 5}
    - {block: block, repeat: 4}
    - {type: linear, size: 192, activation: relu}
    - {type: softmax}
data:
  train: train.h5
  normalize: mean-variance
  splice: {left: 2, right: 2}
training:
  batch_size: 16
  epochs: 6
  optimizer: {learning_rate: 3e-3}
