"""Words and phrases that the beam search is to favor, in any script and wherever it cuts the text."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import TypeAlias, final

from nnlm.errors import InputError
from nnlm.formats.text import split_units
from nnlm.search.ctc.alphabet import Alphabet

Words: TypeAlias = tuple[str, ...]

_LARGEST_BOOST = 1e6
_MOST_WORDS = 50  # in a phrase
_PUNCTUATION = '.,!?;:"()\u00a1\u00ab\u00bb\u00bf\u060c\u061f\u0964\u2013\u2014\u201c\u201d\u201e\u2026'
_MOST_MARKS = 4  # at one end of a word


def _spelled(phrase: str, alphabet: Alphabet) -> list[str]:
    words = alphabet.units(phrase)
    if len(words) > _MOST_WORDS:
        raise InputError(
            f"the hotword {phrase!r:.60} has {len(words):,} words, and at most {_MOST_WORDS} are allowed; "
            "give each word or phrase a line of its own"
        )
    odd = next((word for word in words if not alphabet.can_spell(word)), None)
    if words and odd is None:
        return words
    letters = dict.fromkeys(odd or "")
    lacking = "".join(each for each in letters if not alphabet.can_spell(alphabet.respelled(each)))
    fix = f"write {odd!r:.60} in its letters" if odd else "give some words"
    fix += f", without {lacking!r:.20}" if lacking and lacking != odd else ""
    if odd and any(map(str.isdigit, odd)):
        fix = "write a number as it is spoken, and a boost after a colon, as in 'route sixty six :2.5'"
    raise InputError(f"the symbols of {alphabet.source} cannot spell the hotword {phrase!r:.100}; {fix}")


@lru_cache(1 << 14)
def _typed_forms(unit: str) -> frozenset[str]:
    """How a hotword may have it: also in lower case, and with less of the punctuation around it."""
    before, after = (len(unit) - len(strip(_PUNCTUATION)) for strip in (unit.lstrip, unit.rstrip))
    cuts = (
        unit[start : len(unit) - cut]
        for start in range(min(before, _MOST_MARKS) + 1)
        for cut in range(min(after, _MOST_MARKS) + 1)
    )
    return frozenset(form for each in cuts if each for form in (each, each.lower()))


@final
class Hotwords:
    """A phrase earns its boost when it is complete. Its start gets a part, to stay in the beam."""

    def __init__(self, boosts: Mapping[str, float], alphabet: Alphabet) -> None:
        # Phrases and their starts are units with a space before each.
        self._boosts: dict[str, float] = {}
        self._provisional: dict[str, float] = {}
        self.shares: defaultdict[str, float] = defaultdict(float)  # of each word, in its best phrase
        self.words: list[list[str]] = []  # the units of each, which any word list allows
        for phrase, boost in boosts.items():
            units, start = _spelled(phrase, alphabet), ""
            if not abs(boost) <= _LARGEST_BOOST:
                raise InputError(f"the hotword {phrase!r:.100} has a boost of {boost}; give one such as 5")
            for count, unit in enumerate(units):
                if start:
                    part = boost * count / len(units)
                    self._provisional[start] = max(self._provisional.get(start, 0.0), part)
                start += f" {unit}"
                cases = (unit.capitalize(), unit.upper()) if alphabet.is_cased and unit.islower() else ()
                for form in unit, *filter(alphabet.can_spell, cases):
                    self.shares[form] = max(self.shares[form], boost / len(units))
            self._boosts[start] = boost
            self.words += map(alphabet.units, phrase.split())
        self.largest_boost = float(max(map(abs, boosts.values()), default=0))
        # Whether only the words in `shares`, and those that hold more than letters, can begin a match.
        self.exact_words = not boosts or not (alphabet.is_cased or alphabet.cuts_vary)

    def follow(self, begun: Words, word: str) -> tuple[Words, float, float]:
        """The phrases that are begun after one more word, the boost that it earns, and a provisional one."""
        earned = 0.0
        for unit in split_units(word):
            endings = [f"{start} {form}" for start in ("", *begun) for form in _typed_forms(unit)]
            begun = tuple(sorted(ending for ending in endings if ending in self._provisional))
            # A phrase that is listed in two spellings counts once.
            whole = sorted(
                (ending.count(" "), self._boosts[ending]) for ending in endings if ending in self._boosts
            )
            earned += sum(dict(whole).values())
        return begun, earned, max((self._provisional[start] for start in begun), default=0.0)
