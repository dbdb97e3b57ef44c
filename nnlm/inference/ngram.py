"""An ARPA or KenLM model, and mixing its probabilities with a network's, token by token."""

import math
from collections.abc import Iterable, Sequence
from os import PathLike, fsencode
from pathlib import Path
from typing import final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.text import UNKNOWN
from nnlm.errors import InputError, import_extra


@final
class Ngram:
    """`weight` is its share of each probability, and `unknown` how it spells a literal `<unk>`."""

    def __init__(self, path: str | PathLike[str], weight: float = 0.5, unknown: str = UNKNOWN) -> None:
        kenlm = import_extra("kenlm", "ngram")
        if not 0 <= weight <= 1:
            raise InputError(f"the n-gram's weight is {weight}; give one from 0 to 1")
        if not Path(path).is_file():
            raise InputError(f"the n-gram model {path} is not a file; check the path")
        self.weight, self._unknown = weight, unknown
        config = kenlm.Config()
        config.show_progress, config.arpa_complain = False, kenlm.ARPALoadComplain.NONE
        try:
            self._model = kenlm.Model(fsencode(path), config)
        except (OSError, UnicodeDecodeError) as error:
            cause = " ".join(str(error).rpartition("Exception")[2].split()).lstrip(".: ")[:300]
            raise InputError(f"cannot read {path} as an ARPA or KenLM model: {cause}") from None

    def log_probs(self, sentences: Iterable[Sequence[str]]) -> HostArray:
        """Natural logs: of each sentence's symbols and then its `</s>`, end to end."""
        lines = (
            " ".join(self._unknown if word == UNKNOWN else word for word in words) for words in sentences
        )
        scores = (score for line in lines for score, _, _ in self._model.full_scores(line))
        return math.log(10) * np.fromiter(scores, np.float64)

    def mix(self, neural: HostArray, ngram: HostArray) -> HostArray:
        with np.errstate(divide="ignore"):
            return np.asarray(np.logaddexp(np.log1p(-self.weight) + neural, np.log(self.weight) + ngram))

    def fit(self, neural: HostArray, ngram: HostArray) -> None:
        """Set the weight that makes these tokens likeliest. The log-likelihood is concave in it."""
        share = np.exp(ngram - np.logaddexp(neural, ngram))
        low, high = 0.0, 1.0
        for _ in range(30):
            self.weight = weight = (low + high) / 2
            slope = np.sum((2 * share - 1) / (weight * share + (1 - weight) * (1 - share)))
            low, high = (weight, high) if slope > 0 else (low, weight)
