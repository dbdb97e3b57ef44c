"""What `nnlm info` says about a config, a corpus or a checkpoint."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, final

import numpy as np

from nnlm.builtin import located
from nnlm.config.load import load_config
from nnlm.config.run import Config
from nnlm.data.corpus.reader import Corpus, Stream, is_corpus
from nnlm.data.corpus.schema import TOKENS
from nnlm.data.text.units import Units
from nnlm.errors import InputError, option
from nnlm.formats.tensor_file import is_tensor_file
from nnlm.lm.ngram import Ngram, is_ngram_file
from nnlm.network.checkpoint import is_checkpoint, load_model
from nnlm.network.graph import Graph
from nnlm.report import Report, table_lines
from nnlm.requests.base import as_paths
from nnlm.requests.training import InfoRequest
from nnlm.training.comparison import RunsInfo, compare_runs
from nnlm.training.datasets import config_graph
from nnlm.training.start import Start

_PROGRESS = "step", "epoch", "best"


class StreamInfo(NamedTuple):
    frames: int
    longest_sequence: int
    width: int | None  # None for one integer a frame
    columns: list[str] | None
    vocabulary_size: int | None


class LayerInfo(NamedTuple):
    name: str
    type: str
    inputs: list[str]  # `from`, in the config and in JSON
    width: int
    parameters: int
    shapes: dict[str, list[int]]
    multiply_adds_per_frame: int
    loop: int | None  # from 1


@final
@dataclass(frozen=True)
class CorpusInfo(Report):
    kind: Literal["corpus"]
    sequences: int
    streams: dict[str, StreamInfo]
    attributes: dict[str, str]

    def plain(self) -> dict[str, Any]:
        return super().plain() | {"streams": {name: each._asdict() for name, each in self.streams.items()}}

    def summary(self) -> str:
        return "\n".join(_lines(self))


@final
@dataclass(frozen=True)
class ModelInfo(Report):
    """The model of a config or of a checkpoint. Only a checkpoint has `step`, `epoch` and `best`."""

    kind: Literal["config", "checkpoint"]
    step: int | None
    epoch: float | None
    best: float | None
    mode: str
    vocabulary_size: int | None
    units: str | None
    unknown_word: str | None
    text: dict[str, str] | None  # how it is cleaned, if at all
    parameters: int
    multiply_adds_per_frame: int
    latency_frames: int | Literal["whole sequence"]
    loops: list[list[str]]
    layers: list[LayerInfo]

    def plain(self) -> dict[str, Any]:
        keys = ["from" if name == "inputs" else name for name in LayerInfo._fields]
        facts = super().plain() | {"layers": [dict(zip(keys, each, strict=True)) for each in self.layers]}
        return {key: value for key, value in facts.items() if self.kind != "config" or key not in _PROGRESS}

    def summary(self) -> str:
        facts = {key: value for key, value in self.items() if key not in ("loops", "layers")}
        loops = [f"loop {number}: {', '.join(loop)}" for number, loop in enumerate(self.loops, 1)]
        return "\n".join([*_lines(facts), *loops, "", *_table(self.layers)])


@final
@dataclass(frozen=True)
class NgramInfo(Report):
    kind: Literal["ngram"]
    order: int
    ngrams: list[int] | None  # of each order; KenLM does not tell those of a binary
    vocabulary_size: int
    units: str
    unknown_word: str | None
    text: dict[str, str] | None  # how it is cleaned, if at all

    def summary(self) -> str:
        return "\n".join(_lines(self))


def _ngram_info(ngram: Ngram) -> NgramInfo:
    units = ngram.units
    unknown, text = None if ngram.is_closed else units.unknown, units.text.changes() or None
    return NgramInfo("ngram", ngram.order, ngram.counts, ngram.spec.width, units.kind, unknown, text)


def describe(request: InfoRequest) -> ModelInfo | CorpusInfo | NgramInfo | RunsInfo:
    paths = [] if isinstance(request.path, Mapping) else as_paths(request.path)
    if len(paths) > 1:
        if request.settings:
            raise InputError(f"{option('settings')} changes one config; leave it out to compare runs")
        return compare_runs(paths)
    source = request.path if isinstance(request.path, Mapping) else located(paths[0])
    is_ngram = isinstance(source, Path) and is_ngram_file(source)
    is_model = isinstance(source, Path) and (source.is_dir() or is_tensor_file(source))
    if isinstance(source, Mapping) or not (is_ngram or is_model or is_corpus(source)):
        config = load_config(source, request.settings)
        return _model_info("config", config, config_graph(Start(config)), {})
    if request.settings:
        raise InputError(f"{option('settings')} changes a config, which {source} is not")
    if is_ngram:
        return _ngram_info(Ngram(source))
    if is_model or is_checkpoint(source):
        checkpoint = load_model(source)
        return _model_info("checkpoint", checkpoint.config, checkpoint.graph, checkpoint.progress)
    with Corpus(source) as corpus:
        streams = {name: _stream_info(stream) for name, stream in corpus.streams.items()}
        units = Units(corpus.streams[TOKENS].frontend if TOKENS in corpus.streams else None)
        attributes = {**corpus.attributes, **({"text": str(units.text)} if units.cleans else {})}
        return CorpusInfo("corpus", corpus.sequences, streams, attributes)


def _stream_info(stream: Stream) -> StreamInfo:
    longest = int(np.diff(stream.offsets).max(initial=0))
    size = None if stream.vocabulary is None else len(stream.vocabulary)
    return StreamInfo(stream.frames, longest, stream.width, stream.columns, size)


def _model_info(
    kind: Literal["config", "checkpoint"], config: Config, graph: Graph, progress: Mapping[str, Any]
) -> ModelInfo:
    loops = [[node.name for node in stage.nodes] for stage in graph.stages if stage.loop]
    layers = [
        LayerInfo(
            name,
            node.layer.type,
            inputs=list(map(str, node.written)),
            width=node.width,
            parameters=sum(
                graph.parameters[p].size for p in node.parameters.values() if graph.owners[p] is node
            ),
            shapes={role: list(graph.parameters[p].shape) for role, p in node.parameters.items()},
            multiply_adds_per_frame=node.layer.multiply_adds(graph.sizing(node)),
            loop=next((number for number, loop in enumerate(loops, 1) if name in loop), None),
        )
        for name, node in graph.nodes.items()
        if not node.implied_by
    ]
    tokens = graph.schema.get(TOKENS)
    step, epoch, best = map(progress.get, _PROGRESS)
    return ModelInfo(
        kind,
        step,
        epoch,
        best,
        mode=config.training.mode,
        vocabulary_size=tokens.width if tokens else None,
        units=tokens.units.kind if tokens else None,
        unknown_word=tokens.units.unknown if tokens else None,
        text=tokens.units.text.changes() if tokens and tokens.units.cleans else None,
        parameters=graph.parameter_count,
        multiply_adds_per_frame=graph.multiply_adds,
        latency_frames="whole sequence" if graph.latency is None else graph.latency,
        loops=[[name for name in loop if not graph.nodes[name].implied_by] for loop in loops],
        layers=layers,
    )


def _lines(facts: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    for key, value in facts.items():
        if isinstance(value, dict):
            yield from (f"{indent}{key}:", *_lines(value, indent + "  ")) if value else ()
        elif value is not None:
            yield f"{indent}{key}: {value:,}" if type(value) is int else f"{indent}{key}: {value}"


def _table(layers: Sequence[LayerInfo]) -> list[str]:
    rows = [["layer", "type", "from", "width", "parameters", "multiply-adds", "loop", "shapes"]]
    for layer in layers:
        numbers = [f"{number:,}" for number in (layer.width, layer.parameters, layer.multiply_adds_per_frame)]
        shapes = ", ".join(f"{role} {'x'.join(map(str, shape))}" for role, shape in layer.shapes.items())
        rows.append(
            [layer.name, layer.type, ", ".join(layer.inputs), *numbers, str(layer.loop or ""), shapes]
        )
    return table_lines(rows, numbers=range(3, 7))
