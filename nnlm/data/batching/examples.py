"""What a model reads and predicts at each frame of a corpus."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Protocol, final

import numpy as np
from numpy.typing import NDArray

from nnlm.data.corpus.reader import Corpus, Stream
from nnlm.data.text.units import Units
from nnlm.data.text.vocabulary import Vocabulary
from nnlm.errors import InputError


class Examples(Protocol):
    """All that the chunker knows about data."""

    @property
    def offsets(self) -> NDArray[np.int64]:
        """[sequences + 1]: where each sequence starts, counted in the model's frames."""

    def fetch(self, sequence: NDArray[np.int64], frame: NDArray[np.int64]) -> dict[str, NDArray[Any]]:
        """Each stream's [n] or [n, width] values at n frames, counted within their sequences. n may be 0."""


def corpus_sentences(corpus: Corpus) -> Iterator[list[str]]:
    """Yield the symbols of each sentence that has any, as the corpus spells them."""
    stream = corpus.streams["tokens"]
    words, ids = stream.vocabulary or [], (index for block in stream.blocks() for index in block.tolist())
    for length in filter(None, np.diff(stream.offsets).tolist()):
        yield [words[next(ids)] for _ in range(length)]


class TextExamples:
    """A sentence of n words as n + 1 frames. An empty sentence has none.

    tokens  </s> w1 ... wn
    next    w1 ... wn </s>
    oov     whether `next` is the unknown word in place of another word

    With `backward`, w1 is the sentence's last word. The sentences keep their order.
    """

    def __init__(self, corpus: Corpus, vocabulary: Vocabulary, backward: bool = False) -> None:
        tokens = corpus.streams.get("tokens")
        if tokens is None or tokens.vocabulary is None:
            raise InputError(
                f"{corpus.path} has no stream 'tokens' with a vocabulary (its streams: "
                f"{', '.join(corpus.streams)}); make a text corpus with 'nnlm prepare text'"
            )
        if not tokens.frames:
            raise InputError(f"{corpus.path} has no words; give a corpus with at least one sentence")
        self._replaced = corpus.streams.get("oov")
        if self._replaced and (
            self._replaced.width or not np.array_equal(self._replaced.offsets, tokens.offsets)
        ):
            raise InputError(f"{corpus.path}: stream 'oov' must have one integer for each of 'tokens'")
        self._tokens = tokens
        self._vocabulary, self._backward = vocabulary, backward
        ids = vocabulary.ids(tokens.vocabulary)
        # These two are indexed by the corpus's ids.
        self._unseen = ids < 0
        self._model_ids = np.where(self._unseen, np.int32(vocabulary.unknown), ids)
        if self._replaced and (own := Units(tokens.frontend).unknown) in tokens.vocabulary:
            self._model_ids[tokens.vocabulary.index(own)] = vocabulary.unknown  # however each spells it
        self.sentences = int(np.count_nonzero(tokens.offsets[1:] > tokens.offsets[:-1]))  # with words
        self.frames = tokens.frames + self.sentences

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        offsets = self._tokens.offsets.copy()
        offsets[1:] += np.cumsum(offsets[1:] > offsets[:-1])
        return offsets

    def fetch(self, sequence: NDArray[np.int64], frame: NDArray[np.int64]) -> dict[str, NDArray[Any]]:
        start, stop = self._tokens.offsets.take(sequence), self._tokens.offsets[1:].take(sequence)
        index = start + frame
        first, last = frame == 0, index == stop
        # At a sentence's edges, read a neighbour and put </s> in its place.
        previous, following = index - ~first, index - last
        if self._backward:
            previous, following = start + stop - 1 - previous, start + stop - 1 - following
        words = self._tokens.take(np.concatenate([previous, following]))
        tokens, next_tokens = self._model_ids.take(words).reshape(2, -1)
        tokens[first] = self._vocabulary.end
        next_tokens[last] = self._vocabulary.end
        oov = self._unseen.take(words[len(index) :])
        if self._replaced:
            oov |= self._replaced.take(following) != 0
        return {"tokens": tokens, "next": next_tokens, "oov": oov & ~last}

    def targets(self) -> Iterator[NDArray[np.int32]]:
        """Every `next` in reading order, a block at a time."""
        offsets, start = self._tokens.offsets, 0
        for block in self._tokens.blocks():
            first, stop = np.searchsorted(offsets, [start, start + len(block)], side="right")
            ends = np.unique(offsets[first:stop]) - start
            yield np.insert(self._model_ids[block], ends, self._vocabulary.end)
            start += len(block)

    def counts(self) -> NDArray[np.int64]:
        """How often each word of the vocabulary is `next`."""
        counts = np.zeros(len(self._vocabulary), np.int64)
        for block in self._tokens.blocks():
            np.add.at(counts, self._model_ids[block], 1)
        counts[self._vocabulary.end] += self.sentences
        return counts


@final
class Transcripts:
    """Frame i holds the class of label i, counted from 1, and the frames after the last label hold 0.

    An utterance holds -1, and has no loss, if it has more labels than frames or a symbol without a class.
    """

    def __init__(
        self, stream: Stream, ids: NDArray[np.int32] | None, classes: int, frames: NDArray[Any]
    ) -> None:
        self._stream, self._ids, self._classes = stream, ids, classes
        self._lengths = np.diff(stream.offsets)
        self.longest = int(np.minimum(self._lengths, frames).max())
        needed, self._unusable = self._lengths.copy(), self._lengths > frames
        start, before = 0, -1
        for block in stream.blocks():
            rows = np.arange(start, start + len(block))
            sequence = np.searchsorted(stream.offsets, rows, side="right") - 1
            repeated = (block == np.append(before, block[:-1])) & (rows > stream.offsets[sequence])
            np.add.at(needed, sequence[repeated], 1)  # a blank must come between the two
            self._unusable[sequence[self._model_ids(block) < 0]] = True
            start, before = start + len(block), block[-1]
        self.frames_needed = needed
        self.too_short = np.flatnonzero(needed > frames)

    def _model_ids(self, labels: NDArray[Any]) -> NDArray[Any]:
        return np.where(labels < self._classes, labels, -1) if self._ids is None else self._ids[labels]

    def read(self, sequence: NDArray[np.int64], frame: NDArray[np.int64]) -> NDArray[np.int32]:
        classes, labelled = np.zeros(len(frame), np.int32), frame < self._lengths[sequence]
        rows = (self._stream.offsets[sequence] + frame)[labelled]
        classes[labelled] = self._model_ids(self._stream.take(rows)) + 1
        classes[self._unusable[sequence]] = -1
        return classes

    def symbols(self, sequence: int) -> list[str] | None:
        """As the corpus spells them; None if the transcript has a -1."""
        labels = self._stream.take(np.arange(*self._stream.offsets[sequence : sequence + 2])).tolist()
        names = self._stream.vocabulary
        return None if -1 in labels else [names[label] if names else str(label) for label in labels]
