# The scalar FSMN of Zhang et al. (2015) for Penn Treebank, with its authors' settings.
model:
  layers:
    - {type: embedding, size: 128, context: 2, update: dense}
    - type: fsmn
      size: 512
      order: 20
      filter: scalar
      filter_updates: {learning_rate_scale: 0.00390625, momentum: 0}  # one over the input's width
    - {type: linear, size: 512, activation: relu}
    - {type: softmax}
data:
  train: ../data/ptb/ptb.train.txt
  valid: ../data/ptb/ptb.valid.txt
training:
  mode: unordered
  batch_size: 2
  chunk_size: 128
  epochs: 30
  optimizer: {type: sgd, learning_rate: 0.4096, momentum: 0.9, weight_decay: 4e-5}
  clip: null
  schedule: {type: newbob, min_improvement: 0.008, halvings: 6}  # about one point of perplexity
