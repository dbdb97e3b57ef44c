# Fine-tuning FSMN-VAD's two-class form. The model, its normalization and its labels come from `init_from`.
init_from: ../../exp/funasr-vad/two-classes.h5
data:
  train: ../../exp/funasr-vad/train.h5
  valid: ../../exp/funasr-vad/valid.h5
  augment:
    speed: [0.9, 1.1]
    tones: {}
    gain: [-20, 5]
    telephone: {}
training:
  mode: streamed  # so that a few long recordings fill a batch too
  reset_share: 0.9  # FunASR starts each recording with empty caches
  batch_size: 8
  chunk_size: 256
  epochs: 3
  optimizer: {learning_rate: 1e-4, weight_decay: 0}
