"""Opening what a user gives a model as a corpus, made as the model's own training data was."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TypeAlias, final

from nnlm.api.references import read_as_in_training
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import FEATURES, TOKENS
from nnlm.data.source import Arrays, is_corpus, open_data
from nnlm.data.speech.audio import prepare_audio
from nnlm.data.speech.frontend import Frontend
from nnlm.data.speech.hdf5_layouts import holds_foreign_features
from nnlm.data.speech.kaldi import prepare_kaldi
from nnlm.data.speech.sources import SourceKind, SpeechSource, check_one_stdin, open_sources
from nnlm.data.speech.targets import Targets
from nnlm.data.text.units import Units
from nnlm.errors import InputError
from nnlm.files import scratch_folder
from nnlm.formats.regions import Segment
from nnlm.hdf5 import read_hdf5
from nnlm.network.graph import Graph

Paths: TypeAlias = str | PathLike[str] | Sequence[str | PathLike[str]]
Data: TypeAlias = Paths | Arrays


@final
@dataclass(frozen=True)
class SpeechOptions:
    """How recordings and Kaldi features are read. Each field is the command-line option of its name."""

    allow_pipes: bool = False
    skip_bad: bool = False
    segments: str | PathLike[str] | None = None
    channel: int | None = None
    references: Paths | None = None
    folder_labels: bool = False
    threads: int | None = None

    def refuse_without_recordings(self) -> None:
        given = {
            f"--segments {self.segments}": self.segments,
            f"--channel {self.channel}": self.channel is not None,
            "--folder-labels": self.folder_labels,
        }
        for option, is_given in given.items():
            if is_given:
                raise InputError(f"{option} goes only with recordings; leave it out")

    def refuse_without_speech(self) -> None:
        self.refuse_without_recordings()
        if self.references:
            raise InputError(
                f"{name_of(self.references)}: --references goes only with recordings or Kaldi features"
            )


@final
class PreparedSpeech(Corpus):
    """A temporary corpus, which also knows the recordings that its utterances were cut from."""

    parts: Sequence[Segment] = ()


def as_paths(given: Paths) -> list[Path]:
    return [Path(given)] if isinstance(given, str | PathLike) else list(map(Path, given))


def name_of(given: Paths) -> str:
    return str(given) if isinstance(given, str | PathLike) else ", ".join(map(str, given))


def open_for(
    graph: Graph, data: Data, options: SpeechOptions, with_targets: bool
) -> AbstractContextManager[Corpus]:
    """`with_targets` says whether those of recordings or Kaldi features are needed."""
    if not isinstance(data, Mapping):
        paths = as_paths(data)
        if not paths:
            raise InputError("the list of data is empty; give a path")
        if FEATURES in graph.needs.inputs and not any(map(_is_own_corpus, paths)):
            return _open_speech(graph, paths, options, with_targets)
    options.refuse_without_speech()
    tokens = graph.schema.get(TOKENS)
    units = Units(tokens.frontend if tokens else None)
    return open_data(data if isinstance(data, Mapping) else paths, units=units)


def _is_own_corpus(path: Path) -> bool:
    return is_corpus(path) and not holds_foreign_features(path)


@contextmanager
def _open_speech(
    graph: Graph, paths: list[Path], options: SpeechOptions, with_targets: bool
) -> Iterator[Corpus]:
    """Prepared into a temporary folder, by the code behind `nnlm prepare`."""
    frontend = graph.schema[FEATURES].frontend
    segments = Path(options.segments) if options.segments else None
    references = as_paths(options.references or ())
    check_one_stdin([*paths, *references, segments])
    with (
        open_sources(paths, "audio" if frontend else "features", options.allow_pipes) as sources,
        scratch_folder() as folder,
    ):
        _check_kinds(sources, frontend)
        targets = _targets(graph, sources, references, options.folder_labels) if with_targets else None
        prepared = folder / "features.h5"
        if frontend and sources[0].kind.is_audio:
            summary = prepare_audio(
                sources,
                prepared,
                Frontend.model_validate_json(frontend),
                segments=segments,
                targets=targets,
                skip_bad=options.skip_bad,
                allow_pipes=options.allow_pipes,
                threads=options.threads,
                channel=options.channel,
            )
        else:
            options.refuse_without_recordings()
            summary = prepare_kaldi(
                sources, prepared, targets=targets, skip_bad=options.skip_bad, allow_pipes=options.allow_pipes
            )
        with PreparedSpeech(Path(name_of(paths)), read_hdf5(prepared, "corpus")) as corpus:
            corpus.parts = summary.parts
            yield corpus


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


def _targets(
    graph: Graph, sources: Sequence[SpeechSource], references: list[Path], folder_labels: bool
) -> Targets:
    if not references and not folder_labels:
        for source in sources:
            if source.kind not in (SourceKind.MANIFEST, SourceKind.FEATURE_HDF5):
                raise InputError(f"{source.name} holds no targets; give them with --references")
    return read_as_in_training(references, folder_labels, graph)
