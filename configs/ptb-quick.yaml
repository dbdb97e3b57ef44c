# A good Penn Treebank model in minutes. It is ptb-fast.yaml with Muon, a pointer and gated linear units.
# Each of the three lowers the perplexity, Muon most, and the gated linear units only under Muon.
# It predicts whole words, because pieces would spend probability on words that this closed vocabulary lacks.
model:
  blocks:
    gated:
      - {name: z, type: rmsnorm}
      - {name: memory, type: memory, order: 19, weight_decay: 0}
      - {name: gate, type: linear, size: 192, activation: sigmoid, from: z, init_std: 0.04}
      - {type: multiply, from: [memory, gate]}
      - {name: mixed, type: dropout, rate: 0.08}
      - {name: x, type: add, from: [input, mixed]}
      - {name: y, type: rmsnorm}
      - {name: switch, type: linear, size: 224, activation: relu, init_std: 0.04}
      - {name: up, type: linear, size: 224, from: y, init_std: 0.04}
      - {type: multiply, from: [switch, up]}
      - {name: down, type: linear, size: 192, init_std: 0.02}
      - {name: refined, type: dropout, rate: 0.08}
      - {type: add, from: [x, refined]}
    topic:
      - {name: z, type: rmsnorm}
      - {name: write, type: linear, size: 192, activation: sigmoid, init_std: 0.04}
      - {type: multiply, from: [words, write]}
      - {name: dozen, type: memory, filter: scalar, order: 11, init_mean: 0.2, init_std: 0, init_decay: 1, frozen: true}
      - {name: memory, type: memory, order: 15, stride: 12, init_mean: 0.25, init_std: 0, init_decay: 0.9,
         weight_decay: 0, learning_rate_scale: 0.3}
      - {name: read, type: linear, size: 192, activation: sigmoid, from: z, init_std: 0.04}
      - {type: multiply, from: [memory, read]}
      - {name: mixed, type: dropout, rate: 0.08}
      - {type: add, from: [input, mixed]}
  layers:
    - {name: vectors, type: embedding, size: 192, scale: 13.856, init_std: 0.03, update: dense}
    - {name: words, type: dropout, rate: 0.1}
    - {block: gated, repeat: 2}
    - {block: topic}
    - {block: gated}
    - {name: last, type: rmsnorm}
    - {name: hidden, type: dropout, rate: 0.1}
    # A window three times as long gains little more.
    - {name: recalled, type: pointer, order: 127, words: vectors, from: last}
    - {type: add, from: [hidden, recalled]}
    - {type: nce, noise: 512, draw: even, tie: true, update: dense}
data:
  train: ../data/ptb/ptb.train.txt
  valid: ../data/ptb/ptb.valid.txt
training:
  mode: streamed
  random_offset: true
  batch_size: 32  # Muon needs larger steps than AdamW
  chunk_size: 48
  precision: bfloat16
  epochs: 5
  optimizer: {type: muon, learning_rate: 8e-3, weight_decay: 0.2, iterations: 3}
  schedule: {type: linear, decay_fraction: 0.8}
