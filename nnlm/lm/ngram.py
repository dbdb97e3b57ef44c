"""An ARPA or KenLM model."""

import math
import mmap
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from copy import copy
from itertools import repeat
from pathlib import Path
from typing import Any, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.errors import InputError, import_extra
from nnlm.files import scratch_folder
from nnlm.formats import arpa
from nnlm.formats.text import START, UNKNOWN
from nnlm.lm.base import LanguageModel, Tree
from nnlm.outputs import note_input

_BINARY_START = b"mmap lm "
_CLOSED_BELOW = -90  # a base-10 log-probability of <unk> that stands for zero
_UNSEEN_FREQUENCY = 1e-7  # that of <unk> will not do, since it may stand for thousands of words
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
class Ngram(LanguageModel):
    """`weight` is its share of each probability, and `unknown` how it spells a literal `<unk>`."""

    def __init__(self, path: str | os.PathLike[str], weight: float = 0.5, unknown: str = UNKNOWN) -> None:
        self._new_state = import_extra("kenlm", "ngram").State
        if not 0 <= weight <= 1:
            raise InputError(f"the n-gram's weight is {weight}; give one from 0 to 1")
        self.path, self.name, self.weight, self.unknown = Path(path), str(path), weight, unknown
        if not self.path.is_file():
            raise InputError(f"the n-gram model {path} is not a file; check the path")
        note_input(self.path)
        self._model, words = _open(self.path)
        self.symbols = frozenset(words) - {START, UNKNOWN}
        self._check_unknown()
        self.order: int = self._model.order
        self.is_closed: bool = self._model.score(UNKNOWN, bos=False, eos=False) < _CLOSED_BELOW

    @staticmethod
    def of(given: "Ngram | str | os.PathLike[str]", weight: float | None, unknown: str | None) -> "Ngram":
        """A file's model, or a copy of an open one, which itself keeps its weight and its unknown word."""
        ngram = copy(given) if isinstance(given, Ngram) else Ngram(given)
        note_input(ngram.path)
        ngram.weight, ngram.unknown = ngram.weight if weight is None else weight, unknown or ngram.unknown
        ngram._check_unknown()
        return ngram

    @property
    def identity(self) -> tuple[Any, float, str]:
        """It is equal for copies that mix alike."""
        return self._model, self.weight, self.unknown

    def _check_unknown(self) -> None:
        if self.unknown not in (UNKNOWN, "<UNK>") and self.unknown not in self._model:
            raise InputError(
                f"{self.path} has no word '{self.unknown}'; give its own spelling of a literal {UNKNOWN}"
            )

    def start(self) -> Any:
        state = self._new_state()
        self._model.BeginSentenceWrite(state)
        return state

    def score(self, tree: Tree, keep: Sequence[int] = ()) -> tuple[HostArray, list[Any]]:
        new_state = self._new_state
        after = [new_state() for _ in tree.labels]  # KenLM fills each in, before its children read it
        states = [*tree.roots, *after]
        log_10 = self._log_10(map(states.__getitem__, tree.parents), tree.labels, after)
        return math.log(10) * log_10, [states[node] for node in keep]

    def _log_10(self, before: Iterable[Any], symbols: Sequence[str], after: Iterable[Any]) -> HostArray:
        """Some tools write "never" as -inf, and not as ARPA's -99."""
        scores = map(self._model.BaseScore, before, symbols, after)
        return np.maximum(np.fromiter(scores, np.float64, len(symbols)), arpa.NEVER)

    def frequencies(self, symbols: Sequence[str]) -> HostArray:
        nothing = self._new_state()
        self._model.NullContextWrite(nothing)
        unigrams = 10 ** self._log_10(repeat(nothing), symbols, repeat(self._new_state()))
        for at in np.flatnonzero(self.lacks(symbols)).tolist():
            unigrams[at] = unigrams[at] if symbols[at] == UNKNOWN else _UNSEEN_FREQUENCY
        return np.asarray(unigrams)
