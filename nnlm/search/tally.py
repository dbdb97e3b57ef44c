"""What every search gives, how its errors are counted, and the report."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.errors import InputError, first_few, option
from nnlm.formats.text import split_words
from nnlm.metrics.errors import ErrorRules, edit_errors
from nnlm.report import Report
from nnlm.requests.searching import Missing
from nnlm.search.terms import ALSO, CACHE, FIRST_PASS, LETTERS, LM, OOVS, SUBTRACT, Costs, Weights

log = logging.getLogger(__name__)

_RESAMPLES = 2000
_HOPELESS_RATE, _ENOUGH_WORDS = 90, 100
_LEAST_CHANGED = 10  # utterances whose errors changed; a bootstrap of fewer is far too sure
CHECKED_UTTERANCES = 200  # in which the hypotheses' spelling is looked at
_RATE_NAMES = {"char": ("CER", "characters"), "mixed": ("MER", "characters and words")}


class Outcome(NamedTuple):
    """What a search found for one utterance."""

    key: str
    before: str  # the recognizer's own choice
    texts: list[str]  # of the hypotheses
    costs: Costs  # of the same
    best: int = 0  # the winner among them
    # A lattice holds far more than these. It says how many words were scored, and its paths' fewest errors.
    scored_words: int | None = None
    oracle_errors: int | None = None


@final
class References:
    """Each utterance's right words. `source` names them in messages."""

    def __init__(self, texts: Mapping[str, str], source: object, rules: ErrorRules, missing: Missing) -> None:
        self.texts, self.source, self.rules, self.missing = texts, source, rules, missing
        self._is_settled = False

    def settle_rules(self, hypotheses: Iterable[str]) -> None:
        """Suit the rules to how these are spelled. Later calls change nothing, so all are counted alike."""
        if not self._is_settled:
            self.rules, self._is_settled = self.rules.relaxed_for(self.texts.values(), hypotheses), True

    def missing_from(self, keys: Collection[str], name: str) -> list[str]:
        """Return the keys that the set of this name lacks, if it may lack any.

        A file that is named after its one utterance is no set, and is only looked up in the references.
        """
        absent = sorted(self.texts.keys() - keys)
        if not absent or self.missing != "refuse":
            return absent
        if len(keys) == 1 and Path(name).is_file() and f"{Path(name).name}.".startswith(f"{min(keys)}."):
            return absent
        raise InputError(
            f"{name} has no utterance for {len(absent):,} of the {len(self.texts):,} references in "
            f"{self.source} ({first_few([f'{key!r:.100}' for key in absent], 3)}), and an error rate without "
            f"them could flatter. Give {option('missing', 'deletions')} to count their words as errors, or "
            f"{option('missing', 'skip')} if this is only a part of the set"
        )

    def units(self, key: str, where: str = "") -> list[str]:
        if key not in self.texts:
            raise InputError(
                f"{where}{key!r:.100} is not in {self.source}; give a line of 'key words' for each utterance"
            )
        return self.rules.units(split_words(self.texts[key]))

    def errors(self, key: str, texts: Iterable[str]) -> list[int]:
        truth = self.units(key)
        return [edit_errors(truth, self.rules.units(split_words(text))) for text in texts]


@dataclass(frozen=True, kw_only=True)
class SetReport(Report):
    """The figures of one set of utterances. Those that need references are None without them."""

    data: str
    utterances: int
    hypotheses: int
    changed: int  # utterances whose best words are not the recognizer's own
    recordings: int | None = None  # in context
    bounded: int | None = None  # lattices that reached the bound on the work
    empty: int | None = None  # lattices without a path
    acoustic_scale: float | None = None  # of lattices
    missing: int | None = None  # references that have no utterance
    missing_words: int | None = None  # theirs, as far as they are counted: in `words`, and as deletions
    error_unit: str = "word"
    ignored: list[str] | None = None  # "letter case" and "punctuation", if they made no errors
    words: int | None = None
    errors_before: int | None = None
    errors_after: int | None = None
    errors_oracle: int | None = None
    wer_before: float | None = None
    wer_after: float | None = None
    wer_oracle: float | None = None
    gain: float | None = None
    gain_interval: list[float] | None = None

    def summary(self, role: str = "") -> str:
        where = f", in {self.recordings:,} recording{'s' * (self.recordings > 1)}" if self.recordings else ""
        changes = f"{self.data}{role}: {self.changed:,} of {self.utterances:,} utterances changed{where}"
        if self.gain is None:
            return changes
        if self.missing:
            fate = f"{self.missing_words:,} deletions" if self.missing_words else "not counted"
            changes += f"; {self.missing:,} missing ({fate})"
        rate, units = _RATE_NAMES.get(self.error_unit, ("WER", "words"))
        bounds = " to ".join(f"{bound:.2f}" for bound in self.gain_interval or ())
        interval = f"95% interval {bounds}" if bounds else "too few changes for an interval"
        if self.ignored:
            changes += f"; {' and '.join(self.ignored)} ignored"
        return (
            f"{changes}\n  {rate} {self.wer_before:.2f}% before, {self.wer_after:.2f}% after, "
            f"{self.wer_oracle:.2f}% oracle over {self.words:,} {units}; gain {self.gain:.2f} ({interval})"
        )


@final
@dataclass(frozen=True, kw_only=True)
class SearchReport(SetReport):
    """What `rescore` and `decode` found, and with which weights."""

    ngram_weight: float | None  # the n-gram's share, where it is mixed with a network
    tune: SetReport | None
    weights: dict[str, Any]  # the keywords that repeat the search without tuning
    best: dict[str, str] = field(repr=False)  # each utterance's words

    def plain(self) -> dict[str, Any]:
        """Each weight has a key of its own, and the words are left out."""
        absent: dict[str, Any] = {
            LM: None,
            FIRST_PASS: 0.0,
            LETTERS: None,
            OOVS: None,
            CACHE: None,
            SUBTRACT: None,
            "weight": {},
        }
        plain = super().plain() | absent | self.weights
        plain["also_weights"] = plain.pop(ALSO, [])
        del plain["weights"], plain["best"]
        return plain

    def best_lines(self) -> bytes:
        """Lines of `key words`, sorted by key."""
        return "".join(f"{key} {text}".rstrip(" ") + "\n" for key, text in sorted(self.best.items())).encode()

    def summary(self, role: str = "") -> str:
        """The weights, as the options that would repeat them, and then a line or two for each set."""
        options = [option(name, value) for name, value in self.weights.items()]
        tuning = [self.tune.summary(" (tuning set)")] if self.tune else []
        return "\n".join(["weights: " + " ".join(options), *tuning, super().summary(role)])


class Search(ABC):
    """One set of utterances, and how to search it with any weights."""

    name: str
    references: References | None
    list_size: int | None = None  # the hypotheses that count for the oracle, if not all

    @abstractmethod
    def untuned(self, given: Weights) -> Weights:
        """A weight for each of its terms: the given one, or else what suits those."""

    @abstractmethod
    def outcomes(self, weights: Weights, tuning: bool) -> Iterable[Outcome]:
        """While `tuning`, it may be called again, and should list more hypotheses to learn from."""

    def facts(self) -> dict[str, Any]:
        """The fields of `SetReport` that only this kind of search has."""
        return {}

    @final
    def countable_outcomes(self, weights: Weights, tuning: bool) -> Iterator[Outcome]:
        """The outcomes, of which the first have shown the references how hypotheses are spelled."""
        found = iter(self.outcomes(weights, tuning))
        if not self.references:
            return found
        first = list(islice(found, CHECKED_UTTERANCES))
        self.references.settle_rules(each.before for each in first)
        return chain(first, found)


@final
class Tally:
    """It takes a search's outcomes as they come, and keeps only their best words and a few numbers."""

    def __init__(self, search: Search) -> None:
        self._search, self._name, self._references = search, search.name, search.references
        self.best: dict[str, str] = {}
        self._hypotheses = self._changed = 0
        self._rows: list[tuple[str, int, int, int, int]] = []  # key, words, and errors of the three stages

    def add(self, found: Outcome, errors: Sequence[int] = ()) -> None:
        """`errors` are those of its hypotheses, if they have been counted already."""
        key, references, texts = found.key, self._references, found.texts[: self._search.list_size]
        self.best[key] = texts[found.best]
        self._hypotheses += len(texts) if found.scored_words is None else found.scored_words
        self._changed += self.best[key] != found.before
        if not references:
            return
        errors = errors[: len(texts)] or references.errors(key, texts)
        oracle = min(errors) if found.oracle_errors is None else found.oracle_errors
        words, (before,) = len(references.units(key)), references.errors(key, [found.before])
        self._rows.append((key, words, before, errors[found.best], oracle))

    def report(self) -> SetReport:
        figures = self._search.facts() | (self._error_figures(self._references) if self._references else {})
        return SetReport(
            data=self._name,
            utterances=len(self.best),
            hypotheses=self._hypotheses,
            changed=self._changed,
            **figures,
        )

    def _error_figures(self, references: References) -> dict[str, Any]:
        missing = references.missing_from(self.best, self._name)
        deleted = {key: len(references.units(key)) for key in missing if references.missing == "deletions"}
        keyed = self._rows + [(key, count, count, count, count) for key, count in deleted.items()]
        rows = [row[1:] for row in sorted(keyed)]  # the bootstrap depends on their order
        words, *stages = np.array(rows, np.int64).reshape(-1, 4).T
        if not words.any():
            raise InputError(f"{references.source} has no words that count, so there is no error rate")
        figures: dict[str, Any] = {"words": int(words.sum()), "ignored": references.rules.disregarded}
        figures |= {"missing": len(missing), "missing_words": sum(deleted.values())}
        figures["error_unit"] = references.rules.unit_of(references.texts[key] for key, *_ in keyed)
        for stage, errors in zip(("before", "after", "oracle"), stages, strict=True):
            figures[f"errors_{stage}"] = int(errors.sum())
            figures[f"wer_{stage}"] = float(100 * errors.sum() / words.sum())
        if figures["wer_before"] > _HOPELESS_RATE and words.sum() >= _ENOUGH_WORDS:
            log.warning(
                f"{self._name}: the recognizer's own choices have {figures['wer_before']:.0f}% errors; check "
                f"that {references.source} has these utterances' references, in the same script and units"
            )
        saved = stages[0] - stages[1]
        figures["gain"] = float(100 * saved.sum() / words.sum())
        if np.count_nonzero(saved) >= _LEAST_CHANGED:
            low, high = gain_interval(saved, words)
            figures["gain_interval"] = [low, high] if low < high else None
        return figures


def gain_interval(saved: HostArray, words: HostArray) -> list[float]:
    """The 95% bootstrap interval of the fall in WER, from each utterance's errors saved and words."""
    random = np.random.default_rng(0)
    samples = (random.integers(len(words), size=len(words)) for _ in range(_RESAMPLES))
    gains = [100 * saved[sample].sum() / max(words[sample].sum(), 1) for sample in samples]
    return list(map(float, np.percentile(gains, [2.5, 97.5])))
