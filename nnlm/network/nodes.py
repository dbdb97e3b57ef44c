"""Add the nodes that a model implies: its inputs, delays and concatenations, and fed-back targets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import final

from nnlm.config.model import ModelSettings
from nnlm.data.corpus.schema import Schema
from nnlm.errors import InputError, suggest
from nnlm.layers.base import Layer, Reads
from nnlm.layers.output import Output
from nnlm.layers.regression import Teacher
from nnlm.layers.taps import Taps
from nnlm.network.flatten import FlatLayer, Source, flatten, model_error

_ALL_FRAMES = 2**31 - 1


@final
@dataclass(frozen=True)
class Feedback:
    """When a model that reads its past targets gets its own predictions in their place.

    By default, only where a target is missing, and only if some were missing in training.
    """

    fills_gaps: bool = False  # also if training had none missing
    closed_after: int | None = None  # always, after this many frames of a sequence


@final
@dataclass
class Node:
    name: str
    layer: Layer
    sources: list[Source]
    written: list[Source] = field(default_factory=list)  # the sources as the user gave them
    clip_scope: str = ""
    implied_by: str | None = None  # if the user did not write it: the layer or stream that needs it
    width: int = 0
    parameters: dict[str, str] = field(default_factory=dict)  # the layer's word for each, and its full name

    @property
    def owner(self) -> str:
        """What the user knows it by."""
        return self.implied_by or self.name


@final
class NodeBuilder:
    """Makes a node for each layer, and for each thing that the layers imply."""

    def __init__(self, model: ModelSettings, schema: Schema, feedback: Feedback) -> None:
        self._model, self._schema, self._feedback = model, schema, feedback
        self.taught: list[str] = []  # the target streams that it reads back
        layers = flatten(model, schema)
        self._outputs = {each.name: each.layer for each in layers if isinstance(each.layer, Output)}
        self._check_outputs()
        reads = [source for each in layers for source in each.sources]
        undelayed = {source.name for source in reads if source.stream and not source.lag}
        self.predictors = {
            layer.stream: name
            for name, layer in reversed(self._outputs.items())
            if layer.readable and layer.stream not in undelayed
        }
        self.lags = {s.name: max(t.lag for t in reads if t.name == s.name) for s in reads if s.lag}
        for name in model.initial:
            if name not in self.lags:
                hint = suggest(name, self.lags) if self.lags else "remove it"
                raise InputError(f"model.initial: nothing reads '{name}' with a delay; {hint}")
        self.nodes: dict[str, Node] = {}
        for each in layers:
            self.nodes[each.name] = Node(
                each.name, each.layer, self._inputs(each), each.sources, each.clip_scope
            )

    def _check_outputs(self) -> None:
        if not self._outputs:
            raise InputError("model: it has no output; end it with a layer such as {type: softmax}")
        for name, output in self._outputs.items():
            for stream in filter(None, (output.stream, output.error_weights)):
                if stream not in self._schema:
                    raise model_error(name, f"there is no stream '{stream}'; {suggest(stream, self._schema)}")

    def _inputs(self, flat: FlatLayer) -> list[Source]:
        name, reads, sources = flat.name, flat.layer.reads, flat.sources
        symbols = [source for source in sources if source.stream and self._schema[source.name].symbolic]
        delayed = any(source.lag for source in sources)
        if reads is Reads.SYMBOLS:
            if len(sources) != 1 or not symbols or delayed:
                cause = "it reads one stream of symbols, such as 'tokens'; for earlier words, set 'context'"
                raise model_error(name, cause)
            return sources
        if symbols:
            raise model_error(name, f"'{symbols[0].name}' holds symbols; read it through an embedding")
        for source in sources:
            if not source.stream and source.name in self._outputs and not self._outputs[source.name].readable:
                raise model_error(name, f"it cannot read the output '{source.name}'; set its 'from'")
        if reads is Reads.APART:
            return [
                self._tap(name, f"in{at}", [s]) if s.lag else self._signal(s)
                for at, s in enumerate(sources, 1)
            ]
        if delayed or (reads is Reads.JOINED and len(sources) > 1):
            return [self._tap(name, "in", sources)]
        return list(map(self._signal, sources))

    def _imply(self, owner: str, role: str, layer: Layer, sources: list[Source]) -> str:
        """Add a node unless it is there. No name that a user can write has a colon."""
        name = f"{owner}:{role}"
        self.nodes.setdefault(name, Node(name, layer, sources, implied_by=owner))
        return name

    def _tap(self, reader: str, role: str, sources: Sequence[Source]) -> Source:
        initial = [f"{s.name}:initial" if s.lag and s.name in self._model.initial else None for s in sources]
        layer = Taps(lags=[source.lag for source in sources], initial=initial)
        return Source(self._imply(reader, role, layer, list(map(self._signal, sources))))

    def _teach(self, owner: str, role: str, stream: str, frames: int, predictor: str) -> str:
        if stream not in self.taught:
            self.taught.append(stream)
        return self._imply(owner, role, Teacher(stream=stream, frames=frames), [Source(predictor)])

    def _is_fed_back(self, stream: str) -> bool:
        may_be_unknown = self._feedback.fills_gaps or self._schema[stream].missing
        return stream in self.predictors and (may_be_unknown or self._feedback.closed_after is not None)

    def _signal(self, source: Source) -> Source:
        """The node that stands for a source."""
        name, closed_after = source.name, self._feedback.closed_after
        if source.stream and self._is_fed_back(name):
            frames = _ALL_FRAMES if closed_after is None else closed_after
            node = self._teach(name, "known", name, frames, self.predictors[name])
        elif source.stream:
            without_holes = Taps(lags=[0], initial=[None])
            node = self._imply(name, "stream", without_holes, [Source(name, stream=True)])
        elif name in self._outputs and source.lag and self.warmup:
            node = self._teach(name, "warmup", self._outputs[name].stream, self.warmup, name)
        else:
            return source
        return Source(node, source.lag)

    @property
    def warmup(self) -> int:
        """A sequence's first frames, which only fill the delay lines."""
        closed_after = self._feedback.closed_after
        return self._model.warmup if closed_after is None else closed_after
