"""The beam search. An utterance stops when it needs words scored, so that many can share a batch."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple, TypeAlias, TypeVar, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.compiler.library import bind
from nnlm.formats.text import END, split_units
from nnlm.lm.base import number_distinct
from nnlm.search.ctc import kernels as k
from nnlm.search.ctc.scores import Posteriors
from nnlm.search.ctc.word_graph import unfinished_bytes
from nnlm.search.ctc.words import BOOST, NO_WORDS, Answers, Question, WordCosts, WordHistory
from nnlm.search.terms import LETTERS, LM, OOVS, Context, Weights

T = TypeVar("T")
Asking: TypeAlias = Generator[list[Question], Answers, T]

_MOST_SYMBOLS = 64  # tried at one frame
_FIRST_TRACE, _STEPS = 512, 64  # rows for each place in the beam
_LANES = 64  # utterances that are searched side by side
_HELD_SCORES = 1 << 24
_WAITING = 4  # for each lane: utterances that have ended, and wait for an earlier one


class BeamSettings(NamedTuple):
    """All that is the same for every utterance."""

    words: WordCosts
    weights: Weights
    width: int
    margin: float


class Transcript(NamedTuple):
    """Costs are negated natural logs. `cost` is `ac_cost` and the weighted `terms`, less `boost`."""

    words: list[str]
    cost: float
    ac_cost: float  # of all the paths that spell these words, as far as the beam kept them
    boost: float
    terms: dict[str, float]  # each under the name of its weight
    symbols: list[int]  # that spell it

    @property
    def text(self) -> str:
        return " ".join(self.words)

    @property
    def lm_cost(self) -> float:
        return self.terms[LM]

    @property
    def oovs(self) -> int:
        return round(self.terms[OOVS])


@final
class Beam:
    """One utterance's hypotheses. They go on from `context`, or else from a recording's start."""

    def __init__(self, settings: BeamSettings, context: Context | None = None) -> None:
        self._settings, self._words, self._alphabet = settings, settings.words, settings.words.alphabet
        self._clear_histories()
        self._counters = np.zeros(5, np.int64)
        self._counters[k.SIZE] = 1
        self._beam = np.zeros((settings.width, k.INTEGERS), np.int64)
        self._beam[0, [k.LAST, k.STEP, k.TRACE]] = self._alphabet.blank, -1, -1
        start = None, self._words.language.start() if context is None else context
        self._beam[0, k.CONTEXT] = self._numbers_of([start])[0]
        self._scores = np.zeros((settings.width, k.COST + 1 + len(self._words.terms)))
        self._scores[0, k.IN_SYMBOL] = -np.inf
        self._trace = np.empty((_FIRST_TRACE * settings.width, 2), np.int32)
        # The last partial result: its text, and that text's length after each of its entries in the trace.
        self._shown, self._shown_lengths = bytearray(), {-1: 0}
        self._clear_steps()

    def _clear_histories(self) -> None:
        """Equal histories get one number, so that hypotheses which differ only long ago share their steps."""
        self._histories: list[WordHistory] = []
        self._numbers: dict[WordHistory, int] = {}

    def _numbers_of(self, histories: list[WordHistory]) -> list[int]:
        """Their CONTEXTs: the n-gram's own states, or else their places counted from -1 down."""
        numbers = []
        for history in histories:
            if (number := self._words.ngram_state(history)) is None:
                number = ~self._numbers.setdefault(history, len(self._histories))
                if ~number == len(self._histories):
                    self._histories.append(history)
            numbers.append(number)
        return numbers

    def _history(self, row: list[int]) -> WordHistory:
        number = row[k.CONTEXT]
        return self._histories[~number] if number < 0 else (NO_WORDS, (number,))

    def _clear_steps(self) -> None:
        count = _STEPS * len(self._beam)
        self._steps = k.Steps(
            rows=np.empty((count, self._scores.shape[1] - k.STEP_SHIFT)),
            table=np.full((1 << count.bit_length(), 2), -1, np.int64),
            asked=np.empty(len(self._beam), np.int64),
        )
        self._beam[:, k.STEP], self._counters[k.STEPS] = -1, 0

    def _bind(self, frames: HostArray) -> Callable[[], None]:
        alphabet, (width, columns) = self._alphabet, self._scores.shape
        tried = min(_MOST_SYMBOLS, len(alphabet.symbols))
        most = width * (tried + 1)  # candidates
        return bind(
            k.__name__,
            "advance",
            frames,
            float(self._settings.margin),
            self._words.slack,
            self._words.packed,
            self._words.kernel_weights(self._settings.weights),
            k.Hypotheses(self._beam, self._scores),
            k.Hypotheses(np.empty((most, k.INTEGERS), np.int64), np.empty((most, columns))),
            self._steps,
            self._trace,
            self._counters,
            k.Scratch(np.empty(tried, np.int64), np.empty(4 * most, np.int32), np.empty(width, np.int64)),
        )

    def feed(self, frames: HostArray) -> Asking[None]:
        """`frames` are finite log-probabilities, in float32."""
        counters = self._counters
        counters[k.FRAME], advance = 0, self._bind(frames)
        while counters[k.FRAME] < len(frames):
            advance()
            if count := counters.item(k.ASKED):
                rows = self._beam.take(self._steps.asked[:count], axis=0).tolist()
                floats, after = yield [(self._history(row), self._open_word(row)) for row in rows]
                steps = [row[k.STEP] for row in rows]
                self._steps.rows[steps, k.NEXT_CONTEXT] = self._numbers_of(after)
                self._steps.rows[steps, 1:] = floats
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
        beam[:, k.TRACE] = renumbered[beam[:, k.TRACE]]
        self._trace, self._counters[k.TRACED] = trace, len(kept)

        histories = list(map(self._history, beam.tolist()))
        self._clear_histories()
        beam[:, k.CONTEXT] = self._numbers_of(histories)
        self._clear_steps()
        self._shown_lengths = {-1: 0}

    def _open_word(self, row: list[int]) -> str:
        return self._spell_back(row)[0]

    def _spell_back(self, row: list[int]) -> tuple[str, int]:
        """The open word, and the trace's entry before it."""
        spelling, entry = b"", row[k.TRACE]
        while len(spelling) < row[k.LENGTH]:
            spelling = self._alphabet.spellings[self._trace.item(entry, 1)] + spelling
            entry = self._trace.item(entry, 0)
        return spelling.decode(errors="replace"), entry

    def _symbols(self, entry: int) -> list[int]:
        symbols = []
        while entry >= 0:
            symbols.append(self._trace.item(entry, 1))
            entry = self._trace.item(entry, 0)
        return symbols[::-1]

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
            printed = self._alphabet.printed[self._trace.item(entry, 1)]
            self._shown += printed
            lengths[entry] = len(self._shown)
        return self._alphabet.text(self._shown)

    def _key_by_text(self, rows: dict[int, list[int]]) -> None:
        for row in rows.values():
            written = self._alphabet.written(self._symbols(row[k.TRACE]))
            row[k.KEY] = hash(tuple(split_units(" ".join(written))))

    def _endable(self) -> dict[int, list[int]]:
        """The rows that may end here. If a closed lexicon allows none, each loses its unfinished word."""
        rows = dict(enumerate(self._beam[: self._counters[k.SIZE]].tolist()))
        if self._alphabet.cuts_vary and self._alphabet.spells_words:  # then different words may read the same
            self._key_by_text(rows)
        if not self._words.is_closed:
            return rows
        tree = self._words.lexicon.tree
        if whole := {
            i: row
            for i, row in rows.items()
            if row[k.NODE] == k.ROOT or tree[row[k.NODE], k.WORD] not in (k.NO_WORD, k.PART)
        }:
            return whole
        for row in rows.values():
            row[k.TRACE] = self._spell_back(row)[1]
            row[k.LENGTH] = unfinished_bytes(tree, self._alphabet.words(self._symbols(row[k.TRACE])))
            row[k.TRACE], row[k.LENGTH] = self._spell_back(row)[1], 0
        self._key_by_text(rows)
        return rows

    def finish(self, count: int) -> Asking[list[Transcript]]:
        """The `count` best transcripts. The beam stays as it is."""
        # 1. Each hypothesis ends its open word, and then the sentence.
        rows, sums = self._endable(), self._scores[:, k.COST :].copy()
        histories = {i: self._history(row) for i, row in rows.items()}
        last_words = {i: self._open_word(row) for i, row in rows.items() if row[k.LENGTH]}
        for words in last_words, dict.fromkeys(rows, END):
            questions, places = number_distinct((histories[i], word) for i, word in words.items())
            floats, after = yield questions
            sums[list(words)] += floats[places, 1:]
            histories |= {i: after[place] for i, place in zip(words, places, strict=True)}

        # 2. Hypotheses with the same text sum their paths, and the likeliest stands for them.
        alike: dict[int, list[int]] = {}
        for i in sorted(rows, key=lambda i: -self._scores.item(i, k.IN_EITHER)):
            alike.setdefault(rows[i][k.KEY], []).append(i)
        either, ac_costs = self._scores[:, k.IN_EITHER].tolist(), {}
        for first, *others in alike.values():
            ac_costs[first] = -either[first] - math.log1p(
                sum(math.exp(either[i] - either[first]) for i in others)
            )
        letters = self._scores[:, k.LETTER_COUNT]
        sums[:, 0] += self._settings.weights[LETTERS] * letters
        costs = {i: ac_cost + sums.item(i, 0) for i, ac_cost in ac_costs.items()}

        transcripts = []
        for i in sorted(costs, key=costs.__getitem__)[:count]:
            symbols = self._symbols(rows[i][k.TRACE])
            terms = dict(zip(self._words.terms, sums[i, 1:].tolist(), strict=True)) | {
                LETTERS: letters.item(i)
            }
            written = self._alphabet.written(symbols)
            transcripts.append(Transcript(written, costs[i], ac_costs[i], terms.pop(BOOST), terms, symbols))
        return transcripts


def answered(asking: Asking[T], settings: BeamSettings) -> T:
    """Run one utterance's search alone."""
    try:
        questions = next(asking)
        while True:
            questions = asking.send(settings.words.answer(questions, settings.weights))
    except StopIteration as stop:
        result: T = stop.value
        return result


@final
class _Lane:
    def __init__(self, beam: Beam, utterance: Posteriors, count: int) -> None:
        def search() -> "Asking[list[Transcript]]":
            yield from beam.feed(utterance.scores)
            return (yield from beam.finish(count))

        self.utterance, self._asking = utterance, search()
        self.transcripts: list[Transcript] = []
        self.questions = next(self._asking)  # there are always some rounds, at the end if not before

    def go_on(self, answers: Answers) -> None:
        try:
            self.questions = self._asking.send(answers)
        except StopIteration as stop:
            self.transcripts, self.questions = stop.value, []


def search_all(
    settings: BeamSettings, utterances: Iterable[Posteriors], count: int, contexts: Iterable[Context] = ()
) -> Iterator[tuple[Posteriors, list[Transcript]]]:
    """The `count` best transcripts of each utterance, in order. Each has a context, or none has."""
    utterances, contexts = iter(utterances), iter(contexts)
    queue, running, held = deque[_Lane](), list[_Lane](), 0
    while True:
        while len(running) < _LANES and len(queue) < _WAITING * _LANES and held < _HELD_SCORES:
            if (utterance := next(utterances, None)) is None:
                break
            running.append(_Lane(Beam(settings, next(contexts, None)), utterance, count))
            queue.append(running[-1])
            held += utterance.scores.size
        if not queue:
            return
        questions, start = [question for lane in running for question in lane.questions], 0
        floats, after = settings.words.answer(questions, settings.weights)
        for lane in running:
            stop = start + len(lane.questions)
            lane.go_on((floats[start:stop], after[start:stop]))
            start = stop
        running = [lane for lane in running if not lane.transcripts]
        while queue and queue[0].transcripts:
            lane = queue.popleft()
            held -= lane.utterance.scores.size
            yield lane.utterance, lane.transcripts
