"""Starting a run from another's model (`init_from`), perhaps with other words, symbols or columns."""

import hashlib
import json
import logging
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import final

import numpy as np
from numpy.typing import NDArray

from nnlm.backend.device import HostArray
from nnlm.config.run import Config, VocabularySettings
from nnlm.data.corpus.schema import (
    TOKENS,
    Match,
    Schema,
    StreamSpec,
    Weighted,
    choose_words,
    differences,
    match_columns,
    word_counts,
)
from nnlm.errors import InputError, first_few
from nnlm.layers.base import SymbolRows
from nnlm.layers.output import Output
from nnlm.layers.softmax import distribution
from nnlm.network.graph import Graph
from nnlm.network.parameters import initial_values
from nnlm.training.source_model import OutsideWeights, SourceGraph, SourceModel

log = logging.getLogger(__name__)

_RARE_SHARE = 0.1  # of the source's words
_KNOWN_WITHOUT_WIDTH = ("frontend", "splice_left", "splice_right", "subsample")


def adapted_tokens(old: StreamSpec, parts: Sequence[Weighted], settings: VocabularySettings) -> StreamSpec:
    """The source's `tokens`, with the vocabulary that the settings ask for."""
    if not settings.chooses_words:
        return replace(old, counts=word_counts(parts, old.text_vocabulary))
    rule = replace(settings.rule(), unknown=old.units.unknown)
    if old.units.kind == "sentencepiece":
        raise InputError("data.vocabulary: the SentencePiece model of init_from sets it; leave it out")
    if settings.extend and rule.size and rule.size < old.width:
        raise InputError(
            f"data.vocabulary.size is {rule.size:,}, but init_from already has {old.width:,} symbols; "
            "with extend, it counts those too"
        )
    vocabulary = choose_words(parts, rule, old.symbols if settings.extend else ())
    assert old.counts is not None
    places = old.text_vocabulary.ids(vocabulary.words)
    counts = _half_each(np.where(places < 0, 0, old.counts[places]), word_counts(parts, vocabulary))
    return replace(old, width=len(vocabulary), vocabulary=vocabulary.words, counts=counts)


def _half_each(old: NDArray[np.int64], new: NDArray[np.int64]) -> NDArray[np.int64]:
    """NCE lowers only the words that it draws, so the noise must also cover what the source predicts."""
    total = max(old.sum(), new.sum())
    return np.asarray(np.rint(old * (total / max(old.sum(), 1)) + new * (total / new.sum())), np.int64)


def word_tables(graph: Graph) -> dict[str, SymbolRows]:
    """The parameters with a row for each word."""
    tables = {}
    for name, spec in graph.parameters.items():
        if spec.by_symbol:
            node = graph.owners[name]
            stream = node.layer.stream if isinstance(node.layer, Output) else node.sources[0].name
            if stream == TOKENS:
                tables[name] = spec.by_symbol
    return tables


@final
class WordRows:
    """Known words keep their rows. New ones start from the donors: the unknown word and the rarest others."""

    def __init__(self, old: StreamSpec, new: StreamSpec) -> None:
        assert old.counts is not None and new.counts is not None
        self._places = old.text_vocabulary.ids(new.symbols)
        unknown = old.text_vocabulary.unknown
        if new.counts[new.text_vocabulary.unknown] and not old.counts[unknown]:
            self._places[new.text_vocabulary.unknown] = -1  # the source has learned only never to predict it
        self.is_new = self._places < 0
        seen = np.flatnonzero(old.counts)
        rising = seen[np.argsort(old.counts[seen], kind="stable")]
        rare = max(int(_RARE_SHARE * len(seen)), 0 if old.counts[unknown] else 1)
        self._donors = np.union1d(rising[:rare], [unknown])
        self._weights = old.counts[self._donors]  # so the unknown word prevails if it was common
        self._shifts = np.log(distribution(new.counts))[self.is_new, None] - self._donors_mean(
            np.log(distribution(old.counts))
        )

    def _donors_mean(self, values: HostArray) -> HostArray:
        return np.asarray(np.average(values[self._donors], axis=0, weights=self._weights))

    def moved(self, values: HostArray, kind: SymbolRows) -> HostArray:
        """A new word is as many times likelier than the donors as it is commoner."""
        rows = values[self._places]
        rows[self.is_new] = self._donors_mean(values) + (self._shifts if kind is SymbolRows.BIASES else 0)
        return rows


def _symbol_places(old: StreamSpec, new: StreamSpec) -> list[int] | None:
    """The old id of each new symbol, if they all have one."""
    if (old.vocabulary is None) != (new.vocabulary is None):
        return None
    ids = {symbol: index for index, symbol in enumerate(old.symbols)}
    return [ids[symbol] for symbol in new.symbols] if ids.keys() >= set(new.symbols) else None


def _inherited_symbols(old: StreamSpec, new: StreamSpec, is_input: bool) -> StreamSpec:
    places = _symbol_places(old, new)
    if places is None or new.counts is None:
        return old if is_input else new
    counts = np.zeros(old.width, np.int64)
    counts[places] = new.counts
    return replace(old, counts=counts)


def _inherited_numbers(name: str, old: StreamSpec, new: StreamSpec, source: SourceGraph) -> StreamSpec:
    match = match_columns(new.columns, old.columns)
    if old.width == new.width and match in (Match.SAME, Match.REORDERED):
        return old
    if name in source.needs.targets or name not in source.needs.inputs:
        return new  # another quantity, with units of its own
    if match is Match.RENAMED:
        changes = differences(new.columns, old.columns)
        log.warning("init_from: in '%s', %s; they are taken by position", name, changes)
        return replace(old, columns=new.columns)
    return old  # which the corpus will be refused for not matching


def _completed(old: StreamSpec, new: StreamSpec) -> StreamSpec:
    """Fill in the new data's facts where the source has none, as a file of weights may not."""
    old = old if old.width else replace(new, **{fact: getattr(old, fact) for fact in _KNOWN_WITHOUT_WIDTH})
    if old.symbolic != new.symbolic or (old.width != new.width and not old.symbolic):
        return old
    frontend = old.frontend or new.frontend
    if old.frontend and new.frontend and not old.symbolic:  # the model takes on the new data's rounding
        rounds = json.loads(new.frontend).get("round_samples", False)
        if json.loads(old.frontend).get("round_samples", False) != rounds:
            frontend = json.dumps(json.loads(old.frontend) | {"round_samples": rounds})
    return replace(old, span=new.span if old.span is None else old.span, frontend=frontend)


def inherit_schema(
    source: SourceGraph, new: Schema, parts: Sequence[Weighted], words: VocabularySettings
) -> Schema:
    """The weights need the old ids and units. Counts, for noise and priors, are the new data's."""
    schema = dict(new)
    for name in source.schema.keys() & new.keys():
        old, learned, is_input = source.schema[name], new[name], name in source.needs.inputs
        old = old if name == TOKENS else _completed(old, learned)
        if name == TOKENS:
            spec = adapted_tokens(old, parts, words)
        elif old.symbolic != learned.symbolic:
            spec = old if is_input else learned
        elif old.symbolic:
            spec = _inherited_symbols(old, learned, is_input)
        else:
            spec = _inherited_numbers(name, old, learned, source)
        schema[name] = replace(spec, missing=learned.missing, per_sequence=learned.per_sequence)
    return schema


def with_own_targets(graph: Graph, source: SourceGraph, learned: Schema) -> Schema:
    """A target whose output layers all start afresh has no use for the source's symbols or units."""
    schema = dict(graph.schema)
    for name in graph.needs.targets:
        if name == TOKENS or name in graph.needs.inputs:
            continue
        layers = [layer for layer, output in graph.outputs.items() if output.stream == name]
        if set(source.outputs).isdisjoint(layers):
            schema[name] = learned[name]
    return schema


def weights_digest(source: SourceModel) -> str:
    digest = hashlib.sha256()
    for _, values in sorted(source.parameters.items()):
        digest.update(values.tobytes())
    return digest.hexdigest()


def _shared_word_tables(graph: Graph, source: SourceModel) -> dict[str, SymbolRows]:
    if TOKENS not in source.graph.schema:
        return {}
    rows = (source.graph.schema[TOKENS].width,)
    theirs = {name for name, values in source.parameters.items() if values.shape[:1] == rows}
    return {name: kind for name, kind in word_tables(graph).items() if name in theirs}


def _respelled_outputs(graph: Graph, source: SourceModel) -> dict[str, tuple[list[str], list[str]]]:
    """The outputs' parameters that have a row for each of other symbols there than here, with both lists."""
    found = {}
    for name, output in graph.outputs.items():
        if output.stream == TOKENS or output.stream not in source.graph.schema:
            continue
        old, new = output.symbols(source.graph.schema), output.symbols(graph.schema)
        if old and new and old != new:
            for parameter in graph.nodes[name].parameters.values():
                if parameter in source.parameters and len(source.parameters[parameter]) == len(old):
                    found[parameter] = old, new
    return found


def _old_rows(old: list[str], new: list[str]) -> list[int]:
    """For each new symbol, the old one of its name, or else of its name in another case or form; or -1."""

    def folded(symbol: str) -> str:
        return unicodedata.normalize("NFC", symbol).casefold()

    exact = {symbol: row for row, symbol in enumerate(old)}
    alike = {folded(symbol): row for row, symbol in enumerate(old)}
    rows = [exact.get(symbol, alike.get(folded(symbol), -1)) for symbol in new]
    unused = set(range(len(old))).difference(rows)
    if rows.count(-1) == len(unused) == 1:  # one symbol was respelled
        rows[rows.index(-1)] = unused.pop()
    return rows


def _in_own_symbols(graph: Graph, source: SourceModel, seed: int) -> dict[str, HostArray]:
    respelled, moved = _respelled_outputs(graph, source), {}
    for name, values in initial_values(graph, seed) if respelled else ():
        if name in respelled:
            rows = np.array(_old_rows(*respelled[name]))
            moved[name] = np.where(rows[:, None] < 0, values, source.parameters[name][rows])
            kept = np.count_nonzero(rows >= 0)
            log.info(
                "init_from: in '%s', %d symbols keep their weights, and %d are new",
                name,
                kept,
                len(rows) - kept,
            )
    return moved


def check_fit(source: SourceModel, graph: Graph) -> None:
    shared = [name for name in graph.parameters if name in source.parameters]
    if not shared:
        raise InputError("init_from: none of its parameters has a name of this model's; see `nnlm info`")
    by_symbol = _shared_word_tables(graph, source).keys() | _respelled_outputs(graph, source).keys()
    misfits = []
    for name in shared:
        there, here = source.parameters[name].shape, graph.parameters[name].shape
        if there != here and not (name in by_symbol and there[1:] == here[1:]):
            hint = " (its transpose)" if there[::-1] == here else ""
            misfits.append(f"'{name}' has shape {there} there, and {here} here{hint}")
    if misfits:
        raise InputError(
            f"init_from: {first_few(misfits)}; undo that, or rename the layer to start it afresh"
        )


def _warn_of_undescribed_streams(graph: Graph, source: SourceModel) -> None:
    """Weights mean little without the ids and units that they were trained with."""
    if isinstance(source, OutsideWeights):
        for name in dict.fromkeys(graph.needs.inputs + graph.needs.targets):
            if not source.graph.schema.get(name, StreamSpec(0)).width:  # a frontend alone tells no units
                own = (
                    "symbols are numbered as in the data"
                    if graph.schema[name].symbolic
                    else "data.normalize applies"
                )
                extent = " in full" if name in source.graph.schema else ""
                log.warning("init_from: its metadata does not describe '%s'%s, so %s", name, extent, own)


def _warn_of_unused_symbols(graph: Graph, source: SourceGraph) -> None:
    for name, output in graph.outputs.items():
        old, new = source.schema.get(output.stream), graph.schema[output.stream]
        if name not in source.outputs or output.stream == TOKENS or not old:
            continue
        if old.counts is None or new.counts is None or old.symbols != new.symbols:
            continue
        if unused := np.count_nonzero((old.counts > 0) & (new.counts == 0)):
            log.warning(
                "init_from: '%s' keeps %d symbols that the new data lacks; to drop them, rename the layer",
                name,
                unused,
            )


def _warn_of_turning(graph: Graph, source: SourceGraph) -> None:
    old, new = source.schema.get(TOKENS), graph.schema.get(TOKENS)
    if old and new and old.backward != new.backward and TOKENS in graph.needs.targets:
        log.warning(
            "init_from: it reads %s, and this model the other way; to keep that, set data.reverse: %s",
            "backward" if old.backward else "forward",
            json.dumps(old.backward),
        )


def _in_own_vocabulary(graph: Graph, source: SourceModel) -> dict[str, HostArray]:
    given, tables = dict(source.parameters), _shared_word_tables(graph, source)
    if tables:
        old, new = source.graph.schema[TOKENS], graph.schema[TOKENS]
        rows, kept = WordRows(old, new), len(set(old.symbols).intersection(new.symbols))
        log.info(
            "init_from: %s of its %s symbols are kept, and %s are new",
            f"{kept:,}",
            f"{old.width:,}",
            f"{new.width - kept:,}",
        )
        given |= {name: rows.moved(given[name], kind) for name, kind in tables.items()}
    return given


def starting_values(
    config: Config, graph: Graph, source: SourceModel | None
) -> Iterator[tuple[str, HostArray]]:
    """Yield the source's weights by name, and initial values for those that it lacks."""
    own, given = graph.parameters, source.parameters if source else {}
    if source and config.data.vocabulary.chooses_words:
        given = _in_own_vocabulary(graph, source)
    if source:
        given = {**given, **_in_own_symbols(graph, source, config.training.seed)}
        for fate, names in (("start afresh", own.keys() - given), ("are not used", given.keys() - own)):
            if names:
                log.warning("init_from: these parameters %s: %s", fate, ", ".join(sorted(names)))
        _warn_of_undescribed_streams(graph, source)
        _warn_of_unused_symbols(graph, source.graph)
        _warn_of_turning(graph, source.graph)
    return ((name, given.get(name, values)) for name, values in initial_values(graph, config.training.seed))
