# A spotter of wake words without lookahead, on openWakeWord's encoder. Its frames are 80 ms apart.
model:
  blocks:
    block:
      - {type: dfsmn, size: 256, projection: 128, order: 7, dropout: 0.1}
  layers:
    - {type: memory, order: 15}
    - {type: dropout, rate: 0.1}
    - {block: block, repeat: 3}
    - {type: layernorm}
    - {type: maxpool, earliest: 6}
data:
  train:
    - {path: ../../exp/wakewords/data/words.h5}
    - {path: ../../exp/wakewords/data/speech.h5, weight: 0.3}
  valid: ../../exp/wakewords/data/valid.h5
  normalize: mean-variance
  splice: {left: 3}
  augment:
    speed: [0.8, 1.2]
    placement: {longest: 2.5, before: [0, 0.8], after: [0.1, 0.4], speech: 0.3}
    reverb: {probability: 0.2}
    noise: {path: ../../exp/wakewords/data/noise, snr: [-2, 15], probability: 0.8}
    equalizer: {probability: 0.3}
    gain: [-15, 10]
training:
  batch_size: 32
  epochs: 16
  validate_epochs: 16
  optimizer: {type: muon, learning_rate: 3e-3, iterations: 3}
