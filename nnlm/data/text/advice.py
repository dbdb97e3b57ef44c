"""Signs that a text needs other units, or another unknown word, than it was given."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import final

from nnlm.data.text.units import UNSPACED, Units
from nnlm.errors import InputError, option
from nnlm.formats.text import UNKNOWN, UNSPACED_SCRIPT

_OTHER_SPACE = re.compile(r"[^\S\x00-\x7f]|\u200b")
_UNKNOWN_SPELLING = re.compile(r"<(unk|unknown|oov)>|\[(unk|unknown|oov)\]", re.IGNORECASE)
_LONG_WORD = 6  # characters; in those scripts, words are shorter on average
_LONG_LINE = 4  # characters; shorter lines may be a list of words
_USUAL_UNKNOWN_SHARE = 0.001  # of a text whose rare words were replaced


@final
@dataclass(frozen=True)
class Spacing:
    """Whether ASCII spaces divide a text into words."""

    other_space: str | None = None  # the name of a character that does so instead
    run_together: bool = False  # whether nothing does, as is usual in Chinese
    word_length: float = 0.0  # on average

    @classmethod
    def of(cls, counted: Iterable[tuple[str, int]], sentences: int) -> "Spacing":
        """From each word and its count."""
        spaces: Counter[str] = Counter()
        words = characters = unspaced = 0
        for word, count in counted:
            words += count
            characters += count * len(word)
            if not word.isascii():
                unspaced += count * len(UNSPACED_SCRIPT.findall(word))
                for space in _OTHER_SPACE.findall(word):
                    spaces[space] += count
        gaps = words - sentences
        if spaces.total() > gaps:
            space = spaces.most_common(1)[0][0]
            return cls(other_space=f"U+{ord(space):04X} ({unicodedata.name(space, 'a control character')})")
        few_gaps = 2 * gaps < sentences or characters > _LONG_WORD * words
        return cls(
            run_together=2 * unspaced > characters and few_gaps, word_length=characters / max(words, 1)
        )

    @property
    def has_words(self) -> bool:
        return not self.other_space and not self.run_together

    def check(self, source: str, units: Units) -> None:
        """Whole phrases as words are mostly OOVs, which give a perplexity that looks good."""
        if self.other_space and units.kind != UNSPACED:
            raise InputError(
                f"{source} has {self.other_space} between words, but only ASCII spaces and tabs divide them; "
                "replace it"
            )
        if self.run_together and self.word_length > _LONG_LINE and units.kind == "words":
            raise InputError(
                f"{source} has hardly any spaces, so whole phrases would be words; "
                f"segment it, or give the units {UNSPACED} ({option('units')}, or data.units in a config)"
            )


def refuse_character_list(source: str, listed: Sequence[str], counted: Iterable[tuple[str, int]]) -> None:
    """If a list that was taken for words lacks much of the text, and has the characters to spell it."""
    known, words, spelled = set(listed), 0, 0
    for word, count in counted:
        words += count
        spelled += count * (word not in known and known.issuperset(word))
    if 4 * spelled > words and 2 * sum(len(symbol) == 1 for symbol in listed) > len(listed):
        raise InputError(f"{source} lists characters, so longer words would be unknown; give the units chars")


def rival_unknown(words: Iterable[str], unknown: str) -> str | None:
    """Another usual spelling of the unknown word, such as Kaldi's <UNK>, among these words."""
    return next((word for word in words if word != unknown and _UNKNOWN_SPELLING.fullmatch(word)), None)


def own_unknown(counts: Mapping[str, int], listed: Sequence[str]) -> str:
    """The spelling of the unknown word that a text or its list has, or else <unk>."""
    if counts.get(UNKNOWN):
        return UNKNOWN
    least = max(1, _USUAL_UNKNOWN_SHARE * sum(counts.values()))
    common = [word for word, count in counts.items() if count >= least]
    candidates = set(listed).intersection(common) if UNKNOWN in listed else {*common, *listed}
    return rival_unknown((word for word in [*common, *listed] if word in candidates), UNKNOWN) or UNKNOWN


def name_unknown(word: str) -> str:
    return f"{option('unk')} '{word}', or data.vocabulary.unknown in a config"
