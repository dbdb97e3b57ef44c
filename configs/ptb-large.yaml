# The best Penn Treebank model here. It is a wider ptb-best.yaml with an LSTM and a pointer,
# more weight decay and less dropout.
model:
  blocks:
    gated:
      - {name: z, type: rmsnorm}
      - {name: memory, type: memory, order: 19, weight_decay: 0}
      - {name: gate, type: linear, size: 352, activation: sigmoid, from: z, init_std: 0.04}
      - {type: multiply, from: [memory, gate]}
      - {name: mixed, type: dropout, rate: 0.15}
      - {name: x, type: add, from: [input, mixed]}
      - {type: rmsnorm}
      - {name: up, type: linear, size: 640, activation: relu, init_std: 0.04}
      - {name: down, type: linear, size: 352, init_std: 0.02}
      - {name: refined, type: dropout, rate: 0.15}
      - {type: add, from: [x, refined]}
    topic:
      - {name: z, type: rmsnorm}
      - {name: write, type: linear, size: 352, activation: sigmoid, init_std: 0.04}
      - {type: multiply, from: [words, write]}
      - {name: dozen, type: memory, filter: scalar, order: 11, init_mean: 0.2, init_std: 0, init_decay: 1, frozen: true}
      - {name: memory, type: memory, order: 23, stride: 12, init_mean: 0.25, init_std: 0, init_decay: 0.9,
         weight_decay: 0, learning_rate_scale: 0.3}
      - {name: read, type: linear, size: 352, activation: sigmoid, from: z, init_std: 0.04}
      - {type: multiply, from: [memory, read]}
      - {name: mixed, type: dropout, rate: 0.15}
      - {type: add, from: [input, mixed]}
    recurrent:
      - {type: rmsnorm}
      - {type: lstm, size: 352}
      - {name: mixed, type: dropout, rate: 0.15}
      - {type: add, from: [input, mixed]}
  layers:
    - {name: vectors, type: embedding, size: 352, scale: 18.76, init_std: 0.03, update: dense}
    - {name: words, type: dropout, rate: 0.33}
    - {block: gated}
    - {block: recurrent}
    - {block: topic}
    - {block: gated, repeat: 2}
    - {block: topic}
    - {name: last, type: rmsnorm}
    - {name: recalled, type: pointer, order: 255, words: vectors}
    - {type: add, from: [last, recalled]}
    # The dropout follows the pointer. Otherwise the model uses the pointer to bypass it,
    # and looks only at the last few words.
    - {type: dropout, rate: 0.33}
    # One output is enough. A mixture of softmaxes costs a whole softmax for each component, and only learns sooner.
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
  epochs: 42
  validate_epochs: 6
  optimizer: {type: muon, learning_rate: 6e-3, weight_decay: 0.6, iterations: 3}
  schedule: {type: linear, decay_fraction: 0.8}
