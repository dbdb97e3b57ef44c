"""Telling the user which words a model does not know."""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import final

import numpy as np
from numpy.typing import NDArray

from nnlm.data.corpus.reader import Corpus, Stream
from nnlm.data.corpus.schema import TOKENS, StreamSpec
from nnlm.data.text.units import SPACE, UNSPACED
from nnlm.data.text.vocabulary import Spacing, name_unknown, rival_unknown
from nnlm.errors import InputError

log = logging.getLogger(__name__)

_LISTED = 10
_FEWEST_WORDS = 100  # that can show how a text is spelled
_SUSPICIOUS_SHARE = 0.1  # beyond twice the training text's share of the unknown word


@final
class OovCounter:
    def __init__(self, spec: StreamSpec) -> None:
        self._spec = spec
        self.words = 0
        self.unknown: Counter[str] = Counter()

    def add(self, symbols: Sequence[str], sentences: int) -> NDArray[np.bool_]:
        """Count the sentences' symbols apart from each one's `</s>`, and return which are OOV."""
        is_oov = self._spec.text_vocabulary.ids(symbols) < 0
        self.words += len(symbols) - sentences
        self.unknown.update(compress(symbols, is_oov.tolist()))
        return is_oov

    def add_words(self, words: Sequence[str]) -> None:
        self.add(self._spec.units.encode(words), sentences=0)

    def report(self, source: str, strict: bool = False) -> None:
        """List the commonest, with a warning if the text does not look like the training text.

        With `strict` it is refused if it is plainly spelled otherwise: the unknown word is easy to predict,
        so its perplexity would flatter.
        """
        count, known, counts = self.unknown.total(), self._spec.vocabulary, self._spec.counts
        if not count or known is None or counts is None:
            return
        listed = ", ".join(f"{word} ({times:,})" for word, times in self.unknown.most_common(_LISTED))
        units, unknown = self._spec.units, self._spec.text_vocabulary.unknown
        symbols = "words" if units.kind == "words" else "symbols"
        share = f"{count:,} of {self.words:,} {symbols} ({count / self.words:.1%}) are OOV"
        usual = _SUSPICIOUS_SHARE + 2 * counts[unknown] / counts.sum()
        if count <= 1 + usual * self.words:  # one more, lest a single OOV condemn a short text
            log.info("%s: %s; commonest: %s", source, share, listed)
        else:
            hint = self._hint(set(known))
            problem = f"{source} does not look like the training text: {share}{hint}; commonest: {listed}"
            if strict and self.words >= _FEWEST_WORDS and hint:
                raise InputError(problem)
            log.warning("%s", problem)
        trained = (known[index] for index in np.flatnonzero(counts).tolist())
        if not counts[unknown] and (rival := rival_unknown(trained, units.unknown)):
            log.warning(
                "OOVs are scored as %s, which training never saw; to use its %s instead, train with %s",
                units.unknown,
                rival,
                name_unknown(rival),
            )

    def _hint(self, vocabulary: set[str]) -> str:
        count = self.unknown.total()
        if 2 * self.unknown[SPACE] > count:
            return f"; the model knows no spaces, so remove them, or train with the units {UNSPACED}"
        spacing = Spacing.of(self.unknown.items(), sentences=0)
        if spacing.other_space:
            return f"; they hold {spacing.other_space}, which does not divide words"
        if spacing.run_together:
            return "; they are whole phrases, so segment the text"
        for case, convert in (("upper", str.upper), ("lower", str.lower)):
            if 2 * sum(times for word, times in self.unknown.items() if convert(word) in vocabulary) > count:
                return f"; most would be known in {case} case"
        return ""


def _counts(stream: Stream) -> NDArray[np.int64]:
    counts = np.zeros(len(stream.vocabulary or ()), np.int64)
    for block in stream.blocks():
        np.add.at(counts, block, 1)
    return counts


def refuse_other_case(corpus: Corpus, source: str, known: Sequence[str], owner: str) -> None:
    """Refuse a text in another letter case. Its words join `owner`'s, so none of them shows as an OOV."""
    stream, spellings = corpus.streams[TOKENS], set(known)
    words, folded = stream.vocabulary or [], {word.casefold(): word for word in known}
    differs = np.array([word not in spellings and word.casefold() in folded for word in words])
    counts = _counts(stream) * differs if differs.any() else differs
    if 2 * counts.sum() > stream.frames:
        commonest = words[counts.argmax()]
        raise InputError(
            f"{source} and {owner} differ in letter case, as in '{commonest}' and "
            f"'{folded[commonest.casefold()]}', which would be separate words; convert the text"
        )


def report_oovs(corpus: Corpus, spec: StreamSpec, source: str) -> None:
    stream, counter = corpus.streams[TOKENS], OovCounter(spec)
    words, counts = stream.vocabulary or [], _counts(stream)
    unknown = np.flatnonzero((spec.text_vocabulary.ids(words) < 0) & (counts > 0))
    counter.words = stream.frames
    counter.unknown.update({words[index]: int(counts[index]) for index in unknown})
    counter.report(source, strict=True)
