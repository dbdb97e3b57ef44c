"""Counting a decoded set's errors as it goes, for the figures that `rescore` also reports."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, final

import numpy as np

from nnlm.errors import InputError
from nnlm.formats.nbest import read_sentences
from nnlm.formats.text import display_name, split_words
from nnlm.metrics.errors import ErrorRules, edit_errors
from nnlm.search.ctc.beam import Transcript
from nnlm.search.nbest import check_references, error_figures

log = logging.getLogger(__name__)

_STAGES = ("before", "after", "oracle")
_SAMPLE = 200  # utterances, in which letter case is looked at


@final
class References:
    """`source` names them in messages."""

    def __init__(self, texts: Mapping[str, str], source: object, rules: ErrorRules) -> None:
        self.texts, self.source, self.rules = texts, source, rules

    def units(self, key: str) -> list[str]:
        if key not in self.texts:
            raise InputError(
                f"{key!r:.100} is not in {self.source}; give a line of 'key words' for each utterance"
            )
        return self.rules.units(split_words(self.texts[key]))

    def errors(self, key: str, hypotheses: Sequence[list[str]]) -> list[int]:
        truth = self.units(key)
        return [edit_errors(truth, self.rules.units(words)) for words in hypotheses]

    def check(self, found: Mapping[str, list[str]], name: str) -> None:
        """Refuse references that cannot be compared with these utterances' words."""
        if any(truths := list(map(self.units, found))):
            hypotheses = list(map(self.rules.units, found.values()))
            check_references(Path(name), truths, hypotheses)


def read_references(path: Path, rules: ErrorRules) -> References:
    return References(read_sentences(path), display_name(path), rules)


@final
class Tally:
    """Before is the greedy result, and the oracle the best of the transcripts given."""

    def __init__(self, name: str, references: References | None) -> None:
        self._name, self._references = name, references
        self._counts = {"utterances": 0, "hypotheses": 0, "changed": 0}
        # A key, the errors of each stage, and the reference's length.
        self._rows: list[tuple[str, int, int, int, int]] = []
        self._sample: dict[str, list[str]] = {}

    def add(self, key: str, greedy: list[str], transcripts: Sequence[Transcript]) -> None:
        self._counts["utterances"] += 1
        self._counts["hypotheses"] += len(transcripts)
        self._counts["changed"] += greedy != transcripts[0].words
        if self._references:
            before, *after = self._references.errors(key, [greedy, *(each.words for each in transcripts)])
            self._rows.append((key, before, after[0], min(after), len(self._references.units(key))))
            if len(self._rows) <= _SAMPLE:
                self._sample[key] = transcripts[0].words
            if len(self._rows) == _SAMPLE:
                self._references.check(self._sample, self._name)

    def figures(self) -> dict[str, Any]:
        report = {"data": self._name, **self._counts}
        if not self._references:
            return report | {f"wer_{stage}": None for stage in _STAGES}
        rows = [row[1:] for row in sorted(self._rows)]  # the bootstrap depends on their order
        *stages, lengths = np.array(rows, np.int64).reshape(-1, 4).T
        source, listed = self._references.source, len(self._references.texts)
        if not lengths.any():
            raise InputError(f"{source} has no words that count, so there is no error rate")
        self._references.check(self._sample, self._name)
        if listed > len(lengths):
            log.warning(
                "%s: %d of %d references have no utterance in %s, and are left out",
                source,
                listed - len(lengths),
                listed,
                self._name,
            )
        return report | error_figures(dict(zip(_STAGES, stages, strict=True)), lengths)
