"""A model's outputs at each frame, in the corpus's order."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.batching.examples import Examples
from nnlm.layers.buffers import Purpose
from nnlm.runtime.runner import Runner


class Prediction(NamedTuple):
    """Some frames of a sequence: regression outputs in the user's units, and log-probabilities of classes."""

    sequence: int
    outputs: dict[str, HostArray]  # [frames, width]
    last: bool
    length: int  # of the whole sequence


@final
class Predictor(Runner):
    purpose = Purpose.PREDICT

    def pieces(self, examples: Examples) -> Iterator[Prediction]:
        """Every sequence, an empty one too. Only frames that lanes finish out of turn are held back."""
        graph, lengths = self.graph, np.diff(examples.offsets)
        left = lengths.copy()
        waiting: dict[int, list[dict[str, HostArray]]] = defaultdict(list)
        for sequence in np.flatnonzero(left == 0).tolist():
            waiting[sequence].append(
                {name: np.empty((0, graph.nodes[name].width), np.float32) for name in graph.outputs}
            )
        turn = 0
        for chunk, found in self.chunks(examples):
            outputs = {
                name: graph.schema[output.stream].in_user_units(next(iter(found[name].values())))
                for name, output in graph.outputs.items()
            }
            sequences = chunk.sequence.ravel()
            for sequence in np.unique(sequences[sequences >= 0]).tolist():
                waiting[sequence].append(
                    {name: rows[sequences == sequence] for name, rows in outputs.items()}
                )
            while turn in waiting:
                for frames in waiting.pop(turn):
                    left[turn] -= len(next(iter(frames.values())))
                    yield Prediction(turn, frames, not left[turn], int(lengths[turn]))
                if left[turn]:
                    break
                turn += 1
