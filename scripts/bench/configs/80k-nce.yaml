model:
  layers:
    - {type: embedding, size: 256, context: 2}
    - {type: fsmn, size: 640, order: 20}
    - {type: fsmn, size: 640, order: 20}
    - {type: linear, size: 640, activation: relu}
    - {type: nce, noise: 512}
training: {mode: streamed, batch_size: 16, chunk_size: 32, optimizer: sgd, clip: null}
