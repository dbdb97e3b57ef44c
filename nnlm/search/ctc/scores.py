"""What is decoded: each utterance's log-probabilities, checked, from a model or from files."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnlm.backend.device import HostArray
from nnlm.data.speech.score_files import read_scores
from nnlm.errors import InputError, option
from nnlm.formats.problems import BadUtterance, Problems
from nnlm.formats.text import split_words
from nnlm.runtime.sweep import Prediction
from nnlm.search.ctc.alphabet import Alphabet

_NEVER = -1e4  # in place of the log of zero, so that some path is always left
_PADDING = -100  # in every column of a row, as Hugging Face pads a batch
_ROUNDING = 0.02  # of a sum of probabilities that were stored in 16 bits, or compressed


def _check_width(scores: HostArray, alphabet: Alphabet, where: str) -> None:
    width, listed = scores.shape[1], len(alphabet.symbols)
    # k2's lists end in #0, #1..., and Hugging Face's in <s> and </s>, which the output need not have.
    if width == listed or (alphabet.blank < width < listed and not any(alphabet.printed[width:])):
        return
    fix = "transpose them" if len(scores) == listed else "list each column's symbol, the blank too"
    raise InputError(
        f"{where} has {width:,} scores a frame, but {alphabet.source} has {listed:,} symbols; {fix}"
    )


def _are_probabilities(values: HostArray) -> bool:
    return bool(values.min() >= 0 and np.abs(values.sum(axis=1) - 1).max() < _ROUNDING)


def as_frames(given: ArrayLike, alphabet: Alphabet, where: str) -> HostArray:
    try:
        scores = np.asarray(given)
    except ValueError:
        raise InputError(f"{where}: its rows differ in length; give [frames, symbols]") from None
    if scores.ndim == 3 and len(scores) == 1:  # a batch of one
        scores = scores[0]
    if scores.ndim != 2 or scores.dtype.kind not in "fiu":
        raise InputError(
            f"{where} is {scores.dtype} of shape {scores.shape}; give numbers, [frames, symbols]"
        )
    if not len(scores) or scores.shape == (1, 0):  # the latter is Kaldi's empty matrix, in text
        return np.empty((0, len(alphabet.symbols)), np.float32)
    _check_width(scores, alphabet, where)
    return scores


def padding_start(scores: HostArray) -> int:
    """Where the last rows begin that give all symbols one score: 0, -inf, or what a softmax made of them."""
    if not len(scores) or scores[-1].min() != scores[-1].max():  # as usual; the rest need not be looked at
        return len(scores)
    (frames,) = (scores != scores[:, :1]).any(axis=1).nonzero()
    return int(frames[-1]) + 1 if len(frames) else 0


def log_posteriors(
    given: ArrayLike, alphabet: Alphabet, where: str, probabilities: bool = False
) -> HostArray:
    """From [frames, symbols] of logits or log-posteriors or, with `probabilities`, of posteriors.

    Rows that pad a batch are no frames.
    """
    scores = as_frames(given, alphabet, where)
    if (stop := padding_start(scores)) or np.isfinite(scores).all():  # nothing but infinity is damage
        scores = scores[:stop]
    if _PADDING in scores[:, 0]:
        scores = scores[(scores != _PADDING).any(axis=1)]
    if not len(scores):
        return np.empty(scores.shape, np.float32)
    with np.errstate(all="ignore"):
        scores = scores.astype(np.float32, order="C")
        highest = scores.max(axis=1, keepdims=True)
        if not (usable := np.isfinite(highest)).all():
            raise BadUtterance(f"{where}: frame {usable.argmin()} holds NaN or infinity")
        if probabilities:
            if not _are_probabilities(scores):
                raise InputError(
                    f"{where} does not hold probabilities that sum to 1; "
                    f"for logs, leave out {option('probabilities')}"
                )
            scores, highest = np.log(scores), np.log(highest)
        elif _are_probabilities(scores):
            raise InputError(
                f"{where} holds probabilities, not their logs; give {option('probabilities', True)}"
            )
        elif scores.min() >= 0 and _are_probabilities(np.exp(-scores)):
            raise InputError(f"{where} holds costs, not log-probabilities; negate them")
        scores -= highest
    scores -= np.log(np.einsum("fs->f", np.exp(scores)))[:, None]  # for few symbols, far faster than sum
    return np.asarray(np.maximum(scores, _NEVER))


class Posteriors(NamedTuple):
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
) -> Iterator[Posteriors]:
    for sequence, parts in groupby(pieces, lambda piece: piece.sequence):
        key = _checked_key(keys[sequence] if keys else str(sequence))
        scores = np.concatenate([part.outputs[output] for part in parts])
        yield Posteriors(key, log_posteriors(scores, alphabet, f"the model's output for '{key}'"))


def from_files(
    paths: Sequence[Path], alphabet: Alphabet, probabilities: bool, skip_bad: bool, allow_pipes: bool
) -> Iterator[Posteriors]:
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
                yield Posteriors(key, scores)
    problems.finish(kept)
