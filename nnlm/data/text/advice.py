"""Signs that a text needs other units, or another unknown word, than it was given."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import final

from nnlm.data.text.units import UNSPACED, Units

_OTHER_SPACE = re.compile(r"[^\S\x00-\x7f]|\u200b")
UNSPACED_SCRIPT = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # Thai, Lao, kana and Han
_UNKNOWN_SPELLING = re.compile(r"<(unk|unknown|oov)>|\[(unk|unknown|oov)\]", re.IGNORECASE)
_LONG_WORD = 6  # characters; in those scripts, words are shorter on average

log = logging.getLogger("nnlm")


@final
@dataclass(frozen=True)
class Spacing:
    """Whether ASCII spaces divide a text into words."""

    other_space: str | None = None  # the name of a character that does so instead
    run_together: bool = False  # whether nothing does, as is usual in Chinese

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
        return cls(run_together=2 * unspaced > characters and few_gaps)

    @property
    def has_words(self) -> bool:
        return not self.other_space and not self.run_together

    def warn(self, source: str, units: Units) -> None:
        if self.other_space and units.kind != UNSPACED:
            log.warning(
                "%s seems to have %s between words, but only ASCII spaces and tabs divide them; replace it",
                source,
                self.other_space,
            )
        if self.run_together and units.kind == "words":
            log.warning(
                "%s has hardly any spaces, so whole phrases are words; segment it, or give the units %s",
                source,
                UNSPACED,
            )


def warn_of_character_list(source: str, listed: Sequence[str], counted: Iterable[tuple[str, int]]) -> None:
    """If a list that was taken for words lacks much of the text, and has the characters to spell it."""
    known, words, spelled = set(listed), 0, 0
    for word, count in counted:
        words += count
        spelled += count * (word not in known and known.issuperset(word))
    if 4 * spelled > words and 2 * sum(len(symbol) == 1 for symbol in listed) > len(listed):
        log.warning("%s lists characters, so longer words are unknown; give the units chars", source)


def rival_unknown(words: Iterable[str], unknown: str) -> str | None:
    """Another usual spelling of the unknown word, such as Kaldi's <UNK>, among these words."""
    return next((word for word in words if word != unknown and _UNKNOWN_SPELLING.fullmatch(word)), None)


def warn_of_rival(source: str, used: Sequence[str], listed: Sequence[str], unknown: str) -> None:
    """If the text's words, or the list, seem to have another word in place of the unknown one."""
    candidates = used if unknown in listed else [*used, *listed]
    if unknown not in used and (rival := rival_unknown(candidates, unknown)):
        log.warning(
            "%s: %s is an ordinary word here, and unknown words become %s; if it stands for them, give %s",
            source,
            rival,
            unknown,
            name_unknown(rival),
        )


def name_unknown(word: str) -> str:
    return f"--unk '{word}', or data.vocabulary.unknown in a config"
