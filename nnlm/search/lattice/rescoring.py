"""Rescoring sets of lattices, and the word error rates that result."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.errors import InputError
from nnlm.files import scratch_folder
from nnlm.formats.kaldi_lattices import LatticeWriter
from nnlm.formats.lattice import Lattice
from nnlm.formats.lattice_files import read_lattices
from nnlm.formats.nbest import find_references, read_sentences
from nnlm.formats.text import END, START, split_words
from nnlm.lm.ngram import Ngram
from nnlm.metrics.errors import ErrorRules, edit_errors
from nnlm.progress import ProgressBar
from nnlm.runtime.runtime import Runtime
from nnlm.search.lattice.expansion import Expansion, Limits, expand
from nnlm.search.lattice.paths import best_path, oracle_errors, ordered
from nnlm.search.lattice.scoring import LatticeScorer, ScoredArcs, in_groups
from nnlm.search.lattice.tuning import TuningSet, untuned
from nnlm.search.nbest import check_references, error_figures
from nnlm.search.weights import Weights

log = logging.getLogger(__name__)

KALDI_ACOUSTIC_SCALE = 0.1  # the default of Kaldi's decoders
_CHECKED_REFERENCES = 1000


@final
class LatticeSet:
    """A set's lattices, and what is kept of each once it has been read: its best words, and its errors."""

    def __init__(
        self, path: Path, words: Mapping[int, str] | None, reference_file: Path | None, rules: ErrorRules
    ) -> None:
        self.path, self._words, self._rules = path, words, rules
        self._reference_file = reference_file or find_references(path)
        self.references = read_sentences(self._reference_file) if self._reference_file else None
        self.keys: list[str] = []
        self.best: list[str] = []
        self._first: list[str] = []
        self._oracle_errors: list[int] = []
        self._empty: list[str] = []
        self._histories = self._bounded = 0

    def lattices(self) -> Iterator[Lattice]:
        """Ordered ones."""
        found = read_lattices(self.path, self._words)
        for lattice in ProgressBar(found, self.path.name, unit=" lattices", leave=False, disable=None):
            if self.references is not None and lattice.key not in self.references:
                raise InputError(
                    f"{lattice.where}: {lattice.key!r:.100} is not in {self._reference_file}; "
                    "both need the same keys"
                )
            yield ordered(lattice)

    def note_first_pass(self, lattice: Lattice, first: Sequence[str], expansion: Expansion) -> None:
        self.keys.append(lattice.key)
        self._first.append(" ".join(first))
        self._histories += len(expansion.parents) - 1
        self._bounded += expansion.bounded
        if not len(lattice.arcs.source):
            self._empty.append(lattice.key)
        if self.references is not None:
            spellings = [self._rules.units(_sentence([word])) for word in lattice.words]
            self._oracle_errors.append(oracle_errors(lattice.arcs, spellings, self._reference(-1)))

    def _reference(self, utterance: int) -> list[str]:
        assert self.references is not None
        return self._rules.units(split_words(self.references[self.keys[utterance]]))

    def errors(self, utterance: int, words: Sequence[str]) -> int:
        return edit_errors(self._reference(utterance), self._rules.units(_sentence(words)))

    def choose(self, arcs: ScoredArcs, words: Sequence[str], weights: Weights) -> None:
        """For the next utterance that has no choice yet."""
        self.best.append(" ".join(_path_words(arcs.label[arcs.best(weights)], words)))

    def figures(self) -> dict[str, Any]:
        if self._empty:
            log.warning(
                "%s: %d of %d lattices, such as '%s', are empty, and get an empty hypothesis",
                *(self.path, len(self._empty), len(self.keys), self._empty[0]),
            )
        report = {
            "data": str(self.path),
            "utterances": len(self.keys),
            "hypotheses": self._histories,
            "changed": sum(first != best for first, best in zip(self._first, self.best, strict=True)),
            "bounded": self._bounded,
            "empty": len(self._empty),
        }
        if self.references is None:
            return report | dict.fromkeys(("wer_before", "wer_after", "wer_oracle"))
        order = sorted(range(len(self.keys)), key=self.keys.__getitem__)  # the bootstrap depends on it
        lengths = np.array([len(self._reference(each)) for each in order])
        self._check_references(np.array(order)[lengths > 0][:_CHECKED_REFERENCES].tolist())
        stages = {
            stage: np.array([self.errors(each, split_words(texts[each])) for each in order])
            for stage, texts in (("before", self._first), ("after", self.best))
        }
        return report | error_figures(stages | {"oracle": np.array(self._oracle_errors)[order]}, lengths)

    def _check_references(self, sample: list[int]) -> None:
        hypotheses = [self._rules.units(split_words(self._first[each])) for each in sample]
        check_references(self.path, list(map(self._reference, sample)), hypotheses)
        extra = sorted(set(self.references or ()) - set(self.keys))
        if extra and len(self.keys) > 1:  # a single lattice is often looked up in a whole set's references
            log.warning(
                "%s: %d references, such as '%s', have no lattice in %s, and are left out",
                *(self._reference_file, len(extra), extra[0], self.path),
            )


def _sentence(words: Sequence[str]) -> list[str]:
    return [word for word in words if word not in ("", START, END)]


def _path_words(labels: HostArray, words: Sequence[str]) -> list[str]:
    return _sentence([words[label] for label in labels.tolist()])


@final
class Rescorer:
    """Without an `acoustic_scale`, it takes the one that the lattices state."""

    def __init__(
        self,
        runtime: Runtime,
        normalized: bool,
        ngram: Ngram | None,
        acoustic_scale: float | None,
        limits: Limits,
        rules: ErrorRules,
    ) -> None:
        if acoustic_scale is not None and not 0 <= acoustic_scale < math.inf:
            raise InputError(f"--acoustic-scale is {acoustic_scale:g}; give 0 or more")
        self._scorer = LatticeScorer(runtime, normalized, ngram)
        self._ngram, self._scale, self._limits, self._rules = ngram, acoustic_scale, limits, rules
        self._is_scale_given = acoustic_scale is not None

    def rescore(
        self,
        lattices: LatticeSet,
        tuning: LatticeSet | None,
        given: Mapping[str, float],
        writer: LatticeWriter | None,
    ) -> tuple[dict[str, str], dict[str, Any]]:
        """Each utterance's best hypothesis, and the report. Weights not `given` are tuned, or default."""
        weights = self._tune(tuning, given) if tuning else untuned(given, bool(self._ngram))
        tuning_report = tuning and tuning.figures()
        for lattice, arcs in self._scored(lattices):
            lattices.choose(arcs, lattice.words, weights)
            if writer:
                writer.write(lattice._replace(arcs=lattice.arcs._replace(graph=arcs.language_cost(weights))))
        self._scorer.oovs.report(f"{lattices.path} (with {tuning.path})" if tuning else str(lattices.path))
        report, sets = lattices.figures() | weights._asdict(), filter(None, (tuning, lattices))
        return dict(sorted(zip(lattices.keys, lattices.best, strict=True))), report | {
            "acoustic_scale": KALDI_ACOUSTIC_SCALE if self._scale is None else self._scale,
            "ngram_weight": None,
            "error_unit": self._rules.unit_of(
                text for each in sets for text in (each.references or {}).values()
            ),
            "tune": tuning_report,
        }

    def _tune(self, tuning: LatticeSet, given: Mapping[str, float]) -> Weights:
        with scratch_folder() as folder, (folder / "scored").open("w+b") as file:
            scored = TuningSet(file)
            for lattice, arcs in self._scored(tuning):
                scored.add(arcs, lattice.words)
            weights = scored.tune(tuning.errors, given, bool(self._ngram))
            for arcs, words in scored:
                tuning.choose(arcs, words, weights)
        return weights

    def _scored(self, lattices: LatticeSet) -> Iterator[tuple[Lattice, ScoredArcs]]:
        """Expanded lattices, in the order of reading."""
        for group in in_groups(self._expanded(lattice, lattices) for lattice in lattices.lattices()):
            for expansion, terms in zip(group, self._scorer.terms(group), strict=True):
                arcs = expansion.lattice.arcs
                acoustic = (self._scale or 0.0) * arcs.acoustic
                yield expansion.lattice, ScoredArcs(arcs.source, arcs.target, arcs.label, acoustic, terms)

    def _take_scale(self, lattice: Lattice) -> None:
        own = KALDI_ACOUSTIC_SCALE if lattice.acoustic_scale is None else lattice.acoustic_scale
        if self._scale is None:
            self._scale = own
            if lattice.acoustic_scale is None:
                log.warning("the acoustic scale is %g; give the decoder's as --acoustic-scale", own)
        elif not math.isclose(own, self._scale):
            raise InputError(
                f"{lattice.where} has an acoustic scale of {own:g}, and earlier lattices have "
                f"{self._scale:g}; give one for all as --acoustic-scale"
            )

    def _expanded(self, lattice: Lattice, owner: LatticeSet) -> Expansion:
        arcs = lattice.arcs
        if not self._is_scale_given and len(arcs.source):
            self._take_scale(lattice)
        cost = (self._scale or 0.0) * arcs.acoustic + arcs.graph
        first = _path_words(arcs.label[best_path(arcs.source, arcs.target, cost)[0]], lattice.words)
        self._scorer.count_oovs(self._rules.spoken(first))
        spoken = np.array([bool(self._rules.spoken(_sentence([word]))) for word in lattice.words])
        expansion = expand(lattice, cost, spoken, self._limits, self._ngram.order - 1 if self._ngram else 0)
        owner.note_first_pass(lattice, first, expansion)
        return expansion
