"""The text and the real-valued sequences that the cases run on."""

import itertools

import numpy as np

from nnlm.data.batching.chunker import Chunker
from nnlm.data.corpus.schema import StreamSpec

WORDS = 40
FRAMES, LANES = 4, 3
LENGTHS = (14, 2, 1, 7, 3, 9, 2, 6, 13)

REAL_SCHEMA = {
    "features": StreamSpec(3, shift=np.array([1, 0, 2]), scale=np.array([2, 0.5, 3])),
    "targets": StreamSpec(
        2, shift=np.array([3, -1]), scale=np.array([0.5, 1.5]), span=np.array([2, 5]), missing=True
    ),
    "levels": StreamSpec(3),
    "before": StreamSpec(3),
    "by_frame": StreamSpec(1),
    "by_element": StreamSpec(2),
    "symbols": StreamSpec(5, counts=np.ones(5)),
    "labels": StreamSpec(4, counts=np.array([5, 0, 2, 9])),
    "by_sequence": StreamSpec(1),
    "transcripts": StreamSpec(3, counts=np.ones(3)),
    "keywords": StreamSpec(3, ["yes", "<none>", "no"], counts=np.ones(3), per_sequence=True),
}


def schema(words=WORDS):
    """Counts that follow Zipf's law, and a last word that was never seen."""
    return {
        "tokens": StreamSpec(words, counts=np.append(300 // np.arange(1, words), 0)),
        "by_frame": StreamSpec(1),
    }


def sentences(lengths=LENGTHS, words=WORDS):
    """Each sentence's streams. Word 0 stands for `</s>`; low ids are the commonest, so that rows repeat."""
    rng = np.random.default_rng(0)
    texts = [np.int32([0, *(1 + (words - 1) * rng.random(length - 1) ** 2), 0]) for length in lengths]
    return [
        {"tokens": text[:-1], "next": text[1:], "oov": text[1:] == 1, "by_frame": 2 * rng.random((length, 1))}
        for text, length in zip(texts, lengths, strict=True)
    ]


def recordings(lengths=LENGTHS):
    """Each sequence's streams as a network gets them: normalized, with the initial frames in every row."""
    rng = np.random.default_rng(0)
    return [
        {
            "features": rng.normal(size=(length, 3)),
            "features:initial": np.tile(rng.normal(size=2 * 3), (length, 1)),
            "targets": np.where(rng.random((length, 2)) < 0.3, np.nan, rng.normal(size=(length, 2))),
            "levels": rng.normal(size=(length, 3)),
            "by_frame": 2 * rng.random((length, 1)),
            "by_element": rng.integers(4, size=(length, 2)) / 2,
            "symbols": rng.integers(5, size=length, dtype=np.int32),
            "labels": rng.integers(-1, 4, size=length, dtype=np.int32),
            "train": rng.random(length) < 0.8,
        }
        for length in lengths
    ]


def utterances(lengths=LENGTHS):
    """Recordings with transcripts, written along their frames as CTC reads them.

    In LENGTHS' order these have repeats, need every frame, are empty, or lack the frames for a blank.
    """
    labels = itertools.cycle([(1, 1, 3, 2, 2), (2, 1), (), (3, 3, 1), (2, 2, 1), (), (1, 1), (3,), (2, 3)])
    return [
        streams
        | {
            "transcripts": np.int32([*next(labels), *[0] * length][:length]),
            "keywords": np.full(length, (1, 0, 2, 2, 1, -1)[number % 6], np.int32),
            "by_sequence": np.full((length, 1), 0.5 + number / 4),
            "train": np.full(length, number != 7),
        }
        for number, (length, streams) in enumerate(zip(lengths, recordings(lengths), strict=True))
    ]


class InMemory:
    """Sequences as the chunker's Examples."""

    def __init__(self, sequences):
        self.streams = {name: np.concatenate([each[name] for each in sequences]) for name in sequences[0]}
        self.offsets = np.cumsum([0, *(len(next(iter(each.values()))) for each in sequences)])

    def fetch(self, sequence, frame):
        return {name: values[self.offsets[sequence] + frame] for name, values in self.streams.items()}


def chunks(sequences=None, mode="unordered", frames=FRAMES, lanes=LANES, hole_value=0):
    examples = InMemory(sequences or sentences())
    return list(
        Chunker(examples, lanes=lanes, frames=frames, mode=mode, seed=None, hole_value=hole_value).epoch(0)
    )
