"""From a model's settings to its nodes, in three steps.

1. `flatten` unfolds nested and repeated blocks into one list of layers whose sources are full names.
2. `NodeBuilder` adds the nodes that these imply: inputs, delays, concatenations and fed-back targets.
3. `schedule` finds the order in which the nodes run, and which of them form feedback loops.
"""

import graphlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, final

from nnlm.config.model import BlockUse, ModelSettings
from nnlm.data.corpus.schema import FEATURES, TOKENS, Schema
from nnlm.errors import InputError, suggest
from nnlm.layers.base import Block, Entry, Layer, Reads
from nnlm.layers.implied import Taps, Teacher
from nnlm.layers.output import FIRST_OUTPUT, Output
from nnlm.settings import UpdateOverrides

_MAX_LAYERS = 2000
_MAX_DEPTH = 32
_ALL_FRAMES = 2**31 - 1


@final
class Connection(NamedTuple):
    """One source of a layer, as `from` gives it."""

    name: str  # of a layer, or of a stream
    lag: int = 0
    stream: bool = False

    def __str__(self) -> str:
        return f"{self.name}@-{self.lag}" if self.lag else self.name


@final
@dataclass
class Node:
    """A layer outside its blocks, under its full name."""

    name: str
    layer: Layer
    sources: list[Connection]
    written: list[Connection] = field(default_factory=list)  # the sources as the user gave them
    clip_scope: str = ""  # the layer or block whose `clip` setting applies; empty for the run's
    implied_by: str | None = None  # if the user did not write it: the layer or stream that needs it
    width: int = 0
    parameters: dict[str, str] = field(default_factory=dict)  # the layer's word for each, and its full name

    @property
    def owner(self) -> str:
        """What the user knows it by."""
        return self.implied_by or self.name


class _Reference(NamedTuple):
    text: str
    scope: str  # the prefix of names in the block where it was written
    reader: str


def model_error(layer: str, cause: object) -> InputError:
    return InputError(f"model: layer '{layer}': {cause}")


@contextmanager
def blame(node: Node) -> Iterator[None]:
    """Turn a ValueError of a layer's methods into a message that names the layer."""
    try:
        yield
    except ValueError as error:
        raise model_error(node.name, error) from None


@final
class _Flattener:
    def __init__(self, model: ModelSettings, schema: Schema) -> None:
        self.blocks = model.blocks
        self.streams = schema
        self.default_input = TOKENS if TOKENS in schema and FEATURES not in schema else FEATURES
        self.layers: dict[str, tuple[Layer, list[_Reference], str]] = {}
        self.aliases: dict[str, list[_Reference]] = {}  # what a block's name, or its `input`, stands for

    def add(self, entries: Sequence[Entry], scope: str, outer: UpdateOverrides, clip_scope: str) -> str:
        """Returns the local name of the last entry."""
        previous, numbers = "input", Counter[str]()
        taken = {entry.name for entry in entries}
        for entry in entries:
            texts = entry.sources or [previous]
            repeat = entry.repeat if isinstance(entry, Block) else 1
            stem = entry.name or entry.default_name()
            for _ in range(repeat):
                previous = stem
                while not (entry.name and repeat == 1):
                    numbers[stem] += 1
                    unnumbered = stem == FIRST_OUTPUT and numbers[stem] == 1
                    previous = stem if unnumbered else f"{stem}{numbers[stem]}"
                    if previous not in taken:
                        break
                references = [_Reference(text, scope, scope + previous) for text in texts]
                inner_clip = scope + previous if entry.clip else clip_scope
                self._place(entry.within(outer), scope + previous, references, inner_clip)
                texts = [previous]
            if entry.name and repeat > 1:
                self._claim(scope + entry.name)
                self.aliases[scope + entry.name] = [_Reference(previous, scope, scope + entry.name)]
        return previous

    def _claim(self, name: str) -> None:
        if name.rpartition(".")[2] == "input":
            raise model_error(name, "'input' is what enters a block; choose another name")
        if name in self.layers or name in self.aliases:
            raise model_error(name, "this name is used twice; rename one of them")
        if len(self.layers) >= _MAX_LAYERS:
            raise InputError(f"model: it has more than {_MAX_LAYERS} layers; lower 'repeat'")

    def _place(self, entry: Entry, name: str, references: list[_Reference], clip_scope: str) -> None:
        self._claim(name)
        inner: Sequence[Entry] = entry.expand()
        if isinstance(entry, Layer) and not inner:
            self.layers[name] = entry.with_defaults(self.streams), references, clip_scope
            return
        if name.count(".") >= _MAX_DEPTH:
            cause = f"blocks are nested more than {_MAX_DEPTH} deep; does one contain itself?"
            raise model_error(name.partition(".")[0], cause)
        if isinstance(entry, BlockUse):
            if entry.block not in self.blocks:
                hint = suggest(entry.block, self.blocks) if self.blocks else "define it under 'blocks'"
                raise model_error(name, f"there is no block '{entry.block}'; {hint}")
            inner = self.blocks[entry.block]
        self.aliases[f"{name}.input"] = references
        self.aliases[name] = [_Reference(self.add(inner, f"{name}.", entry, clip_scope), f"{name}.", name)]

    def resolve(self, reference: _Reference, depth: int = 0) -> list[Connection]:
        """A name is looked up in its own block, then in those around it, then among the streams."""
        match = re.fullmatch(r"([^@\s]+)(?:@-(\d{1,6}))?", reference.text)
        if not match:
            raise model_error(reference.reader, f"cannot read '{reference.text}'; write name, or name@-k")
        if depth > 4 * _MAX_DEPTH:
            raise model_error(reference.reader, f"'{reference.text}' is defined by itself")
        name, lag, blocks = match[1], int(match[2] or 0), reference.scope.split(".")[:-1]
        scopes = ["".join(f"{block}." for block in blocks[:end]) for end in range(len(blocks), -1, -1)]
        for scope in scopes:
            if scope + name in self.layers:
                return [Connection(scope + name, lag)]
            if scope + name in self.aliases:
                found = [s for inner in self.aliases[scope + name] for s in self.resolve(inner, depth + 1)]
                if len(found) > _MAX_LAYERS:
                    raise model_error(reference.reader, f"it has more than {_MAX_LAYERS} sources")
                return [source._replace(lag=source.lag + lag) for source in found]
        stream = self.default_input if name == "input" else name
        if stream not in self.streams:
            known = [*self.layers, *self.aliases]
            visible = {
                full.removeprefix(scope) for full in known for scope in scopes if full.startswith(scope)
            }
            hint = suggest(stream, {name for name in visible if "." not in name} | set(self.streams))
            raise model_error(reference.reader, f"there is no layer or stream '{stream}'; {hint}")
        return [Connection(stream, lag, stream=True)]


def _feeder(source: Connection, layers: Mapping[str, Node]) -> Layer | None:
    """The layer that a source comes from, past any transparent ones."""
    for _ in layers:  # bounded, since a loop without a delay is only refused later
        if source.stream or source.lag:
            break
        before = layers[source.name]
        if not before.layer.transparent or len(before.sources) != 1:
            return before.layer
        source = before.sources[0]
    return None


def flatten(model: ModelSettings, schema: Schema) -> list[Node]:
    flattener = _Flattener(model, schema)
    flattener.add(model.layers, "", UpdateOverrides(), "")
    layers = {}
    for name, (layer, references, clip_scope) in flattener.layers.items():
        sources = [source for reference in references for source in flattener.resolve(reference)]
        layers[name] = Node(name, layer, sources, clip_scope=clip_scope)
    for each in layers.values():
        used = each.layer.sources_used([_feeder(source, layers) for source in each.sources])
        del each.sources[used:]
    return list(layers.values())


@final
class Feedback(NamedTuple):
    """When a model that reads its past targets gets its own predictions in their place.

    By default, only where a target is missing, and only if some were missing in training.
    """

    fills_gaps: bool = False  # also if training had none missing
    closed_after: int | None = None  # with that: everywhere after this many frames of a sequence


@final
class NodeBuilder:
    """Makes a node for each layer, and for each thing that the layers imply."""

    def __init__(self, model: ModelSettings, schema: Schema, feedback: Feedback) -> None:
        self._model, self._schema, self._feedback = model, schema, feedback
        # A sequence's first frames, which only fill the delay lines.
        self.warmup = model.warmup if feedback.closed_after is None else feedback.closed_after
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
            self.nodes[each.name] = replace(each, sources=self._inputs(each), written=each.sources)

    def _check_outputs(self) -> None:
        if not self._outputs:
            raise InputError("model: it has no output; end it with a layer such as {type: softmax}")
        for name, output in self._outputs.items():
            for stream in filter(None, (output.stream, output.error_weights)):
                if stream not in self._schema:
                    raise model_error(name, f"there is no stream '{stream}'; {suggest(stream, self._schema)}")

    def _inputs(self, flat: Node) -> list[Connection]:
        name, reads, sources = flat.name, flat.layer.reads, flat.sources
        symbols = [source for source in sources if source.stream and self._schema[source.name].symbolic]
        delayed = any(source.lag for source in sources)
        if reads is Reads.SYMBOLS:
            if len(sources) != 1 or not symbols or delayed:
                cause = "it reads one stream of symbols, as in from: tokens"
                cause += "; for earlier words, set 'context'" if delayed else ""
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

    def _imply(self, owner: str, role: str, layer: Layer, sources: list[Connection]) -> str:
        """Add a node unless it is there. No name that a user can write has a colon."""
        name = f"{owner}:{role}"
        self.nodes.setdefault(name, Node(name, layer, sources, implied_by=owner))
        return name

    def _tap(self, reader: str, role: str, sources: Sequence[Connection]) -> Connection:
        initial = [f"{s.name}:initial" if s.lag and s.name in self._model.initial else None for s in sources]
        layer = Taps(lags=[source.lag for source in sources], initial=initial)
        return Connection(self._imply(reader, role, layer, list(map(self._signal, sources))))

    def _teach(self, owner: str, role: str, stream: str, frames: int, predictor: str) -> str:
        if stream not in self.taught:
            self.taught.append(stream)
        return self._imply(owner, role, Teacher(stream=stream, frames=frames), [Connection(predictor)])

    def _signal(self, source: Connection) -> Connection:
        """Return the node that stands for a source."""
        name, (fills_gaps, closed_after) = source.name, self._feedback
        if source.stream and name in self.predictors and (fills_gaps or self._schema[name].missing):
            frames = _ALL_FRAMES if closed_after is None else closed_after
            node = self._teach(name, "known", name, frames, self.predictors[name])
        elif source.stream:
            without_holes = Taps(lags=[0], initial=[None])
            node = self._imply(name, "stream", without_holes, [Connection(name, stream=True)])
        elif name in self._outputs and source.lag and self.warmup:
            node = self._teach(name, "warmup", self._outputs[name].stream, self.warmup, name)
        else:
            return source
        return Connection(node, source.lag)


@final
class Stage(NamedTuple):
    """One layer that sees the whole chunk at once, or the layers of a loop, which run frame by frame."""

    nodes: list[Node]
    loop: bool


def ancestors(nodes: Mapping[str, Node], name: str) -> set[str]:
    """The layers that a layer's output depends on, at any delay."""
    found, pending = set[str](), [name]
    while pending:
        fresh = {source.name for source in nodes[pending.pop()].sources if not source.stream} - found
        found |= fresh
        pending += fresh
    return found


def schedule(nodes: Mapping[str, Node]) -> list[Stage]:
    immediate = {
        name: [source.name for source in node.sources if not source.stream and not source.lag]
        for name, node in nodes.items()
    }
    try:
        order = list(graphlib.TopologicalSorter(immediate).static_order())
    except graphlib.CycleError as error:
        cycle = [name for name in error.args[1][:-1] if not nodes[name].implied_by]
        cause = f"the loop {' -> '.join([*cycle, cycle[0]])} has no delay; read one of them as name@-1"
        raise model_error(cycle[0], cause) from None

    upstream = {name: ancestors(nodes, name) for name in order}
    stages: dict[frozenset[str], Stage] = {}
    for name in order:
        # The layers of a loop, and no others, share this set; it grows from each stage to those that read it.
        reach = frozenset(upstream[name] | {name})
        stages.setdefault(reach, Stage([], loop=name in upstream[name])).nodes.append(nodes[name])
    return [stages[key] for key in sorted(stages, key=len)]
