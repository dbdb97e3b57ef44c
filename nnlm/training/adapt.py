"""Starting a run from another's model (`init_from`), perhaps with other words, symbols or columns."""

import hashlib
import json
import logging
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import final

import numpy as np
from numpy.typing import NDArray

from nnlm.backend.device import HostArray
from nnlm.builtin import located
from nnlm.config.model import ModelSettings
from nnlm.config.run import Config, VocabularySettings
from nnlm.data.batching.aligned import Needs
from nnlm.data.corpus.schema import (
    TARGETS,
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
from nnlm.formats.tensor_file import is_tensor_file, read_metadata, read_tensors, saved_config
from nnlm.layers.base import SymbolRows
from nnlm.layers.output import Output
from nnlm.layers.softmax import distribution
from nnlm.network.checkpoint import load_checkpoint, read_streams
from nnlm.network.graph import Graph
from nnlm.network.parameters import initial_values

log = logging.getLogger(__name__)

_RARE_SHARE = 0.1  # of the source's words
_KNOWN_WITHOUT_WIDTH = ("frontend", "splice_left", "splice_right", "subsample")


@final
@dataclass(frozen=True)
class SourceModel:
    """This is what `init_from` names: a checkpoint, or a safetensors file with nnlm's parameter names."""

    parameters: Mapping[str, HostArray]
    schema: Schema  # that of a safetensors file may lack any stream
    needs: Needs
    outputs: Collection[str]  # of a safetensors file, all layers that have weights, since any may be one
    streamed: bool  # whether it was trained in that mode
    is_checkpoint: bool

    def digest(self) -> str:
        digest = hashlib.sha256()
        for _, values in sorted(self.parameters.items()):
            digest.update(values.tobytes())
        return digest.hexdigest()


def load_source(config: Config) -> SourceModel | None:
    if not config.init_from:
        return None
    if is_tensor_file(path := located(config.init_from)):
        return _load_weights(path, config.model)
    saved = load_checkpoint(path)
    graph, streamed = saved.graph, saved.config.training.mode == "streamed"
    return SourceModel(
        saved.parameters, graph.schema, graph.needs, graph.outputs, streamed, is_checkpoint=True
    )


def _load_weights(path: Path, model: ModelSettings) -> SourceModel:
    metadata, parameters = read_metadata(path), read_tensors(path)
    config = saved_config(metadata)
    try:
        schema = read_streams(metadata)
    except ValueError as error:
        raise InputError(f"init_from: {path}, in its metadata: {error}") from None
    entries = [entry for each in (model.layers, *model.blocks.values()) for entry in each]
    targets = [entry.target or TARGETS for entry in entries if isinstance(entry, Output)]
    needs = Needs(inputs=[name for name in schema if name not in targets], targets=targets)
    layers = [name.rpartition(".")[0] for name in parameters]
    training = config.get("training")
    streamed = isinstance(training, dict) and training.get("mode") == "streamed"
    return SourceModel(parameters, schema, needs, layers, streamed, is_checkpoint=False)


def with_chosen_words(learned: Schema, parts: Sequence[Weighted], settings: VocabularySettings) -> Schema:
    """Choose the vocabulary among the words of the corpora, where no source has one to inherit."""
    tokens = learned.get(TOKENS)
    if tokens is None:
        raise InputError("data.vocabulary applies to text, and data.train has none; leave it out")
    if tokens.units.kind == "sentencepiece":
        raise InputError("data.vocabulary: the SentencePiece model sets it; leave it out")
    vocabulary = choose_words(parts, replace(settings.rule(), unknown=tokens.units.unknown))
    counts = word_counts(parts, vocabulary)
    chosen = replace(tokens, width=len(vocabulary), vocabulary=vocabulary.words, counts=counts)
    return {**learned, TOKENS: chosen}


def _adapted_tokens(old: StreamSpec, parts: Sequence[Weighted], settings: VocabularySettings) -> StreamSpec:
    """Return the source's `tokens`, with the vocabulary that the settings ask for."""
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


def _inherited_symbols(old: StreamSpec, new: StreamSpec, is_input: bool) -> StreamSpec:
    """Keep the old ids if each new symbol has one."""
    ids = {symbol: index for index, symbol in enumerate(old.symbols)}
    are_known = (old.vocabulary is None) == (new.vocabulary is None) and ids.keys() >= set(new.symbols)
    if not are_known or new.counts is None:
        return old if is_input else new
    counts = np.zeros(old.width, np.int64)
    counts[[ids[symbol] for symbol in new.symbols]] = new.counts
    return replace(old, counts=counts)


def _inherited_numbers(name: str, old: StreamSpec, new: StreamSpec, source: SourceModel) -> StreamSpec:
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
    source: SourceModel, new: Schema, parts: Sequence[Weighted], words: VocabularySettings
) -> Schema:
    """The weights need the old ids and units. Counts, for noise and priors, are the new data's."""
    schema = dict(new)
    for name in source.schema.keys() & new.keys():
        old, learned, is_input = source.schema[name], new[name], name in source.needs.inputs
        old = old if name == TOKENS else _completed(old, learned)
        if name == TOKENS:
            if learned.units.cleans:  # as the source's, unless the config or the corpus has its own
                old = replace(old, frontend=old.units.cleaning(learned.units.text).frontend)
            spec = _adapted_tokens(old, parts, words)
        elif old.symbolic != learned.symbolic:
            spec = old if is_input else learned
        elif old.symbolic:
            spec = _inherited_symbols(old, learned, is_input)
        else:
            spec = _inherited_numbers(name, old, learned, source)
        schema[name] = replace(spec, missing=learned.missing, per_sequence=learned.per_sequence)
    return schema


def with_own_targets(graph: Graph, source: SourceModel, learned: Schema) -> Schema:
    """A target whose output layers all start afresh has no use for the source's symbols or units."""
    schema = dict(graph.schema)
    for name in graph.needs.targets:
        if name == TOKENS or name in graph.needs.inputs:
            continue
        layers = [layer for layer, output in graph.outputs.items() if output.stream == name]
        if set(source.outputs).isdisjoint(layers):
            schema[name] = learned[name]
    return schema


def _shared_word_tables(graph: Graph, source: SourceModel) -> dict[str, SymbolRows]:
    """Find the parameters that have a row for each word, both here and in the source."""
    if TOKENS not in source.schema:
        return {}
    tables, rows = {}, (source.schema[TOKENS].width,)
    for name, spec in graph.parameters.items():
        if spec.by_symbol and name in source.parameters and source.parameters[name].shape[:1] == rows:
            node = graph.owners[name]
            stream = node.layer.stream if isinstance(node.layer, Output) else node.sources[0].name
            if stream == TOKENS:
                tables[name] = spec.by_symbol
    return tables


def _respelled_outputs(graph: Graph, source: SourceModel) -> dict[str, tuple[list[str], list[str]]]:
    """Find the parameters of the outputs whose symbols have changed, each with the old and new symbols."""
    found = {}
    for name, output in graph.outputs.items():
        if output.stream == TOKENS or output.stream not in source.schema:
            continue
        old, new = output.symbols(source.schema), output.symbols(graph.schema)
        if old and new and old != new:
            for parameter in graph.nodes[name].parameters.values():
                if parameter in source.parameters and len(source.parameters[parameter]) == len(old):
                    found[parameter] = old, new
    return found


def _old_rows(old: list[str], new: list[str]) -> list[int]:
    """Find each new symbol among the old, if need be in another case or form. One that is absent gets -1."""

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
            kept, new = np.count_nonzero(rows >= 0), np.count_nonzero(rows < 0)
            log.info("init_from: in '%s', %d symbols keep their weights, and %d are new", name, kept, new)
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
    for name in dict.fromkeys(graph.needs.inputs + graph.needs.targets):
        if not source.schema.get(name, StreamSpec(0)).width:  # a frontend alone tells no units
            is_symbolic = graph.schema[name].symbolic
            own = "symbols are numbered as in the data" if is_symbolic else "data.normalize applies"
            extent = " in full" if name in source.schema else ""
            log.warning("init_from: its metadata does not describe '%s'%s, so %s", name, extent, own)


def _warn_of_unused_symbols(graph: Graph, source: SourceModel) -> None:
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


def _warn_of_turning(graph: Graph, source: SourceModel) -> None:
    old, new = source.schema.get(TOKENS), graph.schema.get(TOKENS)
    if old and new and old.backward != new.backward and TOKENS in graph.needs.targets:
        log.warning(
            "init_from: it reads %s, and this model the other way; to keep that, set data.reverse: %s",
            "backward" if old.backward else "forward",
            json.dumps(old.backward),
        )


def _in_own_vocabulary(graph: Graph, source: SourceModel) -> dict[str, HostArray]:
    """Known words keep their rows. New ones start from the donors: the unknown word and the rarest others."""
    if not (tables := _shared_word_tables(graph, source)):
        return {}
    old, new = source.schema[TOKENS], graph.schema[TOKENS]
    assert old.counts is not None and new.counts is not None
    kept = len(set(old.symbols).intersection(new.symbols))
    sizes = f"{kept:,} of its {old.width:,} symbols are kept, and {new.width - kept:,} are new"
    log.info("init_from: %s", sizes)

    places, unknown = old.text_vocabulary.ids(new.symbols), old.text_vocabulary.unknown
    if new.counts[new.text_vocabulary.unknown] and not old.counts[unknown]:
        places[new.text_vocabulary.unknown] = -1  # the source has learned only never to predict it
    is_new, seen = places < 0, np.flatnonzero(old.counts)
    rising = seen[np.argsort(old.counts[seen], kind="stable")]
    rare = max(int(_RARE_SHARE * len(seen)), 0 if old.counts[unknown] else 1)
    donors = np.union1d(rising[:rare], [unknown])
    mean = partial(np.average, axis=0, weights=old.counts[donors])  # a common unknown word prevails
    # A new word is as many times likelier than the donors as it is commoner.
    shifts = np.log(distribution(new.counts))[is_new, None] - mean(np.log(distribution(old.counts))[donors])
    moved = {}
    for name, kind in tables.items():
        values = source.parameters[name]
        moved[name] = values[places]
        moved[name][is_new] = mean(values[donors]) + (shifts if kind is SymbolRows.BIASES else 0)
    return moved


def starting_weights(config: Config, graph: Graph, source: SourceModel | None) -> dict[str, HostArray]:
    """Return the source's weights by name, and initial values for those that it lacks."""
    own, given = graph.parameters, dict[str, HostArray]()
    if source:
        given |= source.parameters
        if config.data.vocabulary.chooses_words:
            given |= _in_own_vocabulary(graph, source)
        given |= _in_own_symbols(graph, source, config.training.seed)
        for fate, names in (("start afresh", own.keys() - given), ("are not used", given.keys() - own)):
            if names:
                log.warning("init_from: these parameters %s: %s", fate, ", ".join(sorted(names)))
        if not source.is_checkpoint:
            _warn_of_undescribed_streams(graph, source)
        _warn_of_unused_symbols(graph, source)
        _warn_of_turning(graph, source)
    return {name: given.get(name, values) for name, values in initial_values(graph, config.training.seed)}
