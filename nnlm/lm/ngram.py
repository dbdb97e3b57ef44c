"""An ARPA file or a KenLM binary as a language model."""

import os
from collections.abc import Iterable, Sequence
from copy import copy
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import StreamSpec
from nnlm.data.text.units import Units
from nnlm.data.text.vocabulary import VocabularyRule
from nnlm.errors import InputError
from nnlm.formats import arpa
from nnlm.formats.text import END, START, UNKNOWN, split_words, without_markers
from nnlm.lm.base import LanguageModel, ScoredText, Tree
from nnlm.lm.kenlm_binary import KenlmBinary, is_kenlm_binary
from nnlm.lm.ngram_table import NgramTable
from nnlm.outputs import note_input

_CLOSED_BELOW = 1e-90  # a probability of <unk> that stands for zero
_UNSEEN_FREQUENCY = 1e-7  # that of <unk> will not do, since it may stand for thousands of words
_LINES_AT_ONCE = 2000
_NOMINAL_TOKENS = 1e12  # a file does not say how long its training text was


def is_ngram_file(path: Path) -> bool:
    return path.is_file() and (is_kenlm_binary(path) or arpa.is_arpa(path))


def _open(path: Path) -> tuple[NgramTable | KenlmBinary, Units | None]:
    """Return the model, and the units that its file states."""
    if is_kenlm_binary(path):
        return KenlmBinary(path), None
    with arpa.open_arpa(path) as reader:
        try:
            units = None if reader.frontend is None else Units(reader.frontend)
            rule = VocabularyRule(unknown=units.unknown if units else UNKNOWN)  # which checks that word
        except InputError as error:
            raise InputError(f"{path}, after '{arpa.UNITS_COMMENT}': {error}") from None
        return NgramTable(reader, rule.unknown), units


@final
class Ngram(LanguageModel):
    """Mixed with a network, `weight` is its share of each probability, and `unknown` its literal `<unk>`.

    A file that states no units is taken for one of plain words or, in a mixture, of the network's symbols.
    """

    def __init__(self, path: str | os.PathLike[str], weight: float = 0.5, unknown: str = UNKNOWN) -> None:
        if not 0 <= weight <= 1:
            raise InputError(f"the n-gram's weight is {weight}; give one from 0 to 1")
        self.path, self.name, self.weight, self.unknown = Path(path), str(path), weight, unknown
        if not self.path.is_file():
            raise InputError(f"the n-gram model {path} is not a file; check the path")
        note_input(self.path)
        self._model, stated = _open(self.path)
        own_unknown, *words = self._model.words
        self.states_units, self.units = bool(stated), stated or Units.of("words", unknown=own_unknown)
        self.symbols = frozenset(words) - {START}
        self._check_unknown()
        self.order, self.counts = self._model.order, self._model.counts
        self.size = sum(self.counts) if self.counts else self.size
        self.is_closed = bool(self._unigrams([own_unknown]) < _CLOSED_BELOW)

    @staticmethod
    def of(given: "Ngram | str | os.PathLike[str]", weight: float | None, unknown: str | None) -> "Ngram":
        """A file's model, or a copy of an open one, which itself keeps its weight and its unknown word."""
        ngram = copy(given) if isinstance(given, Ngram) else Ngram(given)
        note_input(ngram.path)
        ngram.weight, ngram.unknown = ngram.weight if weight is None else weight, unknown or ngram.unknown
        ngram._check_unknown()
        return ngram

    @property
    def identity(self) -> tuple[Any, float, str]:
        """It is equal for copies that mix alike."""
        return self._model, self.weight, self.unknown

    @property
    def table(self) -> NgramTable | None:
        """What compiled code can query. A KenLM binary has none."""
        return self._model if isinstance(self._model, NgramTable) else None

    def _check_unknown(self) -> None:
        if self.unknown not in (*arpa.UNKNOWNS, self.units.unknown) and self.unknown not in self.symbols:
            raise InputError(
                f"{self.path} has no word '{self.unknown}'; give its own spelling of a literal {UNKNOWN}"
            )

    @cached_property
    def spec(self) -> StreamSpec:
        """What a network's checkpoint would say of its tokens. The 1-grams stand in for their counts."""
        listed = (word for word in self._model.words[1:] if word != START)
        words = list(dict.fromkeys([self.units.unknown, *listed]))
        counts = np.ceil(_NOMINAL_TOKENS * self._unigrams(words)).astype(np.int64)
        return StreamSpec(len(words), words, counts, frontend=self.units.frontend)

    def start(self) -> Any:
        return self._model.start

    def score(self, tree: Tree, keep: Sequence[int] = ()) -> tuple[HostArray, list[Any]]:
        return self._model.score(*tree, keep)

    def _unigrams(self, symbols: Sequence[str]) -> HostArray:
        return np.exp(self.score(Tree([self._model.empty], [0] * len(symbols), symbols))[0])

    def frequencies(self, symbols: Sequence[str]) -> HostArray:
        unigrams = self._unigrams(symbols)
        for at in np.flatnonzero(self.lacks(symbols)).tolist():
            unigrams[at] = unigrams[at] if symbols[at] == self.units.unknown else _UNSEEN_FREQUENCY
        return unigrams

    def score_sentences(
        self, states: Sequence[Any], sentences: Iterable[Sequence[str]], keep_ends: bool = False
    ) -> ScoredText:
        """A table scores a word faster than Python could find that two sentences share it."""
        table, sentences = self._model, list(sentences)
        if isinstance(table, NgramTable):
            spelled, symbols = list(map(self.units.encode, sentences)), list[str]()
            for each in spelled:
                symbols += each
                symbols.append(END)
            ids, bounds = table.index.number_sentences(list(map(" ".join, spelled)))
            if (np.diff(bounds) - 1).tolist() == list(map(len, spelled)):  # no symbol holds a space
                log_probs, ends = table.score_chains(states, ids, bounds, keep_ends)
                return ScoredText(symbols, log_probs, ids < arpa.END_ID, bounds, ends)
        return super().score_sentences(states, sentences, keep_ends)

    def score_lines(self, lines: Iterable[str]) -> list[float]:
        """Return each line's log-probability. Lines of plain words are split in compiled code."""
        waiting, totals = iter(lines), list[float]()
        while batch := list(islice(waiting, _LINES_AT_ONCE)):
            totals += self._totals(batch).tolist()
        return totals

    def _totals(self, lines: Sequence[str]) -> HostArray:
        table, states = self._model, [self.start()] * len(lines)
        if isinstance(table, NgramTable) and not self.states_units:
            ids, bounds = table.index.number_sentences(lines)
            if np.count_nonzero((ids == arpa.START_ID) | (ids == arpa.END_ID)) == len(lines):  # no markers
                return np.add.reduceat(table.score_chains(states, ids, bounds)[0], bounds[:-1])
        scored = self.score_sentences(states, (without_markers(split_words(line)) for line in lines))
        return np.add.reduceat(scored.log_probs, scored.bounds[:-1])
