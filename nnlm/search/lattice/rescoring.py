"""Rescoring a set of lattices: expand each, give its arcs their costs, and find its best path."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, pairwise, repeat
from pathlib import Path
from typing import Any, NamedTuple, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.errors import InputError, option
from nnlm.formats.lattice import Arcs, Lattice, LatticeWriter
from nnlm.formats.lattice_files import read_lattices
from nnlm.formats.recordings import find_recordings
from nnlm.formats.text import END, START, split_words
from nnlm.lm.base import Tree
from nnlm.metrics.errors import ErrorRules
from nnlm.progress import ProgressBar
from nnlm.search.lattice.expansion import Expansion, Limits, expand
from nnlm.search.lattice.paths import best_path, oracle_errors, ordered
from nnlm.search.spool import Spool
from nnlm.search.tally import Outcome, References, Search
from nnlm.search.terms import (
    ACOUSTIC,
    FIRST_PASS,
    LM,
    OOVS,
    WORDS,
    Context,
    Costs,
    Language,
    Weights,
    search_in_context,
    total_cost,
)

log = logging.getLogger(__name__)

KALDI_ACOUSTIC_SCALE = 0.1  # the default of Kaldi's decoders
_MODELS_WEIGHT = 0.5
_ARCS_AT_ONCE, _LATTICES_AT_ONCE = 300_000, 64


class _Expanded(NamedTuple):
    """A lattice that is ready to be scored, and what its first pass gave."""

    expansion: Expansion
    before: str
    oracle_errors: int | None
    history_costs: Costs = {}  # of each history's last word, once they are scored


@final
class LatticeReader:
    """What all sets share. Without an `acoustic_scale`, it takes the one that the lattices state."""

    def __init__(
        self,
        words: Mapping[int, str] | None,
        acoustic_scale: float | None,
        limits: Limits,
        rules: ErrorRules,
    ) -> None:
        self._words, self._limits, self.rules = words, limits, rules
        self._scale, self._is_scale_given = acoustic_scale, acoustic_scale is not None

    @property
    def acoustic_scale(self) -> float:
        return KALDI_ACOUSTIC_SCALE if self._scale is None else self._scale

    def read(self, path: Path, references: References | None) -> Iterator[_Expanded]:
        found = ProgressBar(
            read_lattices(path, self._words), path.name, unit=" lattices", leave=False, disable=None
        )
        passes: Iterator[tuple[Lattice, HostArray, str]]
        passes = (self._first_pass(ordered(lattice), references) for lattice in found)
        if references:  # the oracle needs their rules
            first = list(islice(passes, _LATTICES_AT_ONCE))
            references.settle_rules(before for *_, before in first)
            passes = chain(first, passes)
        for lattice, cost, before in passes:
            oracle = None
            if references:
                spellings = [references.rules.units(_sentence([word])) for word in lattice.words]
                truth = references.units(lattice.key, f"{lattice.where}: ")
                oracle = oracle_errors(lattice.arcs, spellings, truth)
            spoken = np.array([bool(self.rules.spoken(_sentence([word]))) for word in lattice.words])
            yield _Expanded(expand(lattice, cost, spoken, self._limits), before, oracle)

    def _first_pass(self, lattice: Lattice, references: References | None) -> tuple[Lattice, HostArray, str]:
        """The lattice, its arcs' costs, and its best path's words."""
        if references:  # refuse a lattice without one before any warning
            references.units(lattice.key, f"{lattice.where}: ")
        arcs = lattice.arcs
        if not self._is_scale_given and len(arcs.source):
            self._take_scale(lattice)
        cost = self.acoustic_scale * arcs.acoustic + arcs.graph
        return lattice, cost, _path_text(lattice, best_path(arcs.source, arcs.target, cost)[0])

    def _take_scale(self, lattice: Lattice) -> None:
        own = KALDI_ACOUSTIC_SCALE if lattice.acoustic_scale is None else lattice.acoustic_scale
        if self._scale is None:
            self._scale = own
            if lattice.acoustic_scale is None:
                log.warning(
                    "the acoustic scale is %g; give the decoder's as %s", own, option("acoustic_scale")
                )
        elif not math.isclose(own, self._scale):
            raise InputError(
                f"{lattice.where} has an acoustic scale of {own:g}, and earlier lattices have "
                f"{self._scale:g}; give one for all as {option('acoustic_scale')}"
            )


@final
class LatticeSearch(Search):
    """Lattices that are searched again, or in context, wait in the `spool`. Others pass through."""

    def __init__(
        self,
        path: Path,
        references: References | None,
        language: Language,
        reader: LatticeReader,
        spool: Spool,
        context: bool,
        writer: LatticeWriter | None = None,
    ) -> None:
        self.name, self.references, self._path, self._context = str(path), references, path, context
        self._language, self._reader, self._spool, self._writer = language, reader, spool, writer
        self._recordings: list[list[str]] = []
        self._bounded, self._empty, self._has_checked_words = set[str](), set[str](), False

    def untuned(self, given: Weights) -> Weights:
        """The first pass's model makes as much room as the new ones take: as an n-gram, or as graph cost."""
        weights = self._language.untuned(given, _MODELS_WEIGHT)
        rest = max(0.0, round(1 - self._language.models_weight(weights), 12))
        kept = 1.0 if self._language.subtracted else rest
        return {LM: weights[LM], FIRST_PASS: given.get(FIRST_PASS, kept)} | weights

    def facts(self) -> dict[str, Any]:
        counts = {"bounded": len(self._bounded), "empty": len(self._empty)}
        return counts | {
            "recordings": len(self._recordings) or None,
            "acoustic_scale": self._reader.acoustic_scale,
        }

    def outcomes(self, weights: Weights, tuning: bool) -> Iterator[Outcome]:
        is_first = not self._spool.offsets
        tried = [weights, *(_nearby(weights, self._language.models_weight(weights)) if tuning else ())]
        for each in self._scored(weights, tuning):
            lattice, costs = each.expansion.lattice, self._arc_costs(each)
            paths = [self._best_path(each, costs, one) for one in tried]
            if self._writer:
                graph = total_cost(costs | {ACOUSTIC: np.zeros_like(lattice.arcs.graph)}, weights)
                self._writer.write(lattice._replace(arcs=lattice.arcs._replace(graph=graph)))
            if each.expansion.bounded:
                self._bounded.add(lattice.key)
            if not len(lattice.arcs.source):
                self._empty.add(lattice.key)
            yield Outcome(
                lattice.key,
                each.before,
                [_path_text(lattice, path) for path in paths],
                {name: np.array([values[path].sum() for path in paths]) for name, values in costs.items()},
                scored_words=len(each.expansion.parents) - 1,
                oracle_errors=each.oracle_errors,
            )
        if is_first and self._empty:
            log.warning(
                "%s: %d lattices, such as '%s', are empty, and get an empty hypothesis",
                *(self.name, len(self._empty), min(self._empty)),
            )

    def _arc_costs(self, each: _Expanded) -> Costs:
        arcs = each.expansion.lattice.arcs
        costs = {name: values[each.expansion.ends] for name, values in each.history_costs.items()}
        return costs | {ACOUSTIC: self._reader.acoustic_scale * arcs.acoustic, FIRST_PASS: arcs.graph}

    def _best_path(self, each: _Expanded, costs: Costs, weights: Weights) -> HostArray:
        arcs = each.expansion.lattice.arcs
        return best_path(arcs.source, arcs.target, total_cost(costs, weights))[0]

    def _scored(self, weights: Weights, tuning: bool) -> Iterator[_Expanded]:
        """The lattices with their costs, in the order of reading."""
        spool = self._spool
        lattices = self._reader.read(self._path, self.references) if not spool.offsets else iter(())
        if not self._context:
            lattices = self._with_costs(zip(lattices, repeat(self._language.start())))
            if not tuning:
                return lattices
        for each in lattices:
            _put(spool, each)
        if self._context:
            self._score_in_context(weights)
        return (_get(spool, key) for key in spool.offsets)

    def _score_in_context(self, weights: Weights) -> None:
        def search(keys: list[str], contexts: list[Context]) -> Iterator[tuple[list[str], None]]:
            for each in self._with_costs(
                zip((_get(self._spool, key) for key in keys), contexts, strict=True)
            ):
                _put(self._spool, each)
                path = self._best_path(each, self._arc_costs(each), weights)
                yield self._reader.rules.spoken(split_words(_path_text(each.expansion.lattice, path))), None

        if not self._recordings:
            origins = dict.fromkeys(self._spool.offsets, self.name)
            self._recordings = find_recordings(origins, self._path)
        search_in_context(self._language, self._recordings, search)

    def _with_costs(self, lattices: Iterable[tuple[_Expanded, Context]]) -> Iterator[_Expanded]:
        """They are scored in groups that are large enough to fill a network's lanes, and no larger."""
        group, arcs = [], 0
        for pair in lattices:
            group.append(pair)
            arcs += len(pair[0].expansion.ends)
            if arcs >= _ARCS_AT_ONCE or len(group) == _LATTICES_AT_ONCE:
                yield from self._score_group(*zip(*group, strict=True))
                group, arcs = [], 0
        if group:
            yield from self._score_group(*zip(*group, strict=True))

    def _score_group(self, group: Sequence[_Expanded], contexts: Sequence[Context]) -> Iterator[_Expanded]:
        """One tree has all their histories. Each lattice's empty history is a root."""
        parents, words, bounds = list[int](), list[str](), [0]
        for root, (lattice, _, own_parents, labels, _) in enumerate(each.expansion for each in group):
            parents += np.where(own_parents, own_parents - 1 + len(group) + len(words), root)[1:].tolist()
            words += map([*lattice.words, END].__getitem__, labels[1:].tolist())
            bounds.append(len(words))
        self._check_words(words, group[0].expansion.lattice.where)
        costs, _ = self._language.word_costs(Tree(contexts, parents, words), [True] * len(group))
        for each, (start, stop) in zip(group, pairwise(bounds), strict=True):
            own = {name: np.append(0.0, values[start:stop]) for name, values in costs.items()}
            yield each._replace(history_costs=own)

    def _check_words(self, labels: Sequence[str], where: str) -> None:
        if not self._has_checked_words and (words := Counter(word for word in labels if word != END)):
            self._has_checked_words = True
            self._language.refuse_foreign_words(words, where)
        if first_pass := self._language.subtracted:
            # Taking off a cost that it never charged would make a word win.
            lacking = [word for word in set(labels) - first_pass.symbols if word.lower() != "<unk>"]
            if lacking:
                raise InputError(
                    f"{first_pass.name} lacks the lattices' word {min(lacking)!r:.100}; give the first "
                    f"pass's model as {option('ngram')}, and {option('ignore')} what is no word"
                )


def _nearby(weights: Weights, models_weight: float) -> Iterator[Weights]:
    """Weights around these. The paths that win under them show the tuner what a change would do."""
    unit = models_weight + abs(weights[FIRST_PASS]) or 1.0
    steps = {WORDS: 2 * unit, OOVS: 6 * unit}
    for sign in (1, -1):
        yield {name: weight * 2.0**sign for name, weight in weights.items()}
        for name, weight in weights.items():
            yield weights | {name: weight + sign * steps.get(name, unit / 2)}


def _sentence(words: Iterable[str]) -> list[str]:
    return [word for word in words if word not in ("", START, END)]


def _path_text(lattice: Lattice, path: HostArray) -> str:
    return " ".join(_sentence(lattice.words[label] for label in lattice.arcs.label[path].tolist()))


def _put(spool: Spool, each: _Expanded) -> None:
    (lattice, ends, parents, labels, bounded), before, oracle, costs = each
    columns = list(map(np.asarray, lattice.arcs))
    if columns[-1].dtype == object:  # each arc's transition ids, as bytes
        alignment = columns.pop()
        columns += np.cumsum([0, *map(len, alignment)]), np.frombuffer(b"".join(alignment), np.uint8)
    facts = lattice.where, lattice.words, bounded, before, oracle, list(costs)
    spool.put(lattice.key, facts, [*costs.values(), ends, parents, labels, *columns])


def _get(spool: Spool, key: str) -> _Expanded:
    (where, words, bounded, before, oracle, terms), arrays = spool.get(key)
    ends, parents, labels, *columns = arrays[len(terms) :]
    if len(columns) > len(Arcs._fields):
        joined, bounds = columns.pop().tobytes(), columns.pop().tolist()
        columns.append(np.array([joined[start:stop] for start, stop in pairwise(bounds)], object))
    expansion = Expansion(Lattice(key, where, 0, Arcs(*columns), words), ends, parents, labels, bounded)
    return _Expanded(expansion, before, oracle, dict(zip(terms, arrays, strict=False)))
