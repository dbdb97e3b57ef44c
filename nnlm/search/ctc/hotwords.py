"""Words and phrases that the beam search is to favour."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeAlias, final

from nnlm.errors import InputError
from nnlm.search.ctc.alphabet import Alphabet

Words: TypeAlias = tuple[str, ...]

_LARGEST_BOOST = 1e6
_MOST_WORDS = 50  # in a phrase


def _spelled(phrase: str, alphabet: Alphabet) -> Words:
    words = tuple(alphabet.searched([alphabet.respelled(word) for word in phrase.split()]))
    if len(words) > _MOST_WORDS:
        raise InputError(
            f"the hotword {phrase!r:.60} has {len(words):,} words, and at most {_MOST_WORDS} are allowed; "
            "give each word or phrase a line of its own"
        )
    odd = next((word for word in words if not alphabet.can_spell(word)), None)
    if words and odd is None:
        return words
    lacking = "".join(dict.fromkeys(each for each in odd or "" if not alphabet.can_spell(each)))
    fix = f"write {odd!r:.60} in its letters" if odd else "give some words"
    fix += f", without {lacking!r:.20}" if lacking and lacking != odd else ""
    if odd and any(map(str.isdigit, odd)):
        fix = "write a number as it is spoken, and a boost after a colon, as in 'route sixty six :2.5'"
    raise InputError(f"the symbols of {alphabet.source} cannot spell the hotword {phrase!r:.100}; {fix}")


@final
class Hotwords:
    """A phrase earns its boost when it is complete. Its start gets a part, to stay in the beam."""

    def __init__(self, boosts: Mapping[str, float], alphabet: Alphabet) -> None:
        # Whether only the words in `shares`, and those that hold more than letters, can begin a match.
        self.exact_words = True
        self._boosts: dict[Words, float] = {}
        self._provisional: defaultdict[Words, float] = defaultdict(float)
        self.shares: defaultdict[str, float] = defaultdict(float)  # of each word, in its best phrase
        for phrase, boost in boosts.items():
            words = _spelled(phrase, alphabet)
            if not abs(boost) <= _LARGEST_BOOST:
                raise InputError(f"the hotword {phrase!r:.100} has a boost of {boost}; give one such as 5")
            self._boosts[words] = boost
            for count, word in enumerate(words):
                self.shares[word] = max(self.shares[word], boost / len(words))
                self._provisional[words[:count]] = max(
                    self._provisional[words[:count]], boost * count / len(words)
                )

    def follow(self, begun: Words, word: str) -> tuple[Words, float, float]:
        """The last words that begin a phrase after one more, its boost, and a provisional one."""
        if word not in self.shares:
            return (), 0.0, 0.0
        endings = [(*begun[start:], word) for start in range(len(begun) + 1)]
        earned = sum(self._boosts.get(ending, 0.0) for ending in endings)
        unfinished = [ending for ending in endings if ending in self._provisional] or [()]
        return unfinished[0], earned, max(self._provisional[ending] for ending in unfinished)
