model:
  layers:
    - {type: lstm, size: 3, from: [features, targets@-1]}
    - {type: mse}
data: {train: series.h5, valid: series.h5, normalize: mean-variance}
training: {batch_size: 2, chunk_size: 4, max_steps: 5, schedule: constant, optimizer: {learning_rate: 0.05}}
