"""A language model as the searches use it: it takes a recognizer's words, and gives each a fair probability.

A word is respelled to the model's case, punctuation and script. If the model still lacks it, it has the
probability of the unknown words together, times that of its spelling.
"""

import math
import unicodedata
from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.text.cleaning import TextSettings, speller
from nnlm.data.text.units import AS_IT_IS, tags_among
from nnlm.formats.text import END, UNSPACED_SCRIPT
from nnlm.lm.base import LanguageModel, Tree
from nnlm.lm.mixture import WordMixture
from nnlm.lm.segmented import in_own_units
from nnlm.lm.spelling import Spelling, folded

_UNKNOWN_WORDS, _UNKNOWN_SYMBOLS = 0.03, 1e-5  # the least share of those, and of unknown letters or pieces
_FEW_WORDS = 300
_LEAST_SPELLING_WEIGHT = 0.6
_ENOUGH_KNOWLEDGE, _LEAST_TRUST = 15e6, 1 / 6  # the first is as 500,000 n-grams of 30 letters
_TAG_COST = 15.0  # for the spelling of <unk> or [noise], whose letters nobody said
_HOTWORD_COST = 11.5  # as one of 100,000 words
_STRAY_CASE = 0.015  # of a text's letters; ordinary text has more capitals
_SENTENCEPIECES_UNKNOWN = "\u2047"
_CACHED_WORDS = 1 << 16
_MARKS_APART = TextSettings(punctuation="separate")


class Recognizer(NamedTuple):
    """What is known of its output: a sample of its `words`, or its `symbols`, or neither."""

    words: Collection[str] = ()
    symbols: Sequence[str] = ()
    hotwords: Collection[str] = ()
    # Lists and lattices hold words that their recognizer has already judged, so their spelling counts half.
    spelling_weight: float = 0.5
    tokens: Sequence[str] = ()  # its symbols in order and with their marks, as it lists them
    spells_freely: bool = False  # whether the search may make up any word

    @property
    def has_one_case(self) -> bool:
        """Tags have a case of their own."""
        written = {*self.words, *self.symbols}
        text = "".join(written - tags_among(written))
        return text.islower() or text.isupper()


@final
class OpenVocabulary(LanguageModel):
    """Hotwords need no spelling, and are no OOVs."""

    def __init__(self, model: LanguageModel, recognizer: Recognizer) -> None:
        self._knowledge = model.size * len(model.symbols)
        model = in_own_units(model, recognizer.words, recognizer.tokens)
        self.model, self.name, self.symbols = model, model.name, model.symbols
        self.units = model.units.cleaning(AS_IT_IS)  # `clean` does that
        self.backward, self.reads_on = model.backward, model.reads_on
        self._recognizer, self._hotwords = recognizer, set(map(folded, recognizer.hotwords))
        self._ignores_case = recognizer.has_one_case  # then `i` may well be a cased model's `I`
        self._respelled = lru_cache(_CACHED_WORDS)(self._as_words if self.lists_words else self._as_letters)
        self._unknown_cost = lru_cache(_CACHED_WORDS)(self._cost_beyond_unknown)

        # An n-gram's <unk> is one unseen word, or has no probability at all. Here it stands for them all, and
        # gets what it lacks of their usual share from the other words.
        own = model.frequencies([self.units.unknown]).item()
        added = max(_UNKNOWN_SYMBOLS - own, 0.0)
        if self.lists_words:  # always some, as a model may rule <unk> out in one context and not in all
            added = max(_UNKNOWN_WORDS - own, _UNKNOWN_SYMBOLS)
        self.log_added, self.log_kept = math.log(added) if added else -math.inf, math.log1p(-added)
        self.unknown_guess = -math.log((1 - added) * own + added)  # its cost without any context

    @property
    def coverage(self) -> float:
        """From 0 to 1: how surely a word that it lacks was misheard. A small model lacks true ones too."""
        return 1 - math.sqrt(_FEW_WORDS / max(len(self.symbols), _FEW_WORDS)) if self.lists_words else 1.0

    @cached_property
    def trust(self) -> float:
        """The share of the usual weight that suits it untuned.

        A small vocabulary would draw a free search to its own words. A model of letters or pieces knows every
        word, so nothing else limits the harm of a weak one.
        """
        if self.lists_words:
            return (1 + self.coverage) / 2 if self._recognizer.spells_freely else 1.0
        symbols = sorted(self.symbols - tags_among(self.symbols))
        scripts, frequencies = list(map(_scripts, symbols)), self.model.frequencies(symbols)
        written = _scripts("".join([*self._recognizer.words, *self._recognizer.symbols]))
        foreign = frequencies @ [bool(written and each - written) for each in scripts]
        overlap = 1 - foreign / (frequencies @ list(map(bool, scripts)) or 1)
        return float(min(1.0, 2 * overlap, max(_LEAST_TRUST, math.sqrt(self._knowledge / _ENOUGH_KNOWLEDGE))))

    def start(self) -> Any:
        return self.model.start()

    def score(self, tree: Tree, keep: Sequence[int] = ()) -> tuple[HostArray, list[Any]]:
        log_probs, states = self.model.score(tree, keep)
        log_probs = log_probs + self.log_kept
        if unknown := np.flatnonzero(self.model.lacks(tree.labels)).tolist():
            spelling = [self._unknown_cost(tree.labels[at]) for at in unknown]
            log_probs[unknown] = np.logaddexp(log_probs[unknown], self.log_added) - spelling
        return log_probs, states

    def after(self, states: Sequence[Any], sentences: Sequence[Sequence[str]]) -> list[Any]:
        return self.model.after(states, list(map(self.clean, sentences)))

    def frequencies(self, symbols: Sequence[str]) -> HostArray:
        return self.model.frequencies(symbols)

    def lacks(self, symbols: Sequence[str]) -> HostArray:
        lacking = self.model.lacks(symbols)
        for at in np.flatnonzero(lacking).tolist() if self._hotwords and self.lists_words else ():
            lacking[at] = folded(symbols[at]) not in self._hotwords
        return lacking

    @property
    def cleans(self) -> bool:
        return True

    def clean(self, words: Sequence[str]) -> Sequence[str]:
        if _SENTENCEPIECES_UNKNOWN in words:  # as a mark, it would cost nothing
            words = [self.units.unknown if word == _SENTENCEPIECES_UNKNOWN else word for word in words]
        return [own for word in self.model.clean(words) for own in self._respelled(word)]

    @cached_property
    def variants(self) -> dict[str, list[str]]:
        """The model's words by their folded spelling, the commonest first."""
        words, found = sorted(self.symbols - {END}), dict[str, list[str]]()
        for key, word in zip(folded("\n".join(words)).split("\n"), words, strict=False):
            found.setdefault(key, []).append(word)
        alike = [word for each in found.values() if len(each) > 1 for word in each]
        if alike:
            frequency = dict(zip(alike, self.model.frequencies(alike).tolist(), strict=True))
            for each in found.values():
                each.sort(key=lambda word: -frequency.get(word, 0))
        return found

    @cached_property
    def spelling(self) -> Spelling:
        weight = _LEAST_SPELLING_WEIGHT + (1 - _LEAST_SPELLING_WEIGHT) * self.coverage
        words = [key for key in self.variants if key[:1] not in "<["]
        return Spelling(words, weight * self._recognizer.spelling_weight)

    def _as_words(self, word: str) -> Sequence[str]:
        if word == self.units.unknown or (word in self.symbols and not self._ignores_case):
            return (word,)
        if known := self.variants.get(folded(word)):
            return known[:1]
        parts = [word] if word.isalpha() else speller(_MARKS_APART, self.units.unknown).sentence([word])
        if not word.isascii():
            parts = UNSPACED_SCRIPT.sub(r" \g<0> ", " ".join(parts)).split()
        if parts != [word]:
            return [own for part in parts for own in self._as_part(part)]
        return self._as_part(word)

    def _as_part(self, part: str) -> Sequence[str]:
        """A word, a character of a script without spaces, or a mark, which goes if the model lacks it."""
        if known := self.variants.get(folded(part)):
            return (part,) if part in known and not self._ignores_case else known[:1]
        if tags_among([part]):
            return (part,)
        return () if all(map(_is_mark, part)) else (unicodedata.normalize("NFC", folded(part)),)

    def is_sole_reading(self, key: str) -> bool:
        """Whether every word that folds to this one of `variants` is scored as its first."""
        first, *others = self.variants[key]
        is_clean = first.isalpha() or self.model.clean([first]) == [first]
        is_one = first.isascii() or len(first) == 1 or not UNSPACED_SCRIPT.search(first)
        return is_clean and is_one and (not others or (self._ignores_case and not self.model.cleans))

    @cached_property
    def letters(self) -> frozenset[str]:
        """Those of the model's symbols."""
        return frozenset("".join(self.symbols - tags_among(self.symbols)))

    @cached_property
    def _case(self) -> str | None:
        """Return `lower` or `upper` if nearly all of the model's text is so."""
        symbols = sorted(self.symbols - tags_among(self.symbols))
        counts = [[sum(map(test, each)) for each in symbols] for test in (str.islower, str.isupper)]
        lower, upper = np.array(counts) @ self.model.frequencies(symbols)
        return "lower" if upper < _STRAY_CASE * lower else "upper" if lower < _STRAY_CASE * upper else None

    def _as_letters(self, word: str) -> Sequence[str]:
        letters, case = self.letters, self._case
        if tags_among([word]) or word == self.units.unknown:
            return (word,)
        if case == "upper":
            word = word.upper()
        elif case == "lower" or (self._ignores_case and word.isupper()):
            word = word.lower()
        if letters.issuperset(word):
            return (word,)
        word = unicodedata.normalize("NFC", word).replace("\u2019", "'")
        word = "".join(
            each if each in letters or each.lower() not in letters else each.lower() for each in word
        )
        kept = (each if each in letters or not _is_mark(each) else " " * (each != "'") for each in word)
        return "".join(kept).split()

    def _cost_beyond_unknown(self, symbol: str) -> float:
        if not self.lists_words:
            return 0.0
        if symbol == self.units.unknown or tags_among([symbol]):
            return _TAG_COST
        cost = self.spelling.cost(symbol)
        return min(cost, _HOTWORD_COST) if folded(symbol) in self._hotwords else cost

    def guesses(self, words: Sequence[str]) -> HostArray:
        """What each of its own words, or an unknown one, costs without any context."""
        costs = -np.log(self.model.frequencies(words)) - self.log_kept
        for at in np.flatnonzero(self.model.lacks(words)).tolist():
            costs[at] = self.unknown_guess + self._unknown_cost(words[at])
        return np.asarray(costs)


def _scripts(text: str) -> set[str]:
    """Those of its letters, such as LATIN."""
    return {unicodedata.name(each, "").partition(" ")[0] for each in set(text) if each.isalpha()}


def _is_mark(character: str) -> bool:
    """A broken character is none, or it would cost less than any whole one."""
    return unicodedata.category(character)[0] in "PS" and character != "\ufffd"


def open_vocabulary(model: LanguageModel, recognizer: Recognizer) -> LanguageModel:
    """The model, ready for this recognizer's words."""
    return model if parts_of(model) else OpenVocabulary(model, recognizer)


def parts_of(model: LanguageModel | None) -> list[OpenVocabulary]:
    """The one or more models that `open_vocabulary` made of this."""
    if isinstance(model, WordMixture):
        return [part for each in model.models for part in parts_of(each)]
    return [model] if isinstance(model, OpenVocabulary) else []
