# A two-layer LSTM language model for Penn Treebank, in the shape of Zaremba et al.'s small one.
model:
  layers:
    - {type: embedding, size: 200}
    - {type: lstm, size: 200}
    - {type: lstm, size: 200}
    - {type: softmax}
data:
  train: ../data/ptb/ptb.train.txt
  valid: ../data/ptb/ptb.valid.txt
training:
  mode: streamed
  batch_size: 20
  chunk_size: 20
  epochs: 13
  optimizer: {type: sgd, learning_rate: 20}
  clip: {threshold: 0.25}
  schedule: newbob
