"""Opening what a user gives a model as a corpus, made as the model's own training data was."""

import io
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias, cast, final

import h5py
import numpy as np
from numpy.typing import NDArray

from nnlm.data.corpus.reader import Corpus, is_corpus
from nnlm.data.corpus.schema import FEATURES, TARGETS, TOKENS
from nnlm.data.speech.audio import AudioImporter
from nnlm.data.speech.frontend import Frontend
from nnlm.data.speech.hdf5_layouts import holds_foreign_features
from nnlm.data.speech.kaldi import FeatureImporter
from nnlm.data.speech.sources import SourceKind, SpeechSource, check_one_stdin, open_sources
from nnlm.data.text.prepare import open_data
from nnlm.data.text.units import Units
from nnlm.errors import InputError, option
from nnlm.files import scratch_folder
from nnlm.formats.labels import NO_LABEL
from nnlm.formats.manifests import Utterance
from nnlm.formats.text import STDIN, SentenceReader
from nnlm.hdf5 import read_hdf5
from nnlm.layers.output import Task
from nnlm.network.graph import Graph
from nnlm.requests.base import Names, as_path, as_paths
from nnlm.requests.preparing import PrepareAudioRequest
from nnlm.requests.shared import SpeechOptions

Arrays: TypeAlias = Mapping[str, NDArray[Any] | Sequence[NDArray[Any]]]  # one sequence, or a list of them
Sentences: TypeAlias = Mapping[str, Sequence[str]]  # as in {"tokens": ["a b", "c d"]}
Data: TypeAlias = Names | Arrays | Sentences


@final
class PreparedSpeech(Corpus):
    """A temporary corpus, which also knows the recordings that its utterances were cut from."""

    utterances: Sequence[Utterance] = ()
    seconds: Mapping[str, float] = {}  # by key


def name_of(paths: Names) -> str:
    return str(paths) if isinstance(paths, str | PathLike) else ", ".join(map(str, paths))


@final
@dataclass(frozen=True)
class Opener:
    """It opens data for one model. The fields are the arguments of `open_for`."""

    graph: Graph
    threads: int | None
    options: SpeechOptions
    references: list[Path]
    folder_labels: bool
    with_targets: bool

    def open(self, data: Data) -> AbstractContextManager[Corpus]:
        tokens = self.graph.schema.get(TOKENS)
        units = Units(tokens.frontend if tokens else None)
        if isinstance(data, Mapping):
            self._refuse_speech_options()
            return open_text(data, units, self.threads)
        paths = _paths_in(data, reads_text=TOKENS in self.graph.needs.inputs)
        if FEATURES in self.graph.needs.inputs and not any(map(_is_own_corpus, paths)):
            return self._open_speech(paths)
        self._refuse_speech_options()
        return open_data(paths, units, threads=self.threads)

    def _refuse_speech_options(self) -> None:
        self._refuse_recording_options()
        if self.references:
            raise InputError(
                f"{name_of(self.references)}: {option('references')} goes only with "
                "recordings or Kaldi features"
            )

    def _refuse_recording_options(self) -> None:
        for name in filter(self.options.is_given, ("segments", "channel")):
            given = option(name, getattr(self.options, name))
            raise InputError(f"{given} goes only with recordings; leave it out")
        if self.folder_labels:
            raise InputError(f"{option('folder_labels')} goes only with recordings; leave it out")

    @contextmanager
    def _open_speech(self, paths: list[Path]) -> Iterator[Corpus]:
        """The code behind `nnlm prepare` makes a corpus in a temporary folder."""
        options, frontend = self.options, self.graph.schema[FEATURES].frontend
        check_one_stdin([*paths, *self.references, as_path(options.segments)])
        with (
            open_sources(paths, "audio" if frontend else "features", options.allow_pipes) as sources,
            scratch_folder() as folder,
        ):
            _check_kinds(sources, frontend)
            prepared, importer = folder / "features.h5", None
            shared = {field.name: getattr(options, field.name) for field in fields(SpeechOptions)}
            request = PrepareAudioRequest(paths, output=prepared, threads=self.threads, **shared)
            request = self._with_references(request, sources)
            trained = self.graph.schema[TARGETS] if TARGETS in self.graph.needs.transcripts else None
            if frontend and sources[0].kind.is_audio:
                importer = AudioImporter(request, sources, self.with_targets, trained)
                classifies = all(self.graph.task(name) is Task.SEQUENCE_LABEL for name in self.graph.outputs)
                importer.run(Frontend.model_validate_json(frontend), classifies=classifies)
            else:
                self._refuse_recording_options()
                if request.regions:
                    raise InputError(
                        f"{self.references[0]}: regions of time go only with recordings; give those"
                    )
                FeatureImporter(request, sources, self.with_targets, trained).run()
            with PreparedSpeech(Path(name_of(paths)), read_hdf5(prepared, "corpus")) as corpus:
                if importer:
                    corpus.utterances, corpus.seconds = importer.utterances, importer.seconds
                yield corpus

    def _with_references(
        self, request: PrepareAudioRequest, sources: list[SpeechSource]
    ) -> PrepareAudioRequest:
        """Add the references as what the model predicts: transcripts, labels, regions or alignments."""
        graph, references = self.graph, self.references
        if not references and not self.folder_labels:
            for source in sources:
                if self.with_targets and source.kind not in (SourceKind.MANIFEST, SourceKind.FEATURE_HDF5):
                    raise InputError(f"{source.name} holds no targets; give them with {option('references')}")
            return request
        if TARGETS not in graph.needs.targets or not (spec := graph.schema[TARGETS]).symbolic:
            given = references[0] if references else option("folder_labels")
            raise InputError(f"{given}: this model predicts no symbols in '{TARGETS}'; give a corpus")
        if self.folder_labels:
            if references or TARGETS in graph.needs.transcripts or not spec.per_sequence:
                raise InputError(
                    f"{option('folder_labels')} is for a model of a label an utterance, "
                    f"without {option('references')}"
                )
            return replace(request, folder_labels=True)
        if TARGETS in graph.needs.transcripts:
            return replace(request, transcripts=references)
        if spec.per_sequence:
            return replace(request, labels=references)
        if NO_LABEL in spec.symbols:
            return replace(request, regions=references)
        classes, subsampled = spec.width if spec.vocabulary else None, graph.schema[FEATURES].subsample
        return replace(request, alignments=references, classes=classes, subsampled=subsampled)


def open_text(data: Data, units: Units, threads: int | None) -> AbstractContextManager[Corpus]:
    """Open paths of text or of a corpus, or data in memory."""
    if not isinstance(data, Mapping):
        return open_data(_paths_in(data, reads_text=True), units, threads=threads)
    if sentences := _sentences_in(data):
        return open_data([sentences], units, threads=threads)
    return _in_memory(cast(Arrays, data))


def _paths_in(data: Names, reads_text: bool) -> list[Path]:
    names = data if isinstance(data, Sequence) and not isinstance(data, str) else [data]
    if not names:
        raise InputError("the list of data is empty; give a path")
    for name in names:
        if not isinstance(name, str | PathLike):
            raise InputError(f"the data has a {type(name).__name__}; give paths, or a dictionary of streams")
        # Unlike Path.exists, this takes a string that is too long to be a file's name.
        if reads_text and isinstance(name, str) and name != STDIN and not os.path.exists(name):  # noqa: PTH110
            raise InputError(
                f"{name:.200} does not exist; check the path, "
                f'or give sentences as {{"{TOKENS}": ["a b", "c d"]}}'
            )
    return as_paths(names)


def _sentences_in(data: Arrays | Sentences) -> SentenceReader | None:
    """Return the sentences, or None if the data is arrays."""
    given = data.get(TOKENS, ())
    lines = re.split("\r\n?|\n", given) if isinstance(given, str) else given  # one string is a whole text
    if not isinstance(lines, Collection):
        raise InputError(f"stream '{TOKENS}': give a list of sentences, or of arrays")
    if not len(lines) or not all(isinstance(line, str) for line in lines):
        return None
    if len(data) > 1:
        raise InputError(f"sentences cannot be combined with other streams; give '{TOKENS}' alone")
    return SentenceReader(map(str, lines))


def _in_memory(arrays: Arrays) -> Corpus:
    file = h5py.File(io.BytesIO(), "w")
    for name, given in arrays.items():
        sequences = [given] if isinstance(given, np.ndarray) else given
        try:
            file[f"{name}/data"] = np.concatenate(sequences)
        except (TypeError, ValueError) as error:
            message = f"stream '{name}': give an array, or a list of arrays, of numbers ({error})"
            raise InputError(message) from None
        file[f"{name}/offsets"] = np.cumsum([0, *map(len, sequences)])
    return Corpus(Path("the data"), file)


def _is_own_corpus(path: Path) -> bool:
    return is_corpus(path) and not holds_foreign_features(path)


def _check_kinds(sources: Sequence[SpeechSource], frontend: str | None) -> None:
    first = sources[0]
    for source in sources:
        if source.kind is SourceKind.OTHER:
            raise InputError(
                f"{source.name} is {source.kind.value}, and this model reads features; "
                "make a corpus with `nnlm prepare`. If it holds references, put their pattern in quotes"
            )
        if source.kind.is_audio and not frontend:
            raise InputError(
                f"{source.name}: the model's features were not made by `nnlm prepare audio`; give features"
            )
        if source.kind.is_audio != first.kind.is_audio:
            raise InputError(
                f"{first.name} is {first.kind.value}, but {source.name} is {source.kind.value}; "
                "give them to separate commands"
            )
