"""One utterance's search. It stops when it needs words scored, so that many can share a batch."""

from collections.abc import Callable, Generator
from typing import NamedTuple, TypeAlias, TypeVar, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.compiler.library import bind
from nnlm.search.ctc import kernels as k
from nnlm.search.ctc.alphabet import Alphabet
from nnlm.search.ctc.language import Answer, Context, Language, Question
from nnlm.search.ctc.lexicon import Lexicon
from nnlm.search.weights import Weights

T = TypeVar("T")
Asking: TypeAlias = Generator[list[Question], list[Answer], T]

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
        self._number_contexts([search.language.start()])
        self._counters = np.zeros(5, np.int64)
        self._counters[k.SIZE] = 1
        self._beam = np.zeros((search.beam, k.INTEGERS), np.int64)
        self._beam[0, [k.LAST, k.STEP, k.TRACE]] = search.alphabet.blank, -1, -1
        self._scores = np.zeros((search.beam, k.FLOATS))
        self._scores[0, k.IN_SYMBOL] = -np.inf
        self._trace = np.empty((_FIRST_TRACE * search.beam, 2), np.int32)
        self._asked = np.empty(search.beam, np.int64)
        # The last partial result: its text, and that text's length after each of its entries in the trace.
        self._shown, self._shown_lengths = bytearray(), {-1: 0}
        self._clear_steps()

    def _number_contexts(self, contexts: list[Context]) -> None:
        """Equal contexts get one number, so that hypotheses which differ only long ago share their steps."""
        self._contexts, self._numbers = contexts, {context: at for at, context in enumerate(contexts)}

    def _number_of(self, context: Context) -> int:
        number = self._numbers.setdefault(context, len(self._contexts))
        if number == len(self._contexts):
            self._contexts.append(context)
        return number

    def _clear_steps(self) -> None:
        self._steps = np.empty((len(self._trace), k.STEP_FLOATS))
        self._step_table = np.full((1 << len(self._trace).bit_length(), 2), -1, np.int64)
        self._beam[:, k.STEP], self._counters[k.STEPS] = -1, 0

    def _bind(self, frames: HostArray) -> Callable[[], None]:
        alphabet, language, lexicon, weights, beam, margin = self._search
        symbols = min(_MOST_SYMBOLS, len(alphabet.symbols))
        candidates = beam * (symbols + 1)
        guess = language.unknown_guess
        unknown_cost = weights.lm_weight * guess.usual_cost + weights.oov_penalty * language.has_oovs
        costs = weights.lm_weight, weights.word_penalty, weights.oov_penalty, unknown_cost
        return bind(
            k.__name__,
            "advance",
            frames,
            *(alphabet.blank, alphabet.opens, alphabet.letters, alphabet.ends),
            *(lexicon.tree, lexicon.outlook, lexicon.is_closed),
            *map(float, (*costs, weights.lm_weight * guess.byte_cost, guess.usual_bytes, margin)),
            *(
                self._counters,
                self._beam,
                self._scores,
                self._trace,
                self._steps,
                self._step_table,
                self._asked,
            ),
            np.empty(symbols, np.int64),
            np.empty((candidates, k.INTEGERS), np.int64),
            np.empty((candidates, k.FLOATS)),
            np.empty(4 * candidates, np.int32),
            np.empty(beam, np.int64),
        )

    def feed(self, frames: HostArray) -> Asking[None]:
        """`frames` are finite log-probabilities, in float32."""
        counters = self._counters
        counters[k.FRAME], advance = 0, self._bind(frames)
        while counters[k.FRAME] < len(frames):
            advance()
            if count := counters.item(k.ASKED):
                rows = self._beam.take(self._asked[:count], axis=0).tolist()
                answers = yield [(self._contexts[row[k.CONTEXT]], self._open_word(row)) for row in rows]
                stop = counters.item(k.STEPS)
                self._steps[stop - count : stop] = [
                    (*terms, self._number_of(after)) for terms, after in answers
                ]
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

        used, beam[:, k.CONTEXT] = np.unique(beam[:, k.CONTEXT], return_inverse=True)
        self._number_contexts([self._contexts[number] for number in used.tolist()])
        self._clear_steps()
        self._shown_lengths = {-1: 0}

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

    def _symbols(self, entry: int) -> list[int]:
        symbols = []
        while entry >= 0:
            symbols.append(self._trace.item(entry, 1))
            entry = self._trace.item(entry, 0)
        return symbols[::-1]

    def _words(self, symbols: list[int]) -> list[str]:
        return self._search.alphabet.written(symbols)

    def partial(self) -> str:
        """The leading hypothesis, whose last word may be unfinished. Only what has changed is spelled."""
        entry, fresh, lengths = self._beam.item(0, k.TRACE), [], self._shown_lengths
        while entry not in lengths:
            fresh.append(entry)
            entry = self._trace.item(entry, 0)
        while next(reversed(lengths)) != entry:
            lengths.popitem()
        del self._shown[lengths[entry] :]
        for entry in reversed(fresh):
            printed = self._search.alphabet.printed[self._trace.item(entry, 1)]
            self._shown += printed.lstrip() if self._shown.endswith(b" ") else printed
            lengths[entry] = len(self._shown)
        return self._shown.decode(errors="replace").strip(" ")

    def _key_by_text(self, rows: dict[int, list[int]]) -> None:
        for row in rows.values():
            row[k.KEY] = hash(tuple(self._words(self._symbols(row[k.TRACE]))))

    def _endable(self) -> dict[int, list[int]]:
        """The rows that may end here. If a closed lexicon allows none, each loses its unfinished word."""
        rows = dict(enumerate(self._beam[: self._counters[k.SIZE]].tolist()))
        if self._search.alphabet.has_bytes:  # different broken characters read the same
            self._key_by_text(rows)
        if not self._search.lexicon.is_closed:
            return rows
        if whole := {i: row for i, row in rows.items() if not row[k.LENGTH] or self._listed_word(row)}:
            return whole
        for row in rows.values():
            row[k.TRACE], row[k.LENGTH] = self._spell_back(row)[1], 0
        self._key_by_text(rows)
        return rows

    def finish(self, count: int) -> Asking[Result]:
        """The `count` best transcripts. The beam stays as it is."""
        rows, weights = self._endable(), self._search.weights
        sums, contexts = (
            self._scores[:, : k.LOAN].copy(),
            {i: self._contexts[row[k.CONTEXT]] for i, row in rows.items()},
        )
        last_words = {i: self._open_word(row) for i, row in rows.items() if row[k.LENGTH]}
        for words in last_words, dict.fromkeys(rows):
            questions = list(dict.fromkeys((contexts[i], word) for i, word in words.items()))
            answers = dict(zip(questions, (yield questions), strict=True))
            for i, word in words.items():
                terms, contexts[i] = answers[contexts[i], word]
                sums[i] += terms[: k.LOAN]

        alike: dict[int, list[int]] = {}  # by their text, the likeliest first
        for i in sorted(rows, key=lambda i: -self._scores.item(i, k.IN_EITHER)):
            alike.setdefault(rows[i][k.KEY], []).append(i)
        ac_costs = {
            each[0]: -float(np.logaddexp.reduce(self._scores[each, k.IN_EITHER])) for each in alike.values()
        }
        others = sums @ (weights.lm_weight, weights.word_penalty, weights.oov_penalty, -1)
        costs = {i: ac_cost + others.item(i) for i, ac_cost in ac_costs.items()}
        spelled = {i: self._symbols(rows[i][k.TRACE]) for i in sorted(costs, key=costs.__getitem__)[:count]}
        transcripts = []
        for i, symbols in spelled.items():
            lm_cost, word_count, oovs, boost = sums[i].tolist()
            transcripts.append(
                Transcript(
                    self._words(symbols), costs[i], ac_costs[i], lm_cost, boost, int(word_count), int(oovs)
                )
            )
        return Result(transcripts, next(iter(spelled.values())))
