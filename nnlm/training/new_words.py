"""Taking a trained language model to another vocabulary."""

from collections.abc import Sequence
from dataclasses import replace
from typing import final

import numpy as np
from numpy.typing import NDArray

from nnlm.backend.device import HostArray
from nnlm.config.run import VocabularySettings
from nnlm.data.corpus.combining import Weighted, choose_words, word_counts
from nnlm.data.corpus.schema import TOKENS, StreamSpec
from nnlm.errors import InputError
from nnlm.layers.base import SymbolRows
from nnlm.layers.output import Output
from nnlm.layers.softmax import distribution
from nnlm.network.graph import Graph

_RARE_SHARE = 0.1  # of the source's words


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
