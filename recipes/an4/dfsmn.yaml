# AN4: a streaming DFSMN that spells characters by CTC, on every third frame.
model:
  blocks:
    block:
      - {type: dfsmn, size: 256, projection: 96, order: 8, lookahead: 3, dropout: 0.1}
  layers:
    - {type: specaugment, time_width: 4, frequency_width: 6}
    - {block: block, repeat: 6}
    - {type: layernorm}
    - {type: linear, size: 256, activation: relu}
    - {type: ctc}
data:
  train: ../../exp/an4/data/train.h5
  valid: ../../exp/an4/data/valid.h5
  normalize: mean-variance
  splice: {left: 2, right: 2}
  subsample: 3
  augment:
    speed: [0.85, 1.15]
    gain: [-8, 8]
training:
  batch_size: 8
  epochs: 80
  validate_epochs: 10
  optimizer: {type: muon, learning_rate: 3e-3, iterations: 3}
