"""Forced alignment of transcripts, with an nnlm model's outputs or another CTC recognizer's scores."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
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
from nnlm.search.ctc.alphabet import Alphabet
from nnlm.search.ctc.scores import Posteriors
from nnlm.search.ctc.transcripts import Cutter
from nnlm.search.ctc.word_times import Alignment, align_words, find_words

log = logging.getLogger(__name__)

_LOW_CONFIDENCE = 0.5
_NOTABLE_SPEECH = 0.1  # seconds passed over in one utterance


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
    columns = np.array([own.get(name, target.width + 1 + at) for at, name in enumerate(names)])
    counts = np.zeros(len(names), np.int64)
    for block in stream.blocks():
        if block.min(initial=0) < 0 or block.max(initial=0) >= len(names):
            raise InputError(f"{where}: a transcript has an id outside 0 to {len(names) - 1}; make it again")
        np.add.at(counts, block, 1)
    lacking = {names[at]: counts.item(at) for at in np.flatnonzero((columns > target.width) & (counts > 0))}
    _note_lacking(Counter(lacking), counts.sum(), where)
    return columns


def _note_lacking(lacking: Counter[str], total: int, where: object) -> None:
    commonest = ", ".join(symbol for symbol, _ in lacking.most_common(5))
    problem = f"the model lacks {lacking.total():,} of the transcripts' {total:,} symbols ({commonest})"
    if 2 * lacking.total() > total:
        raise InputError(f"{where}: {problem}; check their script, letter case and units")
    if lacking:
        log.warning("%s; each is aligned with whatever the model hears there", problem)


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
    symbols = dict(enumerate(target.symbols, 1)) | dict(zip(columns.tolist(), names, strict=True))

    def spell(labels: Sequence[int]) -> list[str]:
        named = [symbols[label] for label in labels]
        return named if units.kind == UNSPACED else units.words(named)  # each character gets a time

    def utterances() -> Iterator[tuple[str, Callable[[], Alignment]]]:
        for sequence, parts in groupby(pieces, lambda piece: piece.sequence):
            labels = columns[stream.take(np.arange(*stream.offsets[sequence : sequence + 2]))].tolist()
            words = list(find_words(labels, spell))
            log_probs = np.concatenate([part.outputs[name] for part in parts])
            yield (
                keys[sequence] if keys else str(sequence),
                partial(align_words, log_probs, labels, words, spell, seconds),
            )

    return _reported(utterances(), corpus.path, skip_bad)


def align_scores(
    utterances: Iterable[Posteriors],
    transcripts: Mapping[str, str],
    where: str,
    alphabet: Alphabet,
    seconds: float,
    skip_bad: bool,
) -> Iterator[tuple[str, list[CtmWord]]]:
    """Each utterance's key and words, spelled as in the transcripts, which `where` names."""
    cutter, lacking, total = Cutter(alphabet), Counter[str](), 0
    for part, count in Counter(part for text in transcripts.values() for part in cutter.parts(text)).items():
        lacking.update(cutter.lacking(part) * count)
        total += len(part) * count
    _note_lacking(lacking, total, where)

    def aligned(key: str, scores: HostArray | None) -> Alignment:
        if scores is None or key not in transcripts:
            raise BadUtterance("has a transcript, but no scores" if scores is None else "has no transcript")
        labels, words = cutter.cut(transcripts[key], scores)
        return align_words(scores, labels, words, alphabet.words, seconds, alphabet.blank)

    def pending() -> Iterator[tuple[str, Callable[[], Alignment]]]:
        unused = dict.fromkeys(transcripts)
        for key, scores in utterances:
            unused.pop(key, None)
            yield key, partial(aligned, key, scores)
        yield from ((key, partial(aligned, key, None)) for key in unused)

    return _reported(pending(), where, skip_bad)


def _reported(
    utterances: Iterable[tuple[str, Callable[[], Alignment]]], where: object, skip_bad: bool
) -> Iterator[tuple[str, list[CtmWord]]]:
    """Run each alignment, and log those that match badly."""
    count, bad, seconds = 0, 0, 0.0
    for key, aligned in utterances:
        try:
            alignment = aligned()
        except BadUtterance as problem:
            if not skip_bad:
                raise InputError(
                    f"{where}: '{key}' {problem}; correct it, or leave it out with {option('skip_bad', True)}"
                ) from None
            log.warning("'%s' %s; it is left out", key, problem)
            continue
        if faults := _faults(alignment):
            log.warning("'%s' matches its transcript badly: %s", key, "; ".join(faults))
        count, bad = count + 1, bad + bool(faults)
        seconds += sum(duration for _, duration in alignment.passed_over)
        yield key, alignment.words
    log.info(f"utterances that match badly: {bad:,} of {count:,}; speech passed over: {seconds:,.2f} s")


def _faults(alignment: Alignment) -> list[str]:
    words, passed_over = alignment
    faults = []
    if 2 * (low := sum(word.confidence < _LOW_CONFIDENCE for word in words)) >= max(1, len(words)):
        faults.append(f"the confidence is under {_LOW_CONFIDENCE} for {low:,} of {len(words):,} words")
    if (seconds := sum(duration for _, duration in passed_over)) >= _NOTABLE_SPEECH:
        start, duration = max(passed_over, key=lambda stretch: stretch[1])
        longest = f"{start:.2f} to {start + duration:.2f} s"
        faults.append(f"{seconds:,.2f} s of speech were passed over, the most from {longest}")
    return faults
