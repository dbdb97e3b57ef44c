# The packaged voice activity detector. Its frames are 32 ms apart; it hears 2.3 s of them, and looks two ahead.
# The paths are from the recipe's output folder, into which run.sh copies this file.
model:
  blocks:
    block:
      - {type: dfsmn, size: 176, projection: 96, order: 12}
  layers:
    - {name: shape, type: layernorm}  # of the spectrum, whatever its level
    - {type: dfsmn, size: 176, projection: 96, order: 12, from: [shape, features]}
    - {block: block, repeat: 4}
    - {type: dfsmn, size: 176, projection: 96, order: 12, lookahead: 2}
    - {type: layernorm}
    - {type: linear, size: 64, activation: relu}
    - {type: softmax}
data:
  train:
    - {path: data/speech.h5}
    - {path: data/music.h5, weight: 0.5}
    - {path: data/noise.h5, weight: 0.25}
  valid: data/valid.h5
  normalize: mean-variance
  augment:
    speed: [0.72, 1.3]
    reverb: {probability: 0.25, rt60: [0.1, 0.6]}
    noise: {path: data/train/noise, snr: [-8, 25], probability: 0.75}
    music: {path: data/train/music, snr: [-3, 20], probability: 0.3, alone: 0.3}
    tones: {snr: [-3, 25], probability: 0.3}
    equalizer: {decibels: 12, probability: 0.7}
    gain: [-50, 15]
    clipping: {probability: 0.05}
    resample: {}
    telephone: {probability: 0.25}
    codec: {probability: 0.08}
training:
  batch_size: 16
  chunk_size: null
  epochs: 42
  validate_epochs: 6
  precision: bfloat16
  optimizer: {type: muon, learning_rate: 3e-3, iterations: 3}
