# A voice activity detector for frames 32 ms apart. It looks two of them ahead.
model:
  blocks:
    block:
      - {type: dfsmn, size: 192, projection: 96, order: 12, dropout: 0.05}
  layers:
    - {type: specaugment, time_width: 1, frequency_width: 4}
    - {block: block, repeat: 4}
    - {type: dfsmn, size: 192, projection: 96, order: 12, lookahead: 2, dropout: 0.05}
    - {type: layernorm}
    - {type: linear, size: 64, activation: relu}
    - {type: softmax}
data:
  train: ../../exp/vad/data/train.h5
  valid: ../../exp/vad/data/valid.h5
  normalize: mean-variance
  augment:
    speed: [0.85, 1.15]
    reverb: {probability: 0.15, rt60: [0.1, 0.5]}
    noise: {path: ../../exp/vad/data/noise, snr: [-10, 20], probability: 0.9}
    gain: [-20, 10]
training:
  batch_size: 4
  chunk_size: null
  epochs: 45
  validate_epochs: 5
  optimizer: {type: muon, learning_rate: 3e-3, iterations: 3}
