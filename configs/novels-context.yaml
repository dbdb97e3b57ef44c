# A model for `rescore --context`. It reads across sentences, and remembers their words by a topic block and a pointer.
# Use it alone: on LibriSpeech, adding the networks of novels.yaml or a 4-gram of the same text gains nothing.
model:
  blocks:
    gated:
      - {name: z, type: rmsnorm}
      - {name: memory, type: memory, order: 15, weight_decay: 0}
      - {name: gate, type: linear, size: 192, activation: sigmoid, from: z, init_std: 0.04}
      - {name: mixed, type: multiply, from: [memory, gate]}
      - {name: x, type: add, from: [input, mixed]}
      - {name: y, type: rmsnorm}
      - {name: switch, type: linear, size: 256, activation: relu, init_std: 0.04}
      - {name: up, type: linear, size: 256, from: y, init_std: 0.04}
      - {type: multiply, from: [switch, up]}
      - {name: down, type: linear, size: 192, init_std: 0.02}
      - {type: add, from: [x, down]}
    topic:  # as in ptb-fast.yaml
      - {name: z, type: rmsnorm}
      - {name: write, type: linear, size: 192, activation: sigmoid, init_std: 0.04}
      - {type: multiply, from: [words, write]}
      - {name: dozen, type: memory, filter: scalar, order: 11, init_mean: 0.2, init_std: 0, init_decay: 1, frozen: true}
      - {name: memory, type: memory, order: 23, stride: 12, init_mean: 0.25, init_std: 0, init_decay: 0.9,
         weight_decay: 0, learning_rate_scale: 0.3}
      - {name: read, type: linear, size: 192, activation: sigmoid, from: z, init_std: 0.04}
      - {name: mixed, type: multiply, from: [memory, read]}
      - {type: add, from: [input, mixed]}
  layers:
    - {name: words, type: embedding, size: 192, scale: 13.856, init_std: 0.03}
    - {block: gated, repeat: 2}
    - {block: topic}
    - {block: gated}
    - {name: hidden, type: rmsnorm}
    - {name: recalled, type: pointer, order: 191, words: words}
    - {type: add, from: [hidden, recalled]}
    - {type: nce, noise: 512, draw: even, tie: true}
data:
  train: ../data/novels/novels.train.txt.xz
  valid: ../data/novels/novels.valid.txt.xz
training:
  mode: streamed
  random_offset: true
  batch_size: 48
  chunk_size: 64
  precision: bfloat16
  epochs: 2
  checkpoint_every: 2000
  optimizer: {type: muon, learning_rate: 6e-3, weight_decay: 0.1, iterations: 3}
  schedule: {type: linear, decay_fraction: 0.8}
