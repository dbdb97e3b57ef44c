# Its source was streamed, and the release went on unordered.
init_from: source
data: {train: adapted.h5}
training: {batch_size: 2, chunk_size: 4, max_steps: 5, schedule: constant}
