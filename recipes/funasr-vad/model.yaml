# FunASR's FSMN-VAD, over five spliced frames. Each of its four filters has 20 taps back, with the current frame.
blocks:
  fsmn:
    - {name: linear, type: linear, size: 128, bias: false}
    - {name: memory, type: memory, order: 19}
    - {type: add, from: [linear, memory]}
    - {name: affine, type: linear, size: 250, activation: relu}
layers:
  - {name: in_linear1, type: linear, size: 140}
  - {name: in_linear2, type: linear, size: 250, activation: relu}
  - {block: fsmn, repeat: 4}
  - {name: out_linear1, type: linear, size: 140}
  - {type: softmax}
