"""Forced alignment of a corpus's transcripts with a CTC model's outputs."""

import logging
from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.reader import Corpus, Stream
from nnlm.data.corpus.schema import StreamSpec
from nnlm.data.speech.frontend import Frontend
from nnlm.data.text.units import UNSPACED
from nnlm.errors import InputError, option
from nnlm.formats.ctm import CtmWord
from nnlm.formats.problems import BadUtterance
from nnlm.layers.output import Task
from nnlm.network.graph import Graph
from nnlm.runtime.sweep import Prediction
from nnlm.search.ctc.forced_path import timed_words

log = logging.getLogger(__name__)


def ctc_output(graph: Graph) -> str:
    names = [name for name in graph.outputs if graph.task(name) is Task.TRANSCRIPT]
    if not names:
        raise InputError("this needs a model with a 'ctc' output; give the run folder of one")
    return names[0]


def frame_seconds(graph: Graph, frame_shift: float | None = None) -> float:
    """Of the model's outputs. `frame_shift` is its input's, in milliseconds."""
    return Frontend.input_shift(graph.framing.frontend, frame_shift) * graph.framing.subsample


def _columns(stream: Stream, names: list[str], target: StreamSpec, where: object) -> HostArray:
    """The output's column for each of the corpus's symbols. Those that the model lacks come after its own."""
    own = {symbol: column for column, symbol in enumerate(target.symbols, 1)}
    columns = np.array([own.get(name, target.width + 1) for name in names])
    counts = np.zeros(len(names), np.int64)
    for block in stream.blocks():
        if block.min(initial=0) < 0 or block.max(initial=0) >= len(names):
            raise InputError(f"{where}: a transcript has an id outside 0 to {len(names) - 1}; make it again")
        np.add.at(counts, block, 1)
    lacking = np.where(columns > target.width, counts, 0)
    if lacking.any():
        commonest = ", ".join(names[at] for at in np.argsort(-lacking, kind="stable")[:5] if lacking[at])
        problem = (
            f"the model lacks {lacking.sum():,} of the transcripts' {counts.sum():,} symbols ({commonest})"
        )
        if 2 * lacking.sum() > counts.sum():
            raise InputError(f"{where}: {problem}; check their letter case and units")
        log.warning("%s; each is aligned with whatever the model hears there", problem)
    return columns


def align(
    graph: Graph, corpus: Corpus, pieces: Iterable[Prediction], seconds: float, skip_bad: bool
) -> Iterator[tuple[str, list[CtmWord]]]:
    """Each utterance's key and words. `pieces` are the predictions of the CTC output, `seconds` apart."""
    name = ctc_output(graph)
    stream_name = graph.outputs[name].stream
    target, stream = graph.schema[stream_name], corpus.streams.get(stream_name)
    if stream is None or stream.width:
        raise InputError(
            f"{corpus.path} has no transcripts in '{stream_name}'; "
            "make it with `nnlm prepare audio --transcripts`"
        )
    names, keys, units = stream.vocabulary or target.symbols, corpus.keys(), target.transcript_units
    columns = _columns(stream, names, target, corpus.path)
    spell = list if units.kind == UNSPACED else units.words  # without spaces, each character gets a time

    for sequence, parts in groupby(pieces, lambda piece: piece.sequence):
        key = keys[sequence] if keys else str(sequence)
        ids = stream.take(np.arange(*stream.offsets[sequence : sequence + 2]))
        log_probs, labels = np.concatenate([part.outputs[name] for part in parts]), columns[ids]
        log_probs = np.column_stack([log_probs, log_probs[:, 1:].max(axis=1)])  # for those that it lacks
        try:
            words = timed_words(log_probs, labels, [names[at] for at in ids], spell, seconds)
        except BadUtterance as problem:
            if not skip_bad:
                raise InputError(
                    f"{corpus.path}: '{key}' {problem}; "
                    f"correct it, or leave it out with {option('skip_bad', True)}"
                ) from None
            log.warning("'%s' %s; it is left out", key, problem)
        else:
            yield key, words
