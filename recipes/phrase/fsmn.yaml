# A spotter on openWakeWord's encoder. A frame hears 0.8 s, and the filters reach back another second.
model:
  layers:
    - {type: dropout, rate: 0.3} # so much of it carries over best from synthetic voices to real ones
    - {type: dfsmn, size: 128, projection: 64, order: 6, dropout: 0.1}
    - {type: dfsmn, size: 128, projection: 64, order: 6, dropout: 0.1}
    - {type: layernorm}
    - {type: linear, size: 64, activation: relu}
    # The mean of nine frames, so that one alone raises no alarm.
    - {type: memory, order: 8, filter: scalar, init_mean: 0.111, init_std: 0, init_decay: 1, learning_rate_scale: 0}
    - {type: maxpool, earliest: 10}
data:
  train: ../../exp/phrase/hey_nova/data/phrase.h5 # run.sh adds the negatives
  normalize: mean-variance
training:
  batch_size: 64
  epochs: 4 # more would fit the synthetic voices better, and real ones worse
  validate_epochs: 4
  optimizer: {type: muon, learning_rate: 3e-3, weight_decay: 0.3}
