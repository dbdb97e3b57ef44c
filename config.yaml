model: {layers: [{name: h, type: linear, size: 3, activation: tanh, from: [input, h@-1]}, {type: mse}]}
data: {train: train.h5, normalize: mean-variance}
training: {batch_size: 2, chunk_size: 4, epochs: 2, schedule: constant}
output: run
