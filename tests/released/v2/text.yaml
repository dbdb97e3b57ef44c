model:
  layers:
    - {type: embedding, size: 4}
    - {type: attention, heads: 1, order: 3}
    - {type: nce, noise: 8}
data: {train: text.h5, valid: text.h5}
training: {mode: streamed, batch_size: 2, chunk_size: 4, max_steps: 5, schedule: constant, optimizer: {type: muon, learning_rate: 0.05}}
