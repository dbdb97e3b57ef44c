model:
  layers:
    - {type: embedding, size: 128, context: 2}
    - {type: fsmn, size: 512, order: 20}
    - {type: linear, size: 512, activation: relu}
    - {type: nce, noise: 256}
training: {mode: streamed, batch_size: 16, chunk_size: 32, optimizer: sgd, clip: null}
