# A model for 80,000 words with the settings of the FSMN authors' code (Zhang et al., 2015).
# It has two vector FSMN layers and NCE, and is trained by SGD without momentum or decay.
model:
  layers:
    - {type: embedding, size: 256, context: 2}
    - {type: fsmn, size: 640, order: 20, filter_updates: {learning_rate_scale: 0.002}}
    - {type: fsmn, size: 640, order: 20, filter_updates: {learning_rate_scale: 0.002}}
    - {type: linear, size: 640, activation: relu}
    - {type: nce, noise: 512, ln_z: 11}
data:
  train: ../data/train.txt
  valid: ../data/valid.txt
  vocabulary: {size: 80000}
training:
  mode: unordered
  batch_size: 16
  chunk_size: 32
  epochs: 30
  optimizer: {type: sgd, learning_rate: 0.4}
  clip: null
  schedule: newbob
