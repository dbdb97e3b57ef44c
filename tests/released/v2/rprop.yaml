# The release took a step for each chunk.
model: {layers: [{type: mse}]}
data: {train: rprop.h5}
training: {batch_size: 2, chunk_size: 4, max_steps: 5, schedule: constant, optimizer: rprop}
