"""A model of letters, pieces or unspaced words, offered as one of characters or of single words.

A foreign model comes without its tokenizer. So the probability of a text is the sum over all the ways to cut
it into the model's symbols. Beside a character of a script without spaces, a space is optional.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import Enum
from functools import lru_cache
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.text.markings import BYTE_PIECE
from nnlm.data.text.units import SPACE, UNSPACED, Units, tags_among
from nnlm.formats.text import END, STANDS_ALONE, UNKNOWN, split_units
from nnlm.lm.base import LanguageModel, Tree, number_distinct, sentence_tree

_BEAM, _MOST_CUTS = 10.0, 8  # of the cuts that end at one place, in nats and in number
_UNLISTED_SHARE = 0.01  # the least for all the characters that occur only within longer symbols
_LEAST_AHEAD = math.log(1e-9)
_CACHED_LABELS = 1 << 16

_LOOSE_BYTE = re.compile("[\udc80-\udcff]")  # part of a character, as `surrogateescape` decodes it
_BYTES = [bytes([code]) for code in range(0xF8) if code != ord(" ")]
_ENDING, _UNKNOWN, _UNKNOWN_ALONE, _OPTIONAL_SPACE = b"\xfc", b"\xfd", b"\xfe", b"\xff"  # in no UTF-8

# The model's symbols by their names, which differ where a symbol is a code. Its word boundary is `<space>`.
Names: TypeAlias = Mapping[str, str]


class Gap(Enum):
    """What lies between two characters, or at an end of the sentence. The value has its steps."""

    NONE = ()
    SPACE = (b" ",)
    OPTIONAL = (_OPTIONAL_SPACE,)


class Edges(NamedTuple):
    """The gaps at which the model starts and stops reading a sentence."""

    first: Gap = Gap.NONE
    last: Gap = Gap.NONE


def units_of(word: str) -> list[str]:
    """A tag stays whole in any script."""
    return [word] if word.isascii() or tags_among([word]) else split_units(word)


def _as_characters(model: LanguageModel, names: Collection[str], is_spaced: bool) -> Units:
    """The units in which the model is offered. Its tags stay whole, and it cleans words as before."""
    if model.units.kind == "chars" and is_spaced:
        return model.units
    units = Units.of("chars" if is_spaced else UNSPACED, unknown=model.units.unknown)
    return units.cleaning(model.units.text).keeping_whole(tags_among(names))


@final
class Letters(LanguageModel):
    """A text has only one cut into letters. The model `closes` its last word if a boundary follows that."""

    def __init__(self, model: LanguageModel, names: Names, closes: bool) -> None:
        self._model, self._names, self._closes = model, {**names, END: END}, closes
        self.name, self.backward, self.reads_on = model.name, model.backward, model.reads_on
        self.units = _as_characters(model, names, SPACE in names)
        self.symbols = frozenset(self._names) - {self.units.unknown}
        self._unknown = names.get(UNKNOWN, self.units.unknown)

    def _own(self, labels: Iterable[str]) -> list[str]:
        names, unknown = self._names, self._unknown
        return [names.get(label, unknown) for label in labels]

    def start(self) -> Any:
        return self._model.start()

    def score(self, tree: Tree, keep: Sequence[int] = ()) -> tuple[HostArray, list[Any]]:
        first, count, labels = len(tree.roots), len(tree.labels), self._own(tree.labels)
        if not self._closes:
            return self._model.score(tree._replace(labels=labels), keep)
        ends = [at for at, label in enumerate(labels) if label == END]
        for at in ends:  # it becomes a boundary, with `</s>` as a new child
            labels[at] = self._names[SPACE]
        moved = {first + at: first + count + number for number, at in enumerate(ends)}
        closed = Tree(tree.roots, [*tree.parents, *moved], labels + [END] * len(ends))
        log_probs, states = self._model.score(closed, [moved.get(node, node) for node in keep])
        log_probs[ends] += log_probs[count:]
        return log_probs[:count], states

    def after(self, states: Sequence[Any], sentences: Sequence[Sequence[str]]) -> list[Any]:
        read = (self._own([*self.spell_sentence(each)[:-1], *[SPACE] * self._closes]) for each in sentences)
        return _after(self._model, states, read)

    def frequencies(self, symbols: Sequence[str]) -> HostArray:
        return self._model.frequencies(self._own(symbols))


def _after(model: LanguageModel, states: Sequence[Any], read: Iterable[list[str]]) -> list[Any]:
    """Its states after some sentences, given as its own symbols in the order of reading."""
    return model.after(states, [model.units.words(each[::-1] if model.backward else each) for each in read])


class _Last(Enum):
    """What was read last. A character of a script without spaces stands `ALONE`."""

    NOTHING, LETTER, SPACE, ALONE = range(4)


# One way to cut some text: its log-probability, the model's state, and its symbols as (last, those before).
_Cut: TypeAlias = tuple[float, Any, Any]
# The cuts of the text so far, grouped by the pending text that follows their last symbol. The best is first.
_Groups: TypeAlias = Sequence[tuple[bytes, Sequence[_Cut]]]
_State: TypeAlias = tuple[_Last, _Groups]


def _best(groups: _Groups) -> _Cut:
    """At a sentence's start or end, where no text is pending."""
    return groups[0][1][0]


def _symbols(cut: _Cut) -> list[str]:
    symbols, trail = [], cut[2]
    while trail:
        symbol, trail = trail
        symbols.append(symbol)
    return symbols[::-1]


@final
class _Spellings:
    """The model's symbols by their text, which is bytes in the order of reading.

    The `parts` of symbols are their characters, or in a model of words their units. Each has its frequency.
    """

    def __init__(
        self, model: LanguageModel, names: Names, spelled: Mapping[str, bytes], edges: Edges, are_words: bool
    ) -> None:
        self.order, self._are_words = -1 if model.backward else 1, are_words
        self._unknown, self._space_follows = names.get(UNKNOWN, model.units.unknown), edges.first is Gap.NONE
        texts = {name: each.decode(errors="surrogateescape") for name, each in spelled.items() if each}
        texts.pop(UNKNOWN, None)
        self.tags = {name for name in tags_among(texts) if texts[name].strip() == name}
        self.has_bytes = bool(_LOOSE_BYTE.search("".join(texts.values())))

        # 1. The symbols of each text, with a further log-probability, and the guesses for pending texts.
        self.symbols_of: dict[bytes, list[tuple[str, float]]] = {_ENDING: [(END, 0.0)]}
        self.parts, ahead = defaultdict[str, float](float), defaultdict[bytes, float](float)
        ending, unknown, *frequencies = model.frequencies(
            [END, self._unknown, *map(names.__getitem__, texts)]
        )
        for (name, text), frequency in zip(texts.items(), map(float, frequencies), strict=True):
            self.symbols_of.setdefault(spelled[name][:: self.order], []).append((names[name], 0.0))
            for part in self._parts_of(name, text):
                self.parts[part] += frequency
            for pending in self._pending_at_breaks(text):
                ahead[pending] += frequency
        self.ahead = {pending: math.log(total) for pending, total in ahead.items()}

        # 2. What has no symbol of its own is the unknown one, so that every text has a cut.
        whole = self.tags if self.has_bytes else self.parts.keys() - {SPACE}
        steps = [part.encode()[:: self.order] for part in whole] + _BYTES * self.has_bytes
        gain = max(0.0, math.log(_UNLISTED_SHARE / unknown))
        for step in steps:
            self._add_unknown(step, gain - math.log(len(steps)))
        self._add_unknown(_UNKNOWN, 0.0)
        self._add_unknown(_UNKNOWN_ALONE, 0.0)
        self.parts |= {END: ending, model.units.unknown: unknown}

        within = () if are_words else (each[:at] for each in self.symbols_of for at in range(1, len(each)))
        self.beginnings = {*self.ahead, *within, b" "} - {b""}  # the texts that may be pending

    def _parts_of(self, name: str, text: str) -> Iterable[str]:
        if self._are_words or name in self.tags:
            return units_of(name)
        letters = "" if BYTE_PIECE.fullmatch(name) else _LOOSE_BYTE.sub("", text)
        return (SPACE if each == " " else each for each in letters)

    def _pending_at_breaks(self, text: str) -> list[bytes]:
        """The beginnings of a symbol after which the recognizer's word may end."""
        order = self.order
        if (text := text[::order]).isascii() and " " not in text[1:]:
            return [b""] if text[0] == " " else []
        return [
            text[:at][::order].encode(errors="surrogateescape")[::order]
            for at, (before, after) in enumerate(pairwise(" " + text))
            if after == " " or STANDS_ALONE.search(before + after) or _LOOSE_BYTE.match(after)
        ]

    def _add_unknown(self, step: bytes, log_prob: float) -> None:
        spaced = step + b" " if self._space_follows else b" " + step
        forms = [spaced] if self._are_words else [step] if b" " in self.symbols_of else [step, spaced]
        if step == _UNKNOWN_ALONE or STANDS_ALONE.fullmatch(step[:: self.order].decode(errors="replace")):
            forms = [] if step in self.symbols_of or spaced in self.symbols_of else forms[:1]  # one will do
        for form in forms:
            self.symbols_of.setdefault(form, [(self._unknown, log_prob)])


@final
class Cuts(LanguageModel):
    """The forward algorithm over a text's cuts. Its labels are characters, or the units of words.

    A label's score is the change in a potential: the best cut's log-probability, with a guess for its pending
    text. At `</s>` the potential is the sum of all cuts, and so is the total of a sentence's scores.
    """

    def __init__(
        self, model: LanguageModel, names: Names, spelled: Mapping[str, bytes], edges: Edges, are_words: bool
    ) -> None:
        self._model, self._edges, self._spellings = (
            model,
            edges,
            _Spellings(model, names, spelled, edges, are_words),
        )
        self.name, self.backward, self.reads_on = model.name, model.backward, model.reads_on
        self.units = model.units if are_words else _as_characters(model, self._spellings.tags, is_spaced=True)
        self.symbols = frozenset([*self._spellings.parts, *[SPACE] * (not are_words)]) - {self.units.unknown}
        self._rarest = min(self._spellings.parts[symbol] for symbol in self.symbols - {SPACE})
        self._read = lru_cache(_CACHED_LABELS)(self._steps_of)

    def _steps_of(self, last: _Last, label: str) -> tuple[tuple[bytes, ...], _Last]:
        """A label's steps after what was read last, and what has then been read last."""
        if label == SPACE and not self.lists_words:
            return (), _Last.SPACE if last is _Last.LETTER else last
        if label == END:
            gap = Gap.NONE if last is _Last.NOTHING else self._edges.last
            gap = Gap.OPTIONAL if last is _Last.ALONE and gap is Gap.SPACE else gap
            return (*gap.value, _ENDING), _Last.NOTHING
        is_alone, steps = (
            bool(STANDS_ALONE.fullmatch(label)),
            [label.encode(errors="replace")[:: self._spellings.order]],
        )
        if self.lacks([label]).item():
            steps = [_UNKNOWN_ALONE if is_alone else _UNKNOWN]
        elif self._spellings.has_bytes and len(label) == 1:
            steps = [bytes([code]) for code in steps[0]]
        if is_alone:
            return (_OPTIONAL_SPACE, *steps), _Last.ALONE
        gaps = {_Last.NOTHING: self._edges.first, _Last.SPACE: Gap.SPACE, _Last.ALONE: Gap.OPTIONAL}
        return (*gaps.get(last, Gap.NONE).value, *steps), _Last.SPACE if self.lists_words else _Last.LETTER

    def lacks(self, symbols: Sequence[str]) -> HostArray:
        lacking = super().lacks(symbols)
        if self._spellings.has_bytes:  # they spell any character
            lacking &= np.array([len(each) > 1 for each in symbols], bool)
        return lacking

    def frequencies(self, symbols: Sequence[str]) -> HostArray:
        return np.array([self._spellings.parts.get(each, self._rarest) for each in symbols])

    def start(self) -> _State:
        return self._opening(self._model.start())

    def _opening(self, state: Any) -> _State:
        return _Last.NOTHING, ((b"", ((0.0, state, None),)),)

    def after(self, states: Sequence[_State], sentences: Sequence[Sequence[str]]) -> list[_State]:
        """The model goes on from each sentence's best cut."""
        spelled = list(map(self.spell_sentence, sentences))
        tree, path = sentence_tree(states, spelled)
        reached = self._walk(tree)[1]
        best = [_best(reached[path[stop - 1]]) for stop in accumulate(map(len, spelled))]
        if self.reads_on:
            return [self._opening(state) for _, state, _ in best]
        before = [_best(groups)[1] for _, groups in states]
        return list(map(self._opening, _after(self._model, before, (_symbols(cut)[:-1] for cut in best))))

    def score(self, tree: Tree, keep: Sequence[int] = ()) -> tuple[HostArray, list[_State]]:
        lasts, reached = self._walk(tree)
        first, ahead, potentials = len(tree.roots), self._spellings.ahead.get, [0.0] * len(tree.roots)
        for label, groups in zip(tree.labels, reached[first:], strict=True):
            if label == END:
                potentials.append(np.logaddexp.reduce([cut[0] for cut in groups[0][1]]))
            else:
                potentials.append(max([cuts[0][0] + ahead(text, _LEAST_AHEAD) for text, cuts in groups]))

        def state(node: int) -> _State:
            if node >= first and tree.labels[node - first] == END:
                return self._opening(_best(reached[node])[1])
            base = potentials[node]
            return lasts[node], tuple(
                (text, tuple([(weight - base, own, None) for weight, own, _ in cuts]))
                for text, cuts in reached[node]
            )

        found = np.array(potentials)
        return found[first:] - found[np.asarray(tree.parents, np.int64)], list(map(state, keep))

    def _walk(self, tree: Tree) -> tuple[list[_Last], list[_Groups]]:
        """What each node has read last, and its cuts. The model gets all steps of one depth together."""
        first = len(tree.roots)
        lasts, places, depths = [last for last, _ in tree.roots], list(range(first)), [0] * first
        levels = defaultdict[int, list[tuple[int, int, bytes]]](list)  # each step, its parent and its text
        for parent, label in zip(tree.parents, tree.labels, strict=True):
            (texts, last), place = self._read(lasts[parent], label), places[parent]
            for text in texts:
                levels[depths[place]].append((len(depths), place, text))
                depths.append(depths[place] + 1)
                place = len(depths) - 1
            lasts.append(last)
            places.append(place)
        reached: list[_Groups] = [groups for _, groups in tree.roots] + [()] * (len(depths) - first)
        for depth in range(len(levels)):
            self._step(levels[depth], reached)
        return lasts, [reached[place] for place in places]

    def _step(self, steps: Sequence[tuple[int, int, bytes]], reached: list[_Groups]) -> None:
        # 1. Each pending text grows. Where it is now a symbol, that symbol follows each of its cuts.
        beginnings, symbols_of = self._spellings.beginnings, self._spellings.symbols_of.get
        before, symbols, extras, stops = list[_Cut](), list[str](), list[float](), list[int]()
        for place, parent, text in steps:
            groups, text = (list(reached[parent]), b" ") if text == _OPTIONAL_SPACE else ([], text)
            for pending, cuts in reached[parent]:
                if (grown := pending + text) in beginnings:
                    groups.append((grown, cuts))
                for symbol, extra in symbols_of(grown, ()):
                    before += cuts
                    symbols += [symbol] * len(cuts)
                    extras += [extra] * len(cuts)
            reached[place] = groups
            stops.append(len(before))
        if not before:
            return

        # 2. The model scores them all.
        roots, parents = number_distinct([cut[1] for cut in before])
        leaves = range(len(roots), len(roots) + len(symbols))
        log_probs, states = self._model.score(Tree(roots, parents, symbols), leaves)
        weights = (log_probs + extras + [cut[0] for cut in before]).tolist()
        found = list(zip(weights, states, zip(symbols, [cut[2] for cut in before], strict=True), strict=True))

        # 3. The new cuts of each step form a group without pending text.
        for (place, _, _), (start, stop) in zip(steps, pairwise([0, *stops]), strict=True):
            if start < stop:
                cuts = found[start:stop]
                reached[place] = [(b"", cuts if stop - start == 1 else _merged(cuts)), *reached[place]]


def _merged(cuts: list[_Cut]) -> list[_Cut]:
    """Sum those that lead to one state, and drop those that are far behind."""
    cuts.sort(key=itemgetter(0), reverse=True)
    least, kept = cuts[0][0] - _BEAM, dict[Any, _Cut]()
    for cut in cuts:
        weight, state, _ = cut
        if weight < least:
            break
        if better := kept.get(state):
            kept[state] = better[0] + math.log1p(math.exp(weight - better[0])), state, better[2]
        elif len(kept) < _MOST_CUTS:
            kept[state] = cut
    return list(kept.values())
