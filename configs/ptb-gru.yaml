# A GRU language model for Penn Treebank, with NCE tied to the embedding.
model:
  layers:
    - {type: embedding, size: 256}
    - {type: dropout, rate: 0.2}
    - {type: gru, size: 256}
    - {type: dropout, rate: 0.2}
    - {type: nce, noise: 512, tie: true}
data:
  train: ../data/ptb/ptb.train.txt
  valid: ../data/ptb/ptb.valid.txt
training:
  mode: streamed
