"""What can be predicted without any input: how often each symbol occurs, and the mean of each number."""

from collections.abc import Mapping
from typing import final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.batching.chunker import Chunk
from nnlm.data.corpus.schema import Schema
from nnlm.layers.output import Output, Task
from nnlm.layers.softmax import distribution


def prior(output: Output, schema: Schema, sample: Mapping[str, HostArray]) -> HostArray:
    """One frame's prediction. `sample` has the streams of some training frames."""
    targets = sample[output.target_key]
    if output.task(schema) is Task.VALUES:
        centre = np.median if output.type == "mae" else np.mean
        known = (column[~np.isnan(column)] for column in targets.astype(np.float64).T)
        return np.array([centre(column) if len(column) else 0 for column in known])
    shares = distribution(schema[output.stream].counts)
    if output.error_weights and output.task(schema) is not Task.TRANSCRIPT:
        # A class whose errors weigh more is as good as a commoner one.
        labels, weights = targets[targets >= 0], sample[output.error_weights].ravel()[targets >= 0]
        if weights.any():
            totals, seen = (np.bincount(labels, each, len(shares)) for each in (weights, None))
            shares = shares * np.where(totals > 0, totals / np.maximum(seen, 1), weights.mean())
    log_probs = np.log(shares / shares.sum())
    # Summed over all alignments, blanks cost next to nothing.
    return np.append(0, log_probs) if output.task(schema) is Task.TRANSCRIPT else log_probs


@final
class PriorOutputs:
    """Stands in for a network's outputs on a chunk, with the same prediction at every frame."""

    def __init__(self, prediction: HostArray, chunk: Chunk) -> None:
        self._prediction, self._chunk = prediction, chunk
        self.predictions = np.broadcast_to(prediction, (chunk.position.size, len(prediction)))
        self.ln_z = np.zeros(chunk.position.size)

    def log_probs(self, rows: HostArray, symbols: HostArray) -> HostArray:
        return np.asarray(self._prediction[symbols])

    def transcript_losses(self, targets: HostArray) -> tuple[HostArray, HostArray]:
        labels = targets.ravel()
        return -self._prediction[np.maximum(labels, 0)], labels >= 0
