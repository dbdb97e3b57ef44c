# The model of novels, trained on with the news and their words.
init_from: ../../exp/adapt/novels
data:
  train: ../../exp/adapt/news.txt
  valid: ../../data/ptb/ptb.valid.txt
  vocabulary: {extend: true}
training:
  batch_size: 16
  chunk_size: 32
  epochs: 5
  optimizer: {learning_rate: 1e-3}
