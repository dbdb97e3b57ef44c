"""Searching many utterances side by side, so that a network scores all their words in one batch."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar, final

from nnlm.backend.device import HostArray
from nnlm.search.ctc.beam import Asking, Beam, Result, Search
from nnlm.search.ctc.language import Answer, Language
from nnlm.search.ctc.utterances import Utterance

T = TypeVar("T")

_LANES = 64
_HELD_SCORES = 1 << 24
_WAITING = 4  # for each lane: utterances that have ended, and wait for an earlier one


def answered(asking: Asking[T], language: Language) -> T:
    """Run one search alone."""
    try:
        questions = next(asking)
        while True:
            questions = asking.send(language.answer(questions))
    except StopIteration as stop:
        result: T = stop.value
        return result


def _whole(search: Search, scores: HostArray, count: int) -> Asking[Result]:
    beam = Beam(search)
    yield from beam.feed(scores)
    return (yield from beam.finish(count))


@final
class _Lane:
    def __init__(self, search: Search, utterance: Utterance, count: int) -> None:
        self.utterance, self._asking = utterance, _whole(search, utterance.scores, count)
        self.result: Result | None = None
        self.questions = next(self._asking)  # there are always some rounds, at the end if not before

    def go_on(self, answers: list[Answer]) -> None:
        try:
            self.questions = self._asking.send(answers)
        except StopIteration as stop:
            self.result = stop.value


def search_all(
    search: Search, utterances: Iterable[Utterance], count: int
) -> Iterator[tuple[Utterance, Result]]:
    """The `count` best transcripts of each, in order."""
    source, queue, running, held = iter(utterances), deque[_Lane](), list[_Lane](), 0
    while True:
        while len(running) < _LANES and len(queue) < _WAITING * _LANES and held < _HELD_SCORES:
            if (utterance := next(source, None)) is None:
                break
            running.append(_Lane(search, utterance, count))
            queue.append(running[-1])
            held += utterance.scores.size
        if not queue:
            return
        answers = iter(search.language.answer([question for lane in running for question in lane.questions]))
        for lane in running:
            lane.go_on(list(islice(answers, len(lane.questions))))
        running = [lane for lane in running if lane.result is None]
        while queue and (result := queue[0].result):
            utterance = queue.popleft().utterance
            held -= utterance.scores.size
            yield utterance, result
