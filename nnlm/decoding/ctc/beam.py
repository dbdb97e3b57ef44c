"""One utterance's search. It stops when it needs words scored, so that many can share a batch."""

from collections.abc import Callable, Generator
from typing import NamedTuple, TypeAlias, TypeVar, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.compiler.library import bind
from nnlm.decoding.ctc import kernels as k
from nnlm.decoding.ctc.alphabet import Alphabet
from nnlm.decoding.ctc.language import History, Language, Question
from nnlm.decoding.ctc.lexicon import Lexicon
from nnlm.decoding.weights import Weights

T = TypeVar("T")
Asking: TypeAlias = Generator[list[Question], None, T]  # goes on once `Language.answer` has had the questions

_MOST_SYMBOLS = 64  # tried at one frame
_FIRST_TRACE = 64  # entries for each place in the beam


class Search(NamedTuple):
    """All that is the same for every utterance."""

    alphabet: Alphabet
    language: Language
    lexicon: Lexicon
    weights: Weights
    beam: int
    margin: float
    lanes: int  # utterances that are searched side by side


class Transcript(NamedTuple):
    """Costs are negated natural logs. `cost` is the weighted sum of the others, less `boost`."""

    words: list[str]
    cost: float
    ac_cost: float  # of all the paths that spell these words, as far as the beam kept them
    lm_cost: float
    boost: float
    word_count: int  # as the language model saw them
    oovs: int

    @property
    def text(self) -> str:
        return " ".join(self.words)


class Result(NamedTuple):
    transcripts: list[Transcript]  # the best first
    symbols: list[int]  # that spell the best


@final
class Beam:
    def __init__(self, search: Search) -> None:
        self._search = search
        self._histories = [search.language.start()]
        self._counters = np.zeros(4, np.int64)
        self._counters[k.SIZE] = 1
        self._beam = np.zeros((search.beam, k.INTEGERS), np.int64)
        self._beam[0, [k.LAST, k.CLOSED, k.TRACE]] = search.alphabet.blank, -1, -1
        self._scores = np.zeros((search.beam, k.FLOATS))
        self._scores[0, k.IN_SYMBOL] = -np.inf
        self._trace = np.empty((_FIRST_TRACE * search.beam, 2), np.int32)
        self._asked = np.empty(search.beam, np.int64)

    def _bind(self, frames: HostArray) -> Callable[[], None]:
        alphabet, language, lexicon, weights, beam, margin, _ = self._search
        symbols = min(_MOST_SYMBOLS, len(alphabet.symbols))
        candidates = beam * (symbols + 1)
        unknown_cost = weights.lm_weight * language.unknown_guess + weights.oov_penalty * language.has_oovs
        costs = (
            weights.lm_weight,
            weights.word_penalty,
            unknown_cost,
            weights.lm_weight * language.letter_guess,
        )
        return bind(
            k.__name__,
            "advance",
            frames,
            *(alphabet.blank, alphabet.opens, alphabet.letters, alphabet.ends),
            *(lexicon.tree, lexicon.outlook, lexicon.is_closed),
            *map(float, (*costs, margin)),
            *(self._counters, self._beam, self._scores, self._trace, self._asked),
            np.empty(symbols, np.int64),
            np.empty((candidates, k.INTEGERS), np.int64),
            np.empty((candidates, k.FLOATS)),
            np.empty(4 * candidates, np.int32),
            np.empty(beam, np.int64),
        )

    def feed(self, frames: HostArray) -> Asking[None]:
        """`frames` are finite log-probabilities, in float32."""
        counters, weights = self._counters, self._search.weights
        counters[k.FRAME], advance = 0, self._bind(frames)
        while counters[k.FRAME] < len(frames):
            advance()
            if count := counters[k.ASKED]:
                asked = self._asked[:count]
                questions: list[Question] = [
                    (self._histories[row[k.HISTORY]], self._open_word(row))
                    for row in self._beam[asked].tolist()
                ]
                yield questions
                closed = [before.next[word] for before, word in questions]
                self._beam[asked, k.CLOSED] = range(len(self._histories), len(self._histories) + count)
                self._scores[asked, k.LANGUAGE_CLOSED] = [history.score(weights) for history in closed]
                self._histories += closed
            elif counters[k.FRAME] < len(frames):
                self._forget()
                advance = self._bind(frames)

    def _forget(self) -> None:
        """Drop what no hypothesis leads back to, and leave the trace at least half empty."""
        beam, live = self._beam[: self._counters[k.SIZE]], {-1}
        for entry in beam[:, k.TRACE].tolist():
            while entry not in live:
                live.add(entry)
                entry = self._trace.item(entry, 0)
        kept = np.array(sorted(live)[1:], np.int64)
        renumbered = np.full(len(self._trace) + 1, -1)
        renumbered[kept] = np.arange(len(kept))
        trace = np.empty((max(len(self._trace), 2 * (len(kept) + len(self._beam))), 2), np.int32)
        trace[: len(kept), 0], trace[: len(kept), 1] = renumbered[self._trace[kept, 0]], self._trace[kept, 1]
        beam[:, k.TRACE], self._trace, self._counters[k.TRACED] = (
            renumbered[beam[:, k.TRACE]],
            trace,
            len(kept),
        )

        numbers = beam[:, [k.HISTORY, k.CLOSED]]
        used = np.unique(numbers[numbers >= 0])
        beam[:, [k.HISTORY, k.CLOSED]] = np.where(numbers < 0, -1, np.searchsorted(used, numbers))
        self._histories = [self._histories[number] for number in used.tolist()]

    def _listed_word(self, row: list[int]) -> str | None:
        lexicon = self._search.lexicon
        word = -1 if row[k.NODE] == k.NOWHERE else lexicon.tree.item(row[k.NODE], k.WORD)
        return None if word < 0 else lexicon.words[word]

    def _open_word(self, row: list[int]) -> str:
        return self._listed_word(row) or self._spell_back(row)[0]

    def _spell_back(self, row: list[int]) -> tuple[str, int]:
        """The open word, and the trace's entry before it."""
        spelling, entry = b"", row[k.TRACE]
        while len(spelling) < row[k.LENGTH]:
            spelling = self._search.alphabet.spellings[self._trace.item(entry, 1)] + spelling
            entry = self._trace.item(entry, 0)
        return spelling.decode(errors="replace"), entry

    def partial(self) -> list[str]:
        """The leading hypothesis, whose last word may be unfinished."""
        row = self._beam[0].tolist()
        words = self._histories[row[k.HISTORY]].words()
        return self._search.alphabet.written([*words, self._open_word(row)] if row[k.LENGTH] else words)

    def _endable(self) -> dict[int, list[int]]:
        """The rows that may end here. If a closed lexicon allows none, each loses its unfinished word."""
        rows = dict(enumerate(self._beam[: self._counters[k.SIZE]].tolist()))
        if not self._search.lexicon.is_closed:
            return rows
        if whole := {i: row for i, row in rows.items() if not row[k.LENGTH] or self._listed_word(row)}:
            return whole
        for row in rows.values():
            row[k.TRACE], row[k.LENGTH] = self._spell_back(row)[1], 0
        return rows

    def finish(self, count: int) -> Asking[Result]:
        """The `count` best transcripts."""
        rows, weights = self._endable(), self._search.weights
        ends = {i: self._histories[row[k.HISTORY]] for i, row in rows.items()}
        last_words = {i: self._open_word(row) for i, row in rows.items() if row[k.LENGTH]}
        yield [(ends[i], word) for i, word in last_words.items()]
        ends |= {i: ends[i].next[word] for i, word in last_words.items()}
        yield [(history, None) for history in ends.values()]

        acoustic = np.logaddexp(self._scores[:, k.IN_BLANK], self._scores[:, k.IN_SYMBOL])
        alike: dict[History, list[int]] = {}
        for i, history in ends.items():
            alike.setdefault(history.next[None], []).append(i)
        ac_costs = {history: -float(np.logaddexp.reduce(acoustic[each])) for history, each in alike.items()}
        costs = {history: ac_cost - history.score(weights) for history, ac_cost in ac_costs.items()}
        ranked = sorted(costs, key=costs.__getitem__)[:count]
        written = self._search.alphabet.written
        transcripts = [
            Transcript(written(h.words()), costs[h], ac_costs[h], h.lm_cost, h.boost, h.count, h.oovs)
            for h in ranked
        ]
        symbols, entry = [], rows[max(alike[ranked[0]], key=acoustic.__getitem__)][k.TRACE]
        while entry >= 0:
            entry, symbol = self._trace[entry].tolist()
            symbols.append(symbol)
        return Result(transcripts, symbols[::-1])
