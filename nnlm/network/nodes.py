"""Add the nodes that a model implies: its inputs, delays and concatenations, and fed-back targets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import final

from nnlm.config.model import ModelSettings
from nnlm.data.corpus.schema import Schema
from nnlm.errors import InputError, suggest
from nnlm.layers.base import Layer, Reads
from nnlm.layers.output import Output
from nnlm.layers.regression import Regression, Teacher
from nnlm.layers.taps import Taps
from nnlm.network.flatten import FlatLayer, Source, flatten, model_error

ALL_FRAMES = 2**31 - 1


@final
@dataclass
class Node:
    name: str  # nodes that the user did not write have a colon in theirs
    layer: Layer
    sources: list[Source]
    written: list[Source] = field(default_factory=list)  # the sources as the user gave them
    clip_scope: str = ""
    width: int = 0
    parameters: dict[str, str] = field(default_factory=dict)  # the layer's word for each, and its full name


@final
class NodeBuilder:
    """`known` is how many of a sequence's targets a model may read back; after them it reads its own output.

    By default it reads all, and falls back on its own output only if training had missing targets.
    """

    def __init__(self, model: ModelSettings, schema: Schema, known: int | None) -> None:
        self._model, self._schema, self._known = model, schema, known
        placed = flatten(model, schema)
        self._outputs = {each.name: each.layer for each in placed if isinstance(each.layer, Output)}
        self._check_outputs()
        reads = [source for each in placed for source in each.sources]
        undelayed = {source.name for source in reads if source.stream and not source.lag}
        self.predictors = {
            layer.stream: name
            for name, layer in reversed(self._outputs.items())
            if isinstance(layer, Regression) and layer.stream not in undelayed
        }
        self.lags = {s.name: max(t.lag for t in reads if t.name == s.name) for s in reads if s.lag}
        for name in model.initial:
            if name not in self.lags:
                hint = suggest(name, self.lags) if self.lags else "remove it"
                raise InputError(f"model.initial: nothing reads '{name}' with a delay; {hint}")
        self.nodes: dict[str, Node] = {}
        for each in placed:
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

    def _inputs(self, placed: FlatLayer) -> list[Source]:
        name, reads, sources = placed.name, placed.layer.reads, placed.sources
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
                self._tap(f"{name}:in{at}", [s]) if s.lag else self._signal(s)
                for at, s in enumerate(sources, 1)
            ]
        if delayed or (reads is Reads.JOINED and len(sources) > 1):
            return [self._tap(f"{name}:in", sources)]
        return list(map(self._signal, sources))

    def _tap(self, name: str, sources: Sequence[Source]) -> Source:
        initial = [f"{s.name}:initial" if s.lag and s.name in self._model.initial else None for s in sources]
        layer = Taps(lags=[source.lag for source in sources], initial=initial)
        self.nodes[name] = Node(name, layer, list(map(self._signal, sources)))
        return Source(name)

    def _signal(self, source: Source) -> Source:
        """The node that stands for a source."""
        name, layer = source.name, self._outputs.get(source.name)
        node: Node
        if (
            source.stream
            and name in self.predictors
            and (self._known is not None or self._schema[name].missing)
        ):
            teacher = Teacher(stream=name, frames=ALL_FRAMES if self._known is None else self._known)
            node = Node(f"{name}:known", teacher, [Source(self.predictors[name])])
        elif source.stream:
            node = Node(
                f"{name}:stream", Taps(lags=[0], initial=[None]), [Source(name, stream=True)]
            )  # zeroes holes
        elif layer and source.lag and self.warmup:
            node = Node(f"{name}:warmup", Teacher(stream=layer.stream, frames=self.warmup), [Source(name)])
        else:
            return source
        self.nodes.setdefault(node.name, node)
        return Source(node.name, source.lag)

    @property
    def warmup(self) -> int:
        """A sequence's first frames, which only fill the delay lines."""
        return self._model.warmup if self._known in (None, ALL_FRAMES) else self._known or 0
