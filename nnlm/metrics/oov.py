"""Telling the user which words a model does not know."""

import logging
from collections import Counter
from typing import final

import numpy as np

from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import TOKENS, StreamSpec
from nnlm.data.text.vocabulary import UNKNOWN, Vocabulary

log = logging.getLogger(__name__)

_LISTED = 10
_SUSPICIOUS_SHARE = 0.1  # beyond twice the training text's share of <unk>


@final
class OovCounter:
    def __init__(self, spec: StreamSpec) -> None:
        self._spec = spec
        self.words = 0
        self.unknown: Counter[str] = Counter()

    def report(self, source: str) -> None:
        """List the commonest, with a warning if the text does not look like the training text."""
        count, known, counts = self.unknown.total(), self._spec.vocabulary, self._spec.counts
        if not count or known is None or counts is None:
            return
        listed = ", ".join(f"{word} ({times:,})" for word, times in self.unknown.most_common(_LISTED))
        units = "symbols" if self._spec.frontend else "words"
        share = f"{count:,} of {self.words:,} {units} ({count / self.words:.1%}) are OOV"
        usual = _SUSPICIOUS_SHARE + 2 * counts[known.index(UNKNOWN)] / counts.sum()
        if count <= 1 + usual * self.words:  # one more, lest a single OOV condemn a short text
            log.info("%s: %s; commonest: %s", source, share, listed)
            return
        hint, vocabulary = "", set(known)
        for case, convert in (("lower", str.lower), ("upper", str.upper)):
            if 2 * sum(times for word, times in self.unknown.items() if convert(word) in vocabulary) > count:
                hint = f"; most would be known in {case} case"
        log.warning(
            "%s does not look like the training text: %s%s; commonest: %s", source, share, hint, listed
        )


def report_oovs(corpus: Corpus, spec: StreamSpec, source: str) -> None:
    stream, counter = corpus.streams[TOKENS], OovCounter(spec)
    words = stream.vocabulary or []
    counts = np.zeros(len(words), np.int64)
    for block in stream.blocks():
        np.add.at(counts, block, 1)
    unknown = np.flatnonzero((Vocabulary(spec.vocabulary or ()).ids(words) < 0) & (counts > 0))
    counter.words = stream.frames
    counter.unknown.update({words[index]: int(counts[index]) for index in unknown})
    counter.report(source)
