# Fine-tuning a converted FireRedVAD. The model, its normalization and its labels come from `init_from`.
# Prepare the corpora with: --sample-rate 16000 --mel-bins 80 --regions FILE --region-label speech --keep-audio
init_from: ../../exp/fireredvad/streaming.safetensors
data:
  train: ../../exp/fireredvad/data/train.h5
  valid: ../../exp/fireredvad/data/valid.h5
  augment:
    noise: {path: ../../exp/fireredvad/data/noise, snr: [-10, 15]}
training:
  batch_size: 4
  chunk_size: null
  epochs: 3
  optimizer: {learning_rate: 1e-4, weight_decay: 0}
