# A gated FSMN for rescoring independent sentences. NCE with row updates keeps its large vocabulary cheap.
model:
  blocks:
    gated:
      - {name: z, type: rmsnorm}
      - {name: memory, type: memory, order: 11, weight_decay: 0}
      - {name: gate, type: linear, size: 192, activation: sigmoid, from: z, init_std: 0.04}
      - {name: mixed, type: multiply, from: [memory, gate]}
      - {name: x, type: add, from: [input, mixed]}
      - {type: rmsnorm}
      - {name: up, type: linear, size: 384, activation: relu, init_std: 0.04}
      - {name: down, type: linear, size: 192, init_std: 0.02}
      - {type: add, from: [x, down]}
  layers:
    - {type: embedding, size: 192, scale: 13.856, init_std: 0.03}
    - {block: gated, repeat: 2}
    - {type: rmsnorm}
    - {type: nce, noise: 512, tie: true}
data:
  train: ../data/novels/novels.train.txt.xz
  valid: ../data/novels/novels.valid.txt.xz
training:
  batch_size: 64
  chunk_size: 32
  epochs: 1
  checkpoint_every: 2000
  optimizer: {learning_rate: 3e-3, weight_decay: 0.05}
