# A gated FSMN for the One Billion Word benchmark, sized for one H100. It treats sentences as independent.
# It has run neither on that corpus nor on a GPU, so its rate and epochs are untuned.
model:
  blocks:
    gated:
      - {name: z, type: rmsnorm}
      - {name: memory, type: memory, order: 23, weight_decay: 0}
      - {name: gate, type: linear, size: 1024, activation: sigmoid, from: z, init_std: 0.02}
      - {name: mixed, type: multiply, from: [memory, gate]}
      - {name: x, type: add, from: [input, mixed]}
      - {type: rmsnorm}
      - {name: up, type: linear, size: 2048, activation: relu, init_std: 0.02}
      - {name: down, type: linear, size: 1024, init_std: 0.005}
      - {type: add, from: [x, down]}
  layers:
    - {type: embedding, size: 512, scale: 22.627, init_std: 0.02}
    - {type: linear, size: 1024}
    - {block: gated, repeat: 6}
    - {type: rmsnorm}
    - {type: linear, size: 512}
    - {type: nce, noise: 8192, draw: even, tie: true}
data:
  train: ../data/billion-words/train.txt
  valid: ../data/billion-words/valid.txt
  vocabulary: {size: 800000}
training:
  batch_size: 2048
  chunk_size: 32
  precision: bfloat16
  epochs: 3
  checkpoint_every: 5000
  optimizer: {learning_rate: 1e-3, weight_decay: 0.01}
