# The best Penn Treebank model here: ptb-best.yaml with a pointer, and with gated linear units, which pay under Muon.
model:
  blocks:
    gated:
      - {name: z, type: rmsnorm}
      - {name: memory, type: memory, order: 19, weight_decay: 0}
      - {name: gate, type: linear, size: 288, activation: sigmoid, from: z, init_std: 0.04}
      - {type: multiply, from: [memory, gate]}
      - {name: mixed, type: dropout, rate: 0.25}
      - {name: x, type: add, from: [input, mixed]}
      - {name: y, type: rmsnorm}
      - {name: switch, type: linear, size: 352, activation: relu, init_std: 0.04}
      - {name: up, type: linear, size: 352, from: y, init_std: 0.04}
      - {type: multiply, from: [switch, up]}
      - {name: down, type: linear, size: 288, init_std: 0.02}
      - {name: refined, type: dropout, rate: 0.25}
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
      - {name: mixed, type: dropout, rate: 0.25}
      - {type: add, from: [input, mixed]}
  layers:
    - {name: vectors, type: embedding, size: 288, scale: 16.97, init_std: 0.03, update: dense}
    - {name: words, type: dropout, rate: 0.45}
    - {block: gated, repeat: 2}
    - {block: topic}
    - {block: gated, repeat: 2}
    - {block: topic}
    - {name: last, type: rmsnorm}
    - {name: hidden, type: dropout, rate: 0.42}
    - {name: recalled, type: pointer, order: 319, words: vectors, from: last}
    - {type: add, from: [hidden, recalled]}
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
  precision: bfloat16
  epochs: 40
  validate_epochs: 4
  optimizer: {type: muon, learning_rate: 8e-3, weight_decay: 0.3, iterations: 3}
  schedule: {type: linear, decay_fraction: 0.8}
