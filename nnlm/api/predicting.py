"""Running a model over data: its outputs as arrays or files, and the times of a transcript's words."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import FEATURES
from nnlm.errors import InputError, option
from nnlm.formats.ctm import CtmWord
from nnlm.network.graph import Graph
from nnlm.outputs import note_input
from nnlm.requests.base import Names, as_paths, method_takes
from nnlm.requests.inference import PredictArraysRequest, PredictionOptions, PredictRequest, SweepOptions
from nnlm.requests.searching import AlignRequest, WordTimesRequest
from nnlm.requests.shared import SpeechOptions
from nnlm.runtime.runtime import Runtime
from nnlm.runtime.sweep import Prediction, at_input_rate, default_mode, predictions

if TYPE_CHECKING:
    from nnlm.api.model import Model
    from nnlm.api.opening import Data

_HELD_VALUES = 1 << 22  # about the most outputs in a chunk, or waiting for an earlier sequence to end
_ROWS = 512
_NO_OPTIONS = PredictionOptions()

T = TypeVar("T")


def each_in_turn(items: Iterator[T], lock: AbstractContextManager[object]) -> Iterator[T]:
    """Hold the lock for each item, and not between items, which the caller may never ask for."""
    while True:
        with lock:
            item = next(items, None)
        if item is None:
            return
        yield item


def open_for(
    model: Model,
    data: Data,
    options: SpeechOptions = _NO_OPTIONS,
    references: Names = (),
    folder_labels: bool = False,
    with_targets: bool = False,
    threads: int | None = None,
) -> AbstractContextManager[Corpus]:
    """Open data as a corpus. Recordings become features, and words symbols, as the model's own did.

    Speech gets its targets from `references` or `folder_labels`. Without those it gets none, unless
    `with_targets` asks for the ones that a manifest holds.
    """
    from nnlm.api.opening import Opener  # it brings in every reader of data, which scoring does not need

    threads = threads or model._threads
    return Opener(model.graph, threads, options, as_paths(references), folder_labels, with_targets).open(data)


def runtime_for(model: Model, options: SweepOptions) -> Runtime:
    if not options.closed_loop:
        return model.runtime
    usual = max(model.graph.warmup, model.graph.target_lag)
    return Runtime(model._parameters, usual if options.warmup is None else options.warmup)


def predict_pieces(
    model: Model,
    corpus: Corpus,
    options: PredictionOptions = _NO_OPTIONS,
    *,
    output: str | None = None,
) -> Iterator[Prediction]:
    """Predict one output, or all, for what `open_for` gave. They come in pieces, so memory is bounded."""
    graph, lock = model.graph, model.runtime.ops.lock
    lanes = min(options.batch_size or _prediction_lanes(graph, corpus), corpus.sequences)
    names = [model._output_name(output)] if output else list(graph.outputs)
    rows = min(_ROWS, _HELD_VALUES // sum(graph.nodes[name].width for name in names))
    mode = options.mode or default_mode(model.config.training.mode, graph, corpus)
    with lock:
        runtime = runtime_for(model, options)
        examples = runtime.graph.examples(corpus, scoring=False)
        sweep = runtime.sweep(examples, mode, lanes, options.chunk_size, rows=rows)
    pieces = predictions(sweep, names)
    if options.input_rate and (every := graph.framing.subsample) > 1:
        pieces = at_input_rate(pieces, every, np.diff(corpus.streams[FEATURES].offsets))
    if options.probabilities:
        classes = [name for name in names if graph.target(name).symbolic]
        pieces = (_exponentiated(piece, classes) for piece in pieces)
    return each_in_turn(pieces, lock)


def _exponentiated(piece: Prediction, names: Sequence[str]) -> Prediction:
    return piece._replace(outputs=piece.outputs | {name: np.exp(piece.outputs[name]) for name in names})


def _prediction_lanes(graph: Graph, corpus: Corpus) -> int:
    """Lanes finish out of turn, and pay only where frames must run one at a time."""
    recurrent = any(node.layer.own_history for node in graph.nodes.values())
    if graph.latency is None or not (recurrent or any(stage.loop for stage in graph.stages)):
        return 1
    longest = max(int(np.diff(stream.offsets).max(initial=1)) for stream in corpus.streams.values())
    width = sum(graph.nodes[name].width for name in graph.outputs)
    return min(16, 1 + _HELD_VALUES // (longest * width))


@method_takes(PredictArraysRequest)
def predict(model: Model, request: PredictArraysRequest) -> list[HostArray]:
    """Return an array [frames, width] for each sequence, of the first output or of the one named."""
    name = model._output_name(request.output)
    with open_for(model, request.data, request) as corpus:
        sequences: list[list[HostArray]] = [[] for _ in range(corpus.sequences)]
        for piece in predict_pieces(model, corpus, request, output=name):
            sequences[piece.sequence].append(piece.outputs[name])
    return [np.concatenate(pieces) for pieces in sequences]


@method_takes(PredictRequest)
def write_predictions(model: Model, request: PredictRequest) -> None:
    """Write the outputs to a file, as `nnlm predict` does."""
    from nnlm.export.predictions import PredictionWriter

    note_input(model._file)
    writer = PredictionWriter(model.graph, request)
    if request.probabilities and writer.holds_one_output:
        raise InputError(f"{option('probabilities')} does not apply to the format {writer.format}")
    name = model._output_name(request.layer)
    with open_for(model, request.data, request) as corpus:
        pieces = predict_pieces(model, corpus, request, output=name if writer.holds_one_output else None)
        writer.write(pieces, corpus.keys(), name)


@method_takes(WordTimesRequest)
def align(model: Model, request: WordTimesRequest) -> Iterator[tuple[str, list[CtmWord]]]:
    """Yield each utterance's key, and its transcript's words with their times."""
    return word_times(model, request)


def word_times(model: Model, request: WordTimesRequest | AlignRequest) -> Iterator[tuple[str, list[CtmWord]]]:
    from nnlm.search.align import align, ctc_output, frame_seconds

    name, seconds = ctc_output(model.graph), frame_seconds(model.graph, request.frame_shift)
    with open_for(model, request.data, request, request.references, with_targets=True) as corpus:
        pieces = predict_pieces(model, corpus, output=name)
        yield from align(model.graph, corpus, pieces, seconds, request.skip_bad)
