"""The file of right answers that goes with recordings or Kaldi features."""

from pathlib import Path

from nnlm.data.corpus.schema import FEATURES, TARGETS
from nnlm.data.speech.targets import Targets
from nnlm.data.text.transcript_units import TranscriptUnits
from nnlm.errors import InputError
from nnlm.formats.labels import NO_LABEL
from nnlm.network.graph import Graph


def read_as_in_training(references: list[Path], folder_labels: bool, graph: Graph) -> Targets:
    """Transcripts, labels, regions or alignments: whichever the model predicts. Or else the inputs' own."""
    if TARGETS not in graph.needs.targets or not (spec := graph.schema[TARGETS]).symbolic:
        if not references and not folder_labels:
            return Targets()
        given = references[0] if references else "--folder-labels"
        raise InputError(f"{given}: this model predicts no symbols in '{TARGETS}'; give a corpus")
    if folder_labels:
        if references or TARGETS in graph.needs.transcripts or not spec.per_sequence:
            raise InputError("--folder-labels is for a model of a label an utterance, without --references")
        return Targets(folder_labels=True)
    if TARGETS in graph.needs.transcripts:
        return Targets(transcripts=references, trained=TranscriptUnits.trained(spec.frontend, spec.symbols))
    if not references:
        return Targets()
    if spec.per_sequence:
        return Targets(labels=references)
    if NO_LABEL in spec.symbols:
        return Targets(regions=references)
    classes = spec.width if spec.vocabulary else None
    return Targets(alignments=references, classes=classes, subsampled=graph.schema[FEATURES].subsample)
