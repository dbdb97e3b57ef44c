"""Making a corpus, or a first project. Each job imports only the readers that it needs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from nnlm.errors import InputError, option
from nnlm.outputs import check_hdf5_output
from nnlm.requests.base import as_path, as_paths, takes
from nnlm.requests.preparing import (
    InitRequest,
    PrepareAudioRequest,
    PrepareKaldiRequest,
    PrepareSpeechRequest,
    PrepareTableRequest,
    PrepareTextRequest,
)

if TYPE_CHECKING:
    from nnlm.data.speech.builder import SpeechCorpusReport
    from nnlm.data.speech.frontend import Frontend
    from nnlm.data.speech.sources import Preference, SpeechSource
    from nnlm.data.speech.targets import Targets
    from nnlm.data.tables import TableCorpusReport
    from nnlm.data.text.prepare import TextCorpusReport
    from nnlm.data.text.starter import StarterReport


@takes(InitRequest)
def init(request: InitRequest) -> StarterReport:
    """Write a config and a small real corpus into the folder. The report's `config` is ready to train."""
    from nnlm.data.text.starter import write_starter

    return write_starter(Path(request.folder))


@takes(PrepareTextRequest)
def prepare_text(request: PrepareTextRequest) -> TextCorpusReport:
    """Build a corpus from text files, or from `sentences`, which may be any iterable of strings."""
    from nnlm.data.text.prepare import write_text_corpus
    from nnlm.data.text.units import UnitSettings
    from nnlm.data.text.vocabulary import VocabularyRule
    from nnlm.formats.text import SentenceReader

    pieces = request.trained_pieces
    rule = VocabularyRule(
        None if pieces else request.vocab_size, request.min_count, as_path(request.vocab), request.unk
    )
    units = UnitSettings(type=request.unit_name, size=pieces, model=as_path(request.sentencepiece))
    inputs = as_paths(request.inputs) if request.sentences is None else [SentenceReader(request.sentences)]
    return write_text_corpus(inputs, Path(request.output), rule, units=units)


@takes(PrepareTableRequest)
def prepare_table(request: PrepareTableRequest) -> TableCorpusReport:
    """Build a corpus from CSV or TSV tables. Columns are given by name, or by their number from 1."""
    from nnlm.data.tables import Selection, write_table_corpus
    from nnlm.formats.table import Dialect

    sequence, split = (None if each is None else str(each) for each in (request.sequence, request.split))
    selection = Selection(request.stream_columns(), sequence, split, request.labels)
    dialect = Dialect(request.separator_character, request.decimal)
    return write_table_corpus(as_paths(request.inputs), Path(request.output), selection, dialect)


@takes(PrepareAudioRequest)
def prepare_audio(request: PrepareAudioRequest) -> SpeechCorpusReport:
    """Build a corpus of Kaldi's log mel filterbanks from recordings, or from lists of them."""
    from nnlm.data.speech.audio import write_audio_corpus

    frontend, targets = _frontend(request), _targets(request)
    with _open_sources(request, "audio", [*targets.paths, as_path(request.segments)]) as sources:
        return write_audio_corpus(
            sources,
            Path(request.output),
            frontend,
            segments=as_path(request.segments),
            targets=targets,
            skip_bad=request.skip_bad,
            allow_pipes=request.allow_pipes,
            threads=request.threads,
            channel=request.channel,
            keep_audio=request.keep_audio,
        )


@takes(PrepareKaldiRequest)
def prepare_kaldi(request: PrepareKaldiRequest) -> SpeechCorpusReport:
    """Build a corpus from Kaldi's, RETURNN's or other HDF5 features."""
    from nnlm.data.speech.kaldi import write_feature_corpus

    targets = _targets(request)
    with _open_sources(request, "features", targets.paths) as sources:
        return write_feature_corpus(
            sources,
            Path(request.output),
            targets=targets,
            skip_bad=request.skip_bad,
            allow_pipes=request.allow_pipes,
        )


def _frontend(request: PrepareAudioRequest) -> Frontend:
    from pydantic import ValidationError

    from nnlm.data.speech.frontend import Frontend

    try:
        return Frontend(**{name: getattr(request, name) for name in Frontend.model_fields})
    except ValidationError as error:
        first = error.errors()[0]
        given = option(str(first["loc"][0]), first["input"])
        raise InputError(f"{given}: {first['msg'].removeprefix('Input ')}") from None


def _targets(request: PrepareSpeechRequest) -> Targets:
    from nnlm.data.speech.targets import Targets

    audio = request if isinstance(request, PrepareAudioRequest) else None
    return Targets(
        labels=as_paths(request.labels),
        transcripts=as_paths(request.transcripts),
        alignments=as_paths(request.alignments),
        folder_labels=bool(audio and audio.folder_labels),
        regions=as_paths(audio.regions if audio else ()),
        region_label=audio.region_label if audio else None,
        allow_unmarked=bool(audio and audio.allow_unmarked),
        units=request.units,
        vocab=as_path(request.vocab),
        sentencepiece=as_path(request.sentencepiece),
        classes=request.classes,
        subsampled=request.subsampled,
    )


def _open_sources(
    request: PrepareAudioRequest | PrepareKaldiRequest, prefer: Preference, others: Sequence[Path | None]
) -> AbstractContextManager[list[SpeechSource]]:
    """`others` are the further files that the job reads."""
    from nnlm.data.speech.sources import check_one_stdin, open_sources

    inputs, output = as_paths(request.inputs), Path(request.output)
    check_one_stdin([*inputs, *others])
    check_hdf5_output(output)
    return open_sources(inputs, prefer, request.allow_pipes, output.parent)
