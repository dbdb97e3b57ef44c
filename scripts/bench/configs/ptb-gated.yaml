# A gated FSMN for Penn Treebank: three residual blocks, NCE tied to the embedding, streamed.
model:
  blocks:
    gated:
      - {name: z, type: rmsnorm}
      - {name: memory, type: memory, order: 19, weight_decay: 0}
      - {name: gate, type: linear, size: 192, activation: sigmoid, from: z, init_std: 0.04}
      - {type: multiply, from: [memory, gate]}
      - {name: mixed, type: dropout}
      - {name: x, type: add, from: [input, mixed]}
      - {type: rmsnorm}
      - {name: up, type: linear, size: 384, activation: relu, init_std: 0.04}
      - {name: down, type: linear, size: 192, init_std: 0.02}
      - {name: refined, type: dropout}
      - {type: add, from: [x, refined]}
  layers:
    - {type: embedding, size: 192, scale: 13.856, init_std: 0.03, update: dense}
    - {type: dropout}
    - {block: gated, repeat: 3}
    - {type: rmsnorm}
    - {type: dropout}
    - {type: nce, noise: 512, tie: true, update: dense}
data:
  train: ../data/ptb/ptb.train.txt
  valid: ../data/ptb/ptb.valid.txt
training:
  mode: streamed
  random_offset: true
  batch_size: 32
  chunk_size: 32
  epochs: 5
