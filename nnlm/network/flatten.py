"""Unfold nested and repeated blocks into one list of layers whose sources are full names."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, final

from nnlm.config.model import BlockUse, ModelSettings
from nnlm.data.corpus.schema import FEATURES, TOKENS, Schema
from nnlm.errors import InputError, suggest
from nnlm.layers.base import Entry, Layer
from nnlm.layers.output import FIRST_OUTPUT
from nnlm.settings import UpdateOverrides

_MAX_LAYERS = 2000
_MAX_DEPTH = 32


@final
class Source(NamedTuple):
    name: str  # of a layer, or of a stream
    lag: int = 0
    stream: bool = False

    def __str__(self) -> str:
        return f"{self.name}@-{self.lag}" if self.lag else self.name


@final
@dataclass(frozen=True)
class FlatLayer:
    """A layer outside its blocks, under its full name."""

    name: str
    layer: Layer
    sources: list[Source]
    clip_scope: str  # the layer or block whose `clip` setting applies; empty for the run's


class _Reference(NamedTuple):
    text: str
    scope: str  # the prefix of names in the block where it was written
    reader: str


def model_error(layer: str, cause: object) -> InputError:
    return InputError(f"model: layer '{layer}': {cause}")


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
            repeat = entry.repeat if isinstance(entry, BlockUse) else 1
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

    def resolve(self, reference: _Reference, depth: int = 0) -> list[Source]:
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
                return [Source(scope + name, lag)]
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
        return [Source(stream, lag, stream=True)]


def _feeder(source: Source, layers: Mapping[str, FlatLayer]) -> Layer | None:
    """The layer that a source comes from, past any transparent ones."""
    for _ in layers:  # bounded, since a loop without a delay is only refused later
        if source.stream or source.lag:
            break
        before = layers[source.name]
        if not before.layer.transparent or len(before.sources) != 1:
            return before.layer
        source = before.sources[0]
    return None


def flatten(model: ModelSettings, schema: Schema) -> list[FlatLayer]:
    flattener = _Flattener(model, schema)
    flattener.add(model.layers, "", UpdateOverrides(), "")
    layers = {}
    for name, (layer, references, clip_scope) in flattener.layers.items():
        sources = [source for reference in references for source in flattener.resolve(reference)]
        layers[name] = FlatLayer(name, layer, sources, clip_scope)
    for each in layers.values():
        used = each.layer.sources_used([_feeder(source, layers) for source in each.sources])
        del each.sources[used:]
    return list(layers.values())
