"""One vocabulary, and its counts, for corpora that each have their own."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nnlm.data.batching.examples import TextExamples
from nnlm.data.corpus.weighted import Weighted, weighted_counts
from nnlm.data.text.units import Units
from nnlm.data.text.vocabulary import Vocabulary, VocabularyRule, read_symbols
from nnlm.errors import InputError


def all_words(parts: Sequence[Weighted], unknown: str) -> Vocabulary:
    """The first corpus's words, in their order, then the others'. Each one's unknown word is `unknown`."""
    words: dict[str, None] = {}
    for corpus, _ in parts:
        tokens = corpus.streams["tokens"]
        own = Vocabulary(tokens.vocabulary or (), Units(tokens.frontend).unknown)
        own.words[own.unknown] = unknown
        words |= dict.fromkeys(own.words)
    return Vocabulary(words, unknown)


def word_counts(parts: Sequence[Weighted], vocabulary: Vocabulary) -> NDArray[np.int64]:
    """In proportion to how often an epoch has each word as its target."""
    return weighted_counts(parts, [TextExamples(corpus, vocabulary).counts() for corpus, _ in parts])


def choose_words(parts: Sequence[Weighted], rule: VocabularyRule, kept: Sequence[str] = ()) -> Vocabulary:
    """`kept`, then the rule's other words. They are ranked with weights; `min_count` is without."""
    words = all_words(parts, rule.unknown)
    counts = [TextExamples(corpus, words).counts() for corpus, _ in parts]
    if rule.file:
        chosen = read_symbols(rule.file)
        used = np.flatnonzero(np.sum(counts, axis=0))
        used = np.setdiff1d(used, [words.end, words.unknown])
        if len(used) and not np.isin(words.ids([*kept, *chosen]), used).any():
            raise InputError(
                f"{rule.file} lists none of the text's words (it starts with {chosen[0]!r}); "
                "give one word a line, spelled as in the text"
            )
    else:
        ranking = np.where(np.sum(counts, axis=0) >= rule.min_count, weighted_counts(parts, counts), 0)
        chosen = replace(rule, size=None).choose(words.words, ranking).words
    return Vocabulary(list(dict.fromkeys([*kept, *chosen]))[: rule.size], rule.unknown)
