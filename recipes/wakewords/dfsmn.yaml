# A spotter of wake words without lookahead. Its frames are 40 ms apart, and it hears the last 2.4 s.
model:
  blocks:
    block:
      - {type: dfsmn, size: 256, projection: 128, order: 12, dropout: 0.1}
  layers:
    - {type: specaugment, time_width: 2, frequency_width: 5}
    - {block: block, repeat: 5}
    - {type: layernorm}
    - {type: linear, size: 128, activation: relu}
    - {type: maxpool, earliest: 30}
data:
  train: ../../exp/wakewords/data/train.h5
  valid: ../../exp/wakewords/data/valid.h5
  normalize: mean-variance
  splice: {left: 1}
  subsample: 2
  augment:
    speed: [0.8, 1.25]
    reverb: {probability: 0.3}
    noise: {path: ../../exp/wakewords/data/noise, snr: [-3, 20], probability: 0.7}
    gain: [-15, 10]
training:
  batch_size: 32
  epochs: 48
  validate_epochs: 48
  optimizer: {type: muon, learning_rate: 3e-3, iterations: 3}
