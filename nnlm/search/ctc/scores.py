"""Checking another recognizer's scores, and making log-probabilities of them."""

import numpy as np
from numpy.typing import ArrayLike

from nnlm.backend.device import HostArray
from nnlm.errors import InputError
from nnlm.formats.problems import BadUtterance
from nnlm.search.ctc.alphabet import Alphabet

_NEVER = -1e4  # in place of the log of zero, so that some path is always left
_PADDING = -100  # in every column of a row, as Hugging Face pads a batch
_ROUNDING = 0.02  # of a sum of probabilities that were stored in 16 bits, or compressed


def _check_width(scores: HostArray, alphabet: Alphabet, where: str) -> None:
    width, listed = scores.shape[1], len(alphabet.symbols)
    # k2's lists end in #0, #1..., and Hugging Face's in <s> and </s>, which the output need not have.
    if width == listed or (alphabet.blank < width < listed and not any(alphabet.printed[width:])):
        return
    mend = "transpose them" if len(scores) == listed else "list each column's symbol, the blank too"
    raise InputError(
        f"{where} has {width:,} scores a frame, but {alphabet.source} has {listed:,} symbols; {mend}"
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
    heard = np.flatnonzero(scores.min(axis=1) != scores.max(axis=1))
    return int(heard[-1]) + 1 if len(heard) else 0


def log_posteriors(
    given: ArrayLike, alphabet: Alphabet, where: str, probabilities: bool = False
) -> HostArray:
    """From [frames, symbols] of logits or log-posteriors or, with `probabilities`, of posteriors.

    Rows that pad a batch are no frames.
    """
    scores = as_frames(given, alphabet, where)
    if (stop := padding_start(scores)) or np.isfinite(scores).all():  # nothing but infinity is damage
        scores = scores[:stop]
    if (is_padding := (scores == _PADDING).all(axis=1)).any():
        scores = scores[~is_padding]
    if not len(scores):
        return np.empty(scores.shape, np.float32)
    with np.errstate(all="ignore"):
        scores = scores.astype(np.float32, order="C")
        if not (usable := np.isfinite(scores.max(axis=1))).all():
            raise BadUtterance(f"{where}: frame {usable.argmin()} holds NaN or infinity")
        if probabilities:
            if not _are_probabilities(scores):
                raise InputError(
                    f"{where} does not hold probabilities that sum to 1; for logs, leave out --probabilities"
                )
            scores = np.log(scores)
        elif _are_probabilities(scores):
            raise InputError(f"{where} holds probabilities, not their logs; give --probabilities")
        elif scores.min() >= 0 and _are_probabilities(np.exp(-scores)):
            raise InputError(f"{where} holds costs, not log-probabilities; negate them")
        scores -= scores.max(axis=1, keepdims=True)
    scores -= np.log(np.exp(scores).sum(axis=1, keepdims=True))
    return np.asarray(np.maximum(scores, _NEVER))
