# A small FSMN language model of the Python language reference. Paths are relative to this file.
model:
  layers:
    - {type: embedding, size: 96, context: 2}
    - {type: dropout, rate: 0.3}
    - {type: fsmn, size: 192, order: 10}
    - {type: dropout, rate: 0.3}
    - {type: linear, size: 96}
    - {type: nce, noise: 256, tie: true}
data:
  train: train.txt
  valid: valid.txt
  test: test.txt
  vocabulary: {min_count: 2}
training:
  batch_size: 16
  epochs: 10
output: run
