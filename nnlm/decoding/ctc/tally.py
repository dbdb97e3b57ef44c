"""Counting a decoded set's errors as it goes, for the figures that `rescore` also reports."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, final

import numpy as np

from nnlm.decoding.ctc.beam import Transcript
from nnlm.decoding.nbest import gain_interval
from nnlm.errors import InputError
from nnlm.formats.kaldi_tables import read_table
from nnlm.formats.text import display_name, split_words, without_markers
from nnlm.metrics.errors import ErrorRules, edit_errors

_STAGES = ("before", "after", "oracle")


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


def read_references(path: Path, rules: ErrorRules) -> References:
    texts: dict[str, str] = {}
    for entry in read_table(path):
        if entry.key in texts:
            raise InputError(
                f"{entry.where}: an earlier line has the key {entry.key!r:.100}; keep one of them"
            )
        texts[entry.key] = " ".join(without_markers(entry.words()))
    return References(texts, display_name(path), rules)


@final
class Tally:
    """Before is the greedy result, and the oracle the best of the transcripts given."""

    def __init__(self, name: str, references: References | None) -> None:
        self._name, self._references = name, references
        self._counts = {"utterances": 0, "hypotheses": 0, "changed": 0}
        self._rows: list[
            tuple[int, int, int, int]
        ] = []  # the errors of each stage, and the reference's length

    def add(self, key: str, greedy: list[str], transcripts: Sequence[Transcript]) -> None:
        self._counts["utterances"] += 1
        self._counts["hypotheses"] += len(transcripts)
        self._counts["changed"] += greedy != transcripts[0].words
        if self._references:
            before, *after = self._references.errors(key, [greedy, *(each.words for each in transcripts)])
            self._rows.append((before, after[0], min(after), len(self._references.units(key))))

    def figures(self) -> dict[str, Any]:
        report = {"data": self._name, **self._counts}
        if not self._references:
            return report | {f"wer_{stage}": None for stage in _STAGES}
        *stages, lengths = np.array(self._rows, np.int64).reshape(-1, 4).T
        if not (words := int(lengths.sum())):
            raise InputError(f"{self._references.source} has no words that count, so there is no error rate")
        errors = {stage: int(counts.sum()) for stage, counts in zip(_STAGES, stages, strict=True)}
        report |= {"words": words} | {f"errors_{stage}": count for stage, count in errors.items()}
        report |= {f"wer_{stage}": 100 * count / words for stage, count in errors.items()}
        return report | {
            "gain": 100 * (errors["before"] - errors["after"]) / words,
            "gain_interval": gain_interval(stages[0] - stages[1], lengths),
        }
