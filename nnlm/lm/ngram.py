"""An ARPA or KenLM model."""

import math
import mmap
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from copy import copy
from pathlib import Path
from typing import Any, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.errors import InputError, import_extra
from nnlm.files import scratch_folder
from nnlm.formats import arpa
from nnlm.formats.text import START, UNKNOWN
from nnlm.outputs import note_input

_BINARY_START = b"mmap lm "
_CLOSED_BELOW = -90  # a base-10 log-probability of <unk> that stands for zero
# What KenLM puts around the cause: the path, and a place in its C++.
_WRAPPING = re.compile(r"^Cannot read model '.*?' \((.* threw \w+( because `.*?'\.)?)?|( Byte: \d+)?\)$")


@contextmanager
def _without_stderr() -> Iterator[None]:
    """KenLM writes straight to the descriptor that a file has no <unk>. nnlm says what that means instead."""
    with os.fdopen(os.dup(2)) as original, Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)


def _load(path: Path, name: Path, quietly: bool = False) -> Any:
    kenlm = import_extra("kenlm", "ngram")
    config = kenlm.Config()
    config.show_progress, config.arpa_complain = False, kenlm.ARPALoadComplain.NONE
    try:
        with _without_stderr() if quietly else nullcontext():
            return kenlm.Model(os.fsencode(path), config)
    except (OSError, UnicodeDecodeError) as error:
        cause = _WRAPPING.sub("", " ".join(str(error).split())).strip(" .")[:300]
        raise InputError(
            f"KenLM cannot read {name}: {cause!r}; give an ARPA file or a KenLM binary"
        ) from None


def _binary_words(path: Path) -> list[str] | None:
    """A KenLM binary ends with its words, <unk> first. None for any other file."""
    with path.open("rb") as file:
        if file.read(len(_BINARY_START)) != _BINARY_START:
            return None
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            start = content.rfind(UNKNOWN.encode() + b"\0")
            if start < 0:
                raise InputError(f"{path} is truncated, or was built without its words; build it again")
            return content[start:].decode(errors="replace").split("\0")[:-1]


def _open(path: Path) -> tuple[Any, list[str]]:
    """KenLM's model, and its words."""
    if words := _binary_words(path):
        return _load(path, path), words
    words = arpa.read_words(path)
    with suppress(InputError):
        return _load(path, path, quietly=UNKNOWN not in words), words
    # KenLM reads a strict file many times faster than Python, and in less memory. Any other is rewritten.
    ngrams = {(UNKNOWN,): (arpa.NEVER, 0.0)} | arpa.read_arpa(path)
    with scratch_folder() as folder:
        with (folder / "strict.arpa").open("w", encoding="utf-8") as file:
            arpa.write_arpa(ngrams, file)
        return _load(folder / "strict.arpa", path), words


@final
class Ngram:
    """`weight` is its share of each probability, and `unknown` how it spells a literal `<unk>`."""

    def __init__(self, path: str | os.PathLike[str], weight: float = 0.5, unknown: str = UNKNOWN) -> None:
        import_extra("kenlm", "ngram")
        if not 0 <= weight <= 1:
            raise InputError(f"the n-gram's weight is {weight}; give one from 0 to 1")
        self.path, self.weight, self.unknown = Path(path), weight, unknown
        if not self.path.is_file():
            raise InputError(f"the n-gram model {path} is not a file; check the path")
        note_input(self.path)
        self._model, words = _open(self.path)
        self.words = frozenset(words) - {START, UNKNOWN}  # those that it predicts by name
        self._check_unknown()
        self.order: int = self._model.order
        self.is_closed: bool = self._model.score(UNKNOWN, bos=False, eos=False) < _CLOSED_BELOW

    @staticmethod
    def of(given: "Ngram | str | os.PathLike[str]", weight: float | None, unknown: str | None) -> "Ngram":
        """A file's model, or an open one, which itself keeps its weight and its unknown word."""
        ngram = given if isinstance(given, Ngram) else Ngram(given)
        if weight is not None or unknown:
            ngram = copy(ngram)
            ngram.weight, ngram.unknown = ngram.weight if weight is None else weight, unknown or ngram.unknown
            ngram._check_unknown()
        return ngram

    def _check_unknown(self) -> None:
        if self.unknown not in (UNKNOWN, "<UNK>") and self.unknown not in self._model:
            raise InputError(
                f"{self.path} has no word '{self.unknown}'; give its own spelling of a literal {UNKNOWN}"
            )

    def log_probs(self, sentences: Iterable[Sequence[str]]) -> HostArray:
        """Natural logs: of each sentence's words and then its `</s>`, end to end."""
        scores = (score for words in sentences for score, _, _ in self._model.full_scores(" ".join(words)))
        # Some tools write "never" as -inf, and not as ARPA's -99.
        return math.log(10) * np.nan_to_num(np.fromiter(scores, np.float64), neginf=arpa.NEVER)

    def state(self, at_start: bool) -> Any:
        """What `follow` goes on from: a sentence's start, or no context at all."""
        state = import_extra("kenlm", "ngram").State()
        (self._model.BeginSentenceWrite if at_start else self._model.NullContextWrite)(state)
        return state

    def follow(self, states: Sequence[Any], words: Sequence[str]) -> tuple[list[float], list[Any]]:
        """Each word's natural log-probability after its state, and the state after the word."""
        after, ln_10 = [type(state)() for state in states], math.log(10)
        scores = map(self._model.BaseScore, states, words, after)
        return [ln_10 * (score if score > -math.inf else arpa.NEVER) for score in scores], after
