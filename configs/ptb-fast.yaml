# A gated FSMN for Penn Treebank. It has residual blocks and an NCE output that is tied to the embedding,
# and it reads across sentence ends.
model:
  blocks:
    gated:
      - {name: z, type: rmsnorm}
      - {name: memory, type: memory, order: 19, weight_decay: 0}
      - {name: gate, type: linear, size: 192, activation: sigmoid, from: z, init_std: 0.04}
      - {type: multiply, from: [memory, gate]}
      - {name: mixed, type: dropout, rate: 0.08}
      - {name: x, type: add, from: [input, mixed]}
      - {type: rmsnorm}
      # A plain ReLU layer is enough here, because gated linear units pay only under Muon.
      - {name: up, type: linear, size: 336, activation: relu, init_std: 0.04}
      - {name: down, type: linear, size: 192, init_std: 0.02}
      - {name: refined, type: dropout, rate: 0.08}
      - {type: add, from: [x, refined]}
    # This block remembers the last 192 words cheaply: a fixed filter sums each dozen,
    # and a learned one weighs the sums.
    topic:
      - {name: z, type: rmsnorm}
      - {name: write, type: linear, size: 192, activation: sigmoid, init_std: 0.04}
      - {type: multiply, from: [words, write]}
      - {name: dozen, type: memory, filter: scalar, order: 11, init_mean: 0.2, init_std: 0, init_decay: 1, frozen: true}
      - {name: memory, type: memory, order: 15, stride: 12, init_mean: 0.3, init_std: 0, init_decay: 0.9,
         weight_decay: 0, learning_rate_scale: 0.3}
      - {name: read, type: linear, size: 192, activation: sigmoid, from: z, init_std: 0.04}
      - {type: multiply, from: [memory, read]}
      - {name: mixed, type: dropout, rate: 0.08}
      - {type: add, from: [input, mixed]}
  layers:
    - {type: embedding, size: 192, scale: 13.856, init_std: 0.03, update: dense}
    - {name: words, type: dropout, rate: 0.08}
    - {block: gated, repeat: 2}
    - {block: topic}
    - {block: gated}
    - {type: rmsnorm}
    - {type: dropout, rate: 0.08}
    - {type: nce, noise: 384, draw: even, tie: true, update: dense}  # even draws lower the gradient's variance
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
