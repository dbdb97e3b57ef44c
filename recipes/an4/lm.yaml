# A language model of AN4's few hundred training transcripts.
model:
  layers:
    - {type: embedding, size: 64}
    - {type: dropout, rate: 0.3}
    - {type: lstm, size: 64}
    - {type: dropout, rate: 0.3}
    - {type: softmax}
data:
  train: ../../exp/an4/data/train/sentences
  valid: ../../exp/an4/data/valid/sentences
training:
  batch_size: 8
  epochs: 30
  optimizer: {learning_rate: 1e-2}
