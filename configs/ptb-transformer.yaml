# A Transformer for Penn Treebank that costs as many multiply-adds per token as ptb-fast.yaml.
# The training settings are those of ptb-fast.yaml too, and were tuned only for that model.
model:
  blocks:
    transformer:
      - {type: rmsnorm}
      - {type: attention, heads: 4, order: 61, init_std: 0.04}  # this window makes the costs equal
      - {name: mixed, type: dropout, rate: 0.08}
      - {name: x, type: add, from: [input, mixed]}
      - {type: rmsnorm}
      - {name: up, type: linear, size: 320, activation: relu, init_std: 0.04}
      - {name: down, type: linear, size: 192, init_std: 0.02}
      - {name: refined, type: dropout, rate: 0.08}
      - {type: add, from: [x, refined]}
  layers:
    - {type: embedding, size: 192, scale: 13.856, init_std: 0.03, update: dense}
    - {type: dropout, rate: 0.08}
    - {block: transformer, repeat: 2}
    - {type: rmsnorm}
    - {type: dropout, rate: 0.08}
    - {type: nce, noise: 384, draw: even, tie: true, update: dense}
data:
  train: ../data/ptb/ptb.train.txt
  valid: ../data/ptb/ptb.valid.txt
training:
  mode: streamed
  random_offset: true
  batch_size: 16
  chunk_size: 32
  epochs: 5
  optimizer: {weight_decay: 0.15}
