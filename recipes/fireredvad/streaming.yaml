# FireRedVAD's streaming DFSMN: that of offline.yaml, without the taps ahead.
blocks:
  block:
    - {type: dfsmn, size: 256, projection: 128, order: 19, skip: true}
layers:
  - {name: hidden, type: linear, size: 256, activation: relu}
  - {name: projection, type: linear, size: 128, activation: relu}  # in a `dfsmn`, this would be linear
  - {name: memory, type: memory, order: 19}
  - {type: add, from: [projection, memory]}
  - {block: block, repeat: 7}
  - {name: top, type: linear, size: 256, activation: relu}
  - {type: softmax}
