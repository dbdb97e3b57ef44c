"""Words and phrases that the search should favor."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeAlias, final

from nnlm.decoding.ctc.alphabet import Alphabet
from nnlm.errors import InputError
from nnlm.formats.text import split_words

Words: TypeAlias = tuple[str, ...]

_LARGEST_BOOST = 1e6


@final
class Hotwords:
    """A phrase earns its boost when it is complete. Its beginning is lent a part, to stay in the beam."""

    def __init__(self, boosts: Mapping[str, float], alphabet: Alphabet) -> None:
        self._boosts: dict[Words, float] = {}
        self._loans: defaultdict[Words, float] = defaultdict(float)
        self.shares: defaultdict[str, float] = defaultdict(float)  # of each word, in its best phrase
        for phrase, boost in boosts.items():
            words = tuple(alphabet.searched(split_words(phrase)))
            if not words or not all(map(alphabet.has_letters, words)):
                raise InputError(
                    f"the symbols of {alphabet.source} cannot spell the hotword {phrase!r:.100}; "
                    "check its letters and their case"
                )
            if not abs(boost) <= _LARGEST_BOOST:
                raise InputError(f"the hotword {phrase!r:.100} has a boost of {boost}; give one such as 5")
            self._boosts[words] = boost
            for count, word in enumerate(words):
                self.shares[word] = max(self.shares[word], boost / len(words))
                self._loans[words[:count]] = max(self._loans[words[:count]], boost * count / len(words))

    def follow(self, begun: Words, word: str | None) -> tuple[Words, float, float]:
        """The last words that begin a phrase after one more, the boost that it earns, and the loan."""
        if word is None or word not in self.shares:
            return (), 0.0, 0.0
        endings = [(*begun[start:], word) for start in range(len(begun) + 1)]
        earned = sum(self._boosts.get(ending, 0.0) for ending in endings)
        unfinished = [ending for ending in endings if ending in self._loans] or [()]
        return unfinished[0], earned, max(self._loans[ending] for ending in unfinished)
