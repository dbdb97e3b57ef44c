"""Decoding a set of utterances, and writing what is asked for as each one ends."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple, final

import numpy as np

from nnlm.errors import InputError, option
from nnlm.formats.ctm import ctm_lines
from nnlm.formats.nbest import FirstPass, FolderWriter, Hypothesis
from nnlm.formats.nbest_json import JsonWriter
from nnlm.formats.problems import BadUtterance
from nnlm.progress import ProgressBar
from nnlm.search.ctc.beam import BeamSettings, Transcript, search_all
from nnlm.search.ctc.scores import Posteriors
from nnlm.search.spool import Spool
from nnlm.search.tally import Outcome, References, Search
from nnlm.search.terms import (
    ACOUSTIC,
    END_TO_END_LM_WEIGHT,
    LETTERS,
    LM,
    WORDS,
    Context,
    Language,
    Weights,
    search_in_context,
)

_TUNING_LIST = 30  # transcripts of each utterance
_ENOUGH_WORDS = 1000  # to judge the language model by, before the set ends


class Writers(NamedTuple):
    text: IO[bytes] | None = None
    nbest: FolderWriter | JsonWriter | None = None
    ctm: IO[bytes] | None = None
    frame_seconds: float = 0.0
    channel: int | None = None


_NO_WRITERS = Writers()


def untuned_weights(language: Language, given: Weights) -> Weights:
    return language.untuned(given, END_TO_END_LM_WEIGHT) | {LETTERS: given.get(LETTERS, 0.0)}


@final
class CtcSearch(Search):
    """`recordings` puts keys in context. Utterances that are searched so, or again, wait in the `spool`."""

    def __init__(
        self,
        name: str,
        references: References | None,
        settings: BeamSettings,
        utterances: Iterable[Posteriors],
        spool: Spool,
        list_size: int,
        recordings: Callable[[Mapping[str, str]], list[list[str]]] | None = None,
        writers: Writers = _NO_WRITERS,
    ) -> None:
        self.name, self.references, self.list_size = name, references, list_size
        self._settings, self._utterances, self._spool = settings, iter(utterances), spool
        self._find_recordings, self._recordings, self._writers = recordings, list[list[str]](), writers
        self._origins: dict[str, str] = {}  # of the keys in the spool
        self._language, self._alphabet = settings.words.language, settings.words.alphabet

    def untuned(self, given: Weights) -> Weights:
        return untuned_weights(self._language, given)

    def facts(self) -> dict[str, Any]:
        return {"recordings": len(self._recordings) or None}

    def outcomes(self, weights: Weights, tuning: bool) -> Iterator[Outcome]:
        if self._writers.nbest:
            self._writers.nbest.write_first_pass(
                FirstPass(weights[LM] if self._language.models else 0.0, weights[WORDS])
            )
        first_words = Counter[str]()
        for (key, scores), found in ProgressBar(
            self._transcripts(weights, tuning), unit=" utterances", leave=False, disable=None
        ):
            costs = {name: np.array([each.terms[name] for each in found]) for name in weights}
            costs[ACOUSTIC] = np.array([each.ac_cost - each.boost for each in found])
            yield Outcome(key, " ".join(self._alphabet.greedy(scores)), [each.text for each in found], costs)
            if first_words.total() < _ENOUGH_WORDS:
                first_words.update(self._alphabet.words(found[0].symbols))
                if first_words.total() >= _ENOUGH_WORDS:
                    self._check_words(first_words, weights)
            self._write(Posteriors(key, scores), found, weights)
        if first_words.total() < _ENOUGH_WORDS:  # a short set has not been checked yet
            self._check_words(first_words, weights)

    def _transcripts(self, weights: Weights, tuning: bool) -> Iterator[tuple[Posteriors, list[Transcript]]]:
        """Each utterance's best transcripts, in the order of reading."""
        settings, spool = self._settings._replace(weights=weights), self._spool
        count = max(self.list_size or 1, _TUNING_LIST if tuning else 1)
        if not tuning and not self._find_recordings:
            return search_all(settings, self._utterances, count)

        def replayed(keys: Iterable[str]) -> Iterator[Posteriors]:
            return (Posteriors(key, *spool.get(key)[1]) for key in keys)

        def search(keys: list[str], contexts: list[Context]) -> Iterator[tuple[list[str], None]]:
            for (key, _), transcripts in search_all(settings, replayed(keys), count, contexts):
                spool.put(f"{key} found", transcripts, [])
                yield self._alphabet.words(transcripts[0].symbols), None

        def found(key: str) -> list[Transcript]:
            return list(map(Transcript._make, spool.get(f"{key} found")[0]))

        for key, scores in self._utterances:  # they may have come from a pipe, or cost a network's work
            self._origins[key] = self.name
            spool.put(key, None, [scores])
        if not self._find_recordings:
            return search_all(settings, replayed(self._origins), count)
        self._recordings = self._recordings or self._find_recordings(self._origins)
        search_in_context(self._language, self._recordings, search)
        return ((utterance, found(utterance.key)) for utterance in replayed(self._origins))

    def _check_words(self, words: Counter[str], weights: Weights) -> None:
        if weights[LM] and not self._settings.words.is_closed:
            fix = (
                f"check its language, the order of the symbols, {option('blank')} and "
                f"{option('word_boundary')}, or decode without it"
            )
            self._language.refuse_foreign_words(words, self.name, fix)

    def _write(self, utterance: Posteriors, found: list[Transcript], weights: Weights) -> None:
        (key, scores), writers = utterance, self._writers
        if writers.text:
            writers.text.write(" ".join([key, *found[0].words]).encode() + b"\n")
            writers.text.flush()
        if writers.nbest:
            writers.nbest.write(key, [_hypothesis(each, weights) for each in found])
        if writers.ctm:
            try:
                timed = self._alphabet.timed_words(scores, found[0].symbols, writers.frame_seconds)
            except BadUtterance as problem:
                raise InputError(f"'{key}' {problem}; cut it into shorter utterances") from None
            writers.ctm.write(ctm_lines(key, timed, writers.channel).encode())


def _hypothesis(found: Transcript, weights: Weights) -> Hypothesis:
    """`ac_cost` takes the terms that a list's reader cannot work out, so that it ranks as the search did."""
    known = weights[LM] * found.lm_cost + weights[WORDS] * len(found.words)
    return Hypothesis(found.text, found.cost - known, found.lm_cost)
