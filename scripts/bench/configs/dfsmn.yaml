model:
  blocks:
    block:
      - {type: dfsmn, size: 128, projection: 64, order: 7, lookahead: 3, stride: 2, dropout: 0.1}
  layers:
    - {block: block, repeat: 4}
    - {type: linear, size: 128, activation: relu}
    - {type: softmax}
data:
  normalize: mean-variance
training:
  batch_size: 32
