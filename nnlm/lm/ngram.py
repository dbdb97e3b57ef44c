"""An ARPA or KenLM model, and mixing its probabilities with a network's, token by token."""

import logging
import math
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import StreamSpec
from nnlm.errors import InputError, import_extra
from nnlm.formats.text import UNKNOWN
from nnlm.lm.mixture import best_weight, mix
from nnlm.outputs import note_input

log = logging.getLogger(__name__)

# What KenLM puts around the cause: the path, and a place in its C++.
_WRAPPING = re.compile(r"^Cannot read model '.*?' \((.* threw \w+( because `.*?'\.)?)?|( Byte: \d+)?\)$")


@contextmanager
def _stderr_as_warnings(source: object) -> Iterator[None]:
    """KenLM writes its complaints straight to the descriptor. After a failure, its exception says enough."""
    with tempfile.TemporaryFile() as caught, os.fdopen(os.dup(2)) as original:
        os.dup2(caught.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)
        caught.seek(0)
        for line in caught:
            log.warning("%s: %s", source, " ".join(line.decode(errors="replace").split()))


@final
class Ngram:
    """`weight` is its share of each probability, and `unknown` how it spells a literal `<unk>`."""

    def __init__(self, path: str | os.PathLike[str], weight: float = 0.5, unknown: str = UNKNOWN) -> None:
        kenlm = import_extra("kenlm", "ngram")
        if not 0 <= weight <= 1:
            raise InputError(f"the n-gram's weight is {weight}; give one from 0 to 1")
        if not Path(path).is_file():
            raise InputError(f"the n-gram model {path} is not a file; check the path")
        note_input(Path(path))
        self.weight, self._unknown = weight, unknown
        config = kenlm.Config()
        config.show_progress, config.arpa_complain = False, kenlm.ARPALoadComplain.NONE
        try:
            with _stderr_as_warnings(path):
                self._model = kenlm.Model(os.fsencode(path), config)
        except (OSError, UnicodeDecodeError) as error:
            cause = _WRAPPING.sub("", " ".join(str(error).split())).strip(" .")[:300]
            cause = cause if cause.isprintable() else "it has stray bytes, such as a byte order mark"
            raise InputError(
                f"KenLM cannot read {path}: {cause}. Give a KenLM binary, "
                "or an ARPA file that starts with \\data\\ and has tabs between its columns"
            ) from None

    def check_symbols(self, spec: StreamSpec) -> None:
        """Warn if it hardly knows the network's training text, as when their case or units differ."""
        if spec.vocabulary and spec.counts is not None:
            unknown = np.array([word != UNKNOWN and word not in self._model for word in spec.vocabulary])
            if (share := spec.counts[unknown].sum() / spec.counts.sum()) > 0.25:
                log.warning(
                    "the n-gram does not know %.0f%% of the network's training text; "
                    "give one of the same case and units",
                    100 * share,
                )

    def log_probs(self, sentences: Iterable[Sequence[str]]) -> HostArray:
        """Natural logs: of each sentence's symbols and then its `</s>`, end to end."""
        lines = (
            " ".join(self._unknown if word == UNKNOWN else word for word in words) for words in sentences
        )
        scores = (score for line in lines for score, _, _ in self._model.full_scores(line))
        # Some tools write "never" as -inf, and not as ARPA's -99.
        return math.log(10) * np.nan_to_num(np.fromiter(scores, np.float64), neginf=-99)

    def mix(self, neural: HostArray, ngram: HostArray) -> HostArray:
        return mix(neural, ngram, self.weight)

    def fit(self, neural: HostArray, ngram: HostArray) -> None:
        self.weight = best_weight(neural, ngram)
