"""KenLM's binary files, which only KenLM reads."""

import math
import mmap
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.errors import InputError, import_extra
from nnlm.files import first_bytes
from nnlm.formats.arpa import NEVER
from nnlm.formats.text import START, UNKNOWN

_MAGIC = b"mmap lm "
# What KenLM puts around the cause: the path, and a place in its C++.
_WRAPPING = re.compile(r"^Cannot read model '.*?' \((.* threw \w+( because `.*?'\.)?)?|( Byte: \d+)?\)$")


def is_kenlm_binary(path: Path) -> bool:
    return first_bytes(path, len(_MAGIC)) == _MAGIC


def _words(path: Path) -> list[str]:
    """The file ends with them, <unk> first."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if (start := content.rfind(UNKNOWN.encode() + b"\0")) < 0:
            raise InputError(f"{path} is truncated, or was built without its words; build it again")
        return content[start:].decode(errors="replace").split("\0")[:-1]


@final
class KenlmBinary:
    """It answers as an `NgramTable` does. Its states are KenLM's."""

    counts = None

    def __init__(self, path: Path) -> None:
        self.words, kenlm = _words(path), import_extra("kenlm", "ngram")
        config = kenlm.Config()
        config.show_progress = False
        try:
            self._model = kenlm.Model(os.fsencode(path), config)
        except (OSError, UnicodeDecodeError) as error:
            cause = _WRAPPING.sub("", " ".join(str(error).split())).strip(" .")[:300]
            raise InputError(f"KenLM cannot read {path}: {cause!r}; give the ARPA file instead") from None
        self.order: int = self._model.order
        self._new_state, self.start, self.empty = kenlm.State, kenlm.State(), kenlm.State()
        self._model.BeginSentenceWrite(self.start)
        self._model.NullContextWrite(self.empty)

    def score(
        self, roots: Sequence[Any], parents: Sequence[int], labels: Sequence[str], keep: Sequence[int]
    ) -> tuple[HostArray, list[Any]]:
        after = [self._new_state() for _ in labels]  # KenLM fills each in, before its children read it
        states, words = [*roots, *after], map({START: UNKNOWN}.get, labels, labels)
        scores = map(self._model.BaseScore, map(states.__getitem__, parents), words, after)
        log_10 = np.maximum(np.fromiter(scores, np.float64, len(labels)), NEVER)
        return math.log(10) * log_10, [states[node] for node in keep]
