# A model of the news alone: small and with much dropout, since there is so little text.
model:
  layers:
    - {type: embedding, size: 96, scale: 9.8, init_std: 0.03}
    - {name: words, type: dropout, rate: 0.4}
    - {type: fsmn, size: 192, order: 10}
    - {name: down, type: linear, size: 96}
    - {type: add, from: [words, down]}
    - {type: rmsnorm}
    - {type: dropout, rate: 0.4}
    - {type: nce, noise: 512, tie: true}
data:
  train: ../../exp/adapt/news.txt
  valid: ../../data/ptb/ptb.valid.txt
training:
  batch_size: 16
  chunk_size: 32
  epochs: 24
  validate_epochs: 8
