"""What is decoded: each utterance's key and log-probabilities, from a model or from files."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.speech.score_files import read_scores
from nnlm.errors import InputError
from nnlm.files import scratch_folder
from nnlm.formats.problems import BadUtterance, Problems
from nnlm.formats.text import split_words
from nnlm.runtime.sweep import Prediction
from nnlm.search.ctc.alphabet import Alphabet
from nnlm.search.ctc.scores import log_posteriors


class Utterance(NamedTuple):
    key: str
    scores: HostArray  # [frames, symbols] of finite log-probabilities, in float32


def _checked_key(key: str) -> str:
    if split_words(key) != [key]:
        raise InputError(
            f"the key {key!r} is empty or has a space, which a line of words cannot hold; rename it"
        )
    return key


def from_model(
    pieces: Iterable[Prediction], output: str, keys: Sequence[str] | None, alphabet: Alphabet
) -> Iterator[Utterance]:
    for sequence, parts in groupby(pieces, lambda piece: piece.sequence):
        key = _checked_key(keys[sequence] if keys else str(sequence))
        scores = np.concatenate([part.outputs[output] for part in parts])
        yield Utterance(key, log_posteriors(scores, alphabet, f"the model's output for '{key}'"))


def from_files(
    paths: Sequence[Path], alphabet: Alphabet, probabilities: bool, skip_bad: bool, allow_pipes: bool
) -> Iterator[Utterance]:
    """After a bad utterance the rest are only checked, unless it may be skipped."""
    problems, seen, kept = Problems(skip_bad, ", ".join(map(str, paths))), set(), 0
    for key, where, matrix in read_scores(paths, problems, allow_pipes):
        try:
            if key in seen:
                raise BadUtterance("an earlier utterance has this key")
            seen.add(_checked_key(key))
            scores = log_posteriors(matrix, alphabet, f"'{key}' in {where}", probabilities)
        except BadUtterance as error:
            problems.add(key, where, str(error).removeprefix(f"'{key}' in {where}: "))
        else:
            kept += 1
            if not problems.fatal:
                yield Utterance(key, scores)
    problems.finish(kept)


@contextmanager
def replayable(utterances: Iterable[Utterance]) -> Iterator[Callable[[], Iterator[Utterance]]]:
    """They wait in a temporary file, since they may have come from a pipe or cost a network's work."""
    with scratch_folder() as folder, (folder / "scores").open("w+b") as file:
        for key, scores in utterances:
            file.write(json.dumps([key, scores.shape]).encode() + b"\n" + scores.tobytes())

        def replay() -> Iterator[Utterance]:
            file.seek(0)
            for key, (frames, width) in map(json.loads, iter(file.readline, b"")):
                yield Utterance(
                    key, np.frombuffer(file.read(4 * frames * width), np.float32).reshape(-1, width)
                )

        yield replay
