"""The file of right answers that goes with recordings or Kaldi features."""

from pathlib import Path

from nnlm.data.corpus.schema import FEATURES, TARGETS
from nnlm.data.speech.targets import Targets
from nnlm.data.text.transcript_units import TranscriptUnits
from nnlm.errors import InputError
from nnlm.network.graph import Graph


def read_as_in_training(references: Path, graph: Graph) -> Targets:
    """Transcripts, labels or alignments: whichever the model predicts."""
    if TARGETS not in graph.needs.targets or not (spec := graph.schema[TARGETS]).symbolic:
        raise InputError(f"{references}: this model predicts no symbols in '{TARGETS}'; give a corpus")
    if TARGETS in graph.needs.transcripts:
        return Targets(transcripts=references, trained=TranscriptUnits.trained(spec.frontend, spec.symbols))
    if spec.per_sequence:
        return Targets(labels=references)
    classes = spec.width if spec.vocabulary else None
    return Targets(alignments=references, classes=classes, subsampled=graph.schema[FEATURES].subsample)
