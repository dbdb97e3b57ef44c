# The best Penn Treebank model here without recurrence. It is ptb-fast.yaml made wider and deeper, with more
# dropout and weight decay, and trained by Muon.
model:
  blocks:
    gated:
      - {name: z, type: rmsnorm}
      - {name: memory, type: memory, order: 19, weight_decay: 0}
      - {name: gate, type: linear, size: 288, activation: sigmoid, from: z, init_std: 0.04}
      - {type: multiply, from: [memory, gate]}
      - {name: mixed, type: dropout, rate: 0.23}
      - {name: x, type: add, from: [input, mixed]}
      - {type: rmsnorm}
      - {name: up, type: linear, size: 512, activation: relu, init_std: 0.04}
      - {name: down, type: linear, size: 288, init_std: 0.02}
      - {name: refined, type: dropout, rate: 0.23}
      - {type: add, from: [x, refined]}
    topic:
      - {name: z, type: rmsnorm}
      - {name: write, type: linear, size: 288, activation: sigmoid, init_std: 0.04}
      - {type: multiply, from: [words, write]}
      - {name: dozen, type: memory, filter: scalar, order: 11, init_mean: 0.2, init_std: 0, init_decay: 1, frozen: true}
      - {name: memory, type: memory, order: 23, stride: 12, init_mean: 0.25, init_std: 0, init_decay: 0.9,
         weight_decay: 0, learning_rate_scale: 0.3}
      - {name: read, type: linear, size: 288, activation: sigmoid, from: z, init_std: 0.04}
      - {type: multiply, from: [memory, read]}
      - {name: mixed, type: dropout, rate: 0.23}
      - {type: add, from: [input, mixed]}
  layers:
    - {type: embedding, size: 288, scale: 16.97, init_std: 0.03, update: dense}
    - {name: words, type: dropout, rate: 0.4}
    - {block: gated, repeat: 2}
    - {block: topic}
    - {block: gated, repeat: 2}
    - {block: topic}
    - {type: rmsnorm}
    - {type: dropout, rate: 0.4}
    - {type: nce, noise: 768, draw: even, tie: true, update: dense}
data:
  train: ../data/ptb/ptb.train.txt
  valid: ../data/ptb/ptb.valid.txt
training:
  mode: streamed
  random_offset: true
  batch_size: 24
  chunk_size: 48
  accumulate: 3  # Muon needs large steps, and each chunk has noise words of its own
  epochs: 36
  optimizer: {type: muon, learning_rate: 8e-3, weight_decay: 0.3, iterations: 3}
  schedule: {type: linear, decay_fraction: 0.8}
