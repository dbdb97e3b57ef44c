# Written by nnlm train, with every default filled in.
model:
  blocks: {}
  layers:
  - name: h
    type: linear
    from:
    - input
    - h@-1
    size: 3
    activation: tanh
    bias: true
  - type: mse
    weight: 1.0
    bias: true
    error_scale: none
  initial: {}
  warmup: 0
data:
  train: /tmp/wt/data/train.h5
  valid: null
  test: null
  vocabulary:
    size: null
    min_count: 1
    file: null
    unknown: <unk>
    extend: false
  splice:
    left: 0
    right: 0
  subsample: 1
  units:
    type: words
    size: null
    model: null
  normalize: mean-variance
  reverse: false
  augment: null
training:
  mode: unordered
  reset: epoch
  random_offset: false
  batch_size: 2
  batch_frames: null
  chunk_size: 4
  accumulate: 1
  gradient: bptt
  error_clip: null
  precision: float32
  hole_value: 0.0
  epochs: 1
  max_steps: null
  patience: null
  recoveries: 3
  check_learning: true
  checkpoint_every: 1000
  validate_every: null
  validate_epochs: 1
  log_every: 200
  seed: 0
  optimizer:
    learning_rate: 0.003
    betas:
    - 0.9
    - 0.99
    epsilon: 1.0e-08
    weight_decay: 0.1
    type: adamw
  clip:
    type: norm
    threshold: 1.0
    scope: global
  schedule:
    type: constant
    warmup_steps: 0
init_from: null
output: /tmp/wt/data/run
