"""Which of a model's outputs a detector listens to, and when its frames are."""

from typing import NamedTuple

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import FEATURES
from nnlm.data.speech.frontend import Frontend
from nnlm.errors import InputError, suggest
from nnlm.formats.text import as_one_word
from nnlm.layers.output import Task
from nnlm.network.graph import Graph

_WITHOUT_LABELS = Task.TEXT, Task.TRANSCRIPT, Task.VALUES


class Heard(NamedTuple):
    """The next frames of a recording."""

    key: str
    probabilities: HostArray  # [frames, labels]
    seconds: float  # of the recording, as far as it is known
    last: bool


class DetectorOutput(NamedTuple):
    name: str
    labels: list[str]  # all but the background
    columns: HostArray  # of those

    def probabilities(self, log_probs: HostArray) -> HostArray:
        """[frames, labels]."""
        return np.asarray(np.exp(log_probs[:, self.columns], dtype=np.float64))


def detector_output(graph: Graph, background: str, where: object) -> DetectorOutput:
    """The first that has the background among its labels."""
    labelling = [name for name in graph.outputs if graph.task(name) not in _WITHOUT_LABELS]
    if not labelling or FEATURES not in graph.needs.inputs:
        raise InputError(
            f"{where} is no detector: that reads features, and has a softmax over labels; "
            "train one on a corpus from `nnlm prepare audio --regions`"
        )
    known = []
    for name in labelling:
        output = graph.outputs[name]
        symbols = list(map(as_one_word, output.symbols(graph.schema) or graph.schema[output.stream].symbols))
        if background in symbols:
            if not (columns := [column for column, symbol in enumerate(symbols) if symbol != background]):
                raise InputError(f"{where} knows only '{background}'; train it on data with other labels too")
            return DetectorOutput(name, [symbols[column] for column in columns], np.array(columns))
        known += symbols
    raise InputError(
        f"{where} has no label '{background}'; name the one that means nothing is heard with --background; "
        f"{suggest(background, known):.200}"
    )


def saved_frontend(graph: Graph) -> Frontend | None:
    """None if nnlm did not make the model's features."""
    return Frontend.model_validate_json(graph.framing.frontend) if graph.framing.frontend else None


def shift_seconds(frontend: Frontend | None, frame_shift: float | None) -> float:
    """Between input frames. `frame_shift` is in milliseconds."""
    if frame_shift is not None and not 0 < frame_shift <= 1000:
        raise InputError(f"--frame-shift {frame_shift}: give a number of milliseconds above 0, up to 1000")
    if frontend is None or not frontend.sample_rate:
        return (frame_shift or Frontend().frame_shift) / 1000
    if frame_shift not in (None, frontend.frame_shift):
        raise InputError(
            f"--frame-shift {frame_shift:g}: the model's features are {frontend.frame_shift:g} ms apart; "
            "leave it out"
        )
    return frontend.shift_seconds
