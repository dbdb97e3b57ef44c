"""The symbols of texts and of transcripts, the rules that choose them, and signs that others are needed."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import final

import numpy as np
from numpy.typing import NDArray

from nnlm.data.text.units import SPACE, UNSPACED, Units
from nnlm.errors import InputError, option
from nnlm.formats.text import END, START, UNKNOWN, UNSPACED_SCRIPT, each_line, read_blocks, split_words

_OTHER_SPACE = re.compile(r"[^\S\x00-\x7f]|\u200b")
_UNKNOWN_SPELLING = re.compile(r"<(unk|unknown|oov)>|\[(unk|unknown|oov)\]", re.IGNORECASE)
_LONG_WORD = 6  # characters; in those scripts, words are shorter on average
_LONG_LINE = 4  # characters; shorter lines may be a list of words
_HAN_PHRASE = re.compile("[\u3400-\u9fff]{7,}")  # hardly any word is so long
_MOST_IN_PHRASES = 0.1  # of a segmented text's characters
_USUAL_UNKNOWN_SHARE = 0.001  # of a text whose rare words were replaced
BLANKS = ("<blank>", "<blk>", "<pad>", "[pad]", "<eps>")  # as recognizers spell it, the likeliest first


class Vocabulary:
    """Words in the order of their ids. `</s>` and the unknown word are appended if they are missing."""

    def __init__(self, words: Iterable[str], unknown: str = UNKNOWN) -> None:
        self.words = list(words)
        self.words += [word for word in (END, unknown) if word not in self.words]
        self._ids = {word: index for index, word in enumerate(self.words)}
        if len(self._ids) < len(self.words):
            raise InputError(f"the vocabulary repeats {repeated_word(self.words)!r}; list each word once")
        self.end = self._ids[END]
        self.unknown = self._ids[unknown]

    def __len__(self) -> int:
        return len(self.words)

    def ids(self, words: Iterable[str]) -> NDArray[np.int32]:
        """The id of each word, or -1 where it is not in the vocabulary."""
        return np.fromiter(map(self._ids.get, words, itertools.repeat(-1)), np.int32)


@dataclass(frozen=True)
class VocabularyRule:
    """Which words to keep: by default, all. `size` counts `</s>` and the unknown word."""

    size: int | None = None
    min_count: int = 1
    file: Path | None = None
    unknown: str = UNKNOWN

    def __post_init__(self) -> None:
        if self.size is not None and self.size < 3:
            raise InputError(f"the vocabulary size is {self.size}; give 3 or more: it counts </s> and <unk>")
        if self.min_count < 1:
            raise InputError(f"the minimum count is {self.min_count}; give 1 or more")
        if self.file is not None and (self.size is not None or self.min_count > 1):
            raise InputError("a vocabulary file is used as it is; give no size or minimum count with it")
        if split_words(self.unknown) != [self.unknown] or not self.unknown.isprintable():
            raise InputError(f"the unknown word is {self.unknown!r}; give one word, as the text spells it")
        if self.unknown in (START, END, SPACE):
            raise InputError(f"{self.unknown} has another meaning, so it cannot be the unknown word")

    def choose(self, words: Sequence[str], counts: NDArray[np.int64]) -> Vocabulary:
        """The two markers, then the words that size and count allow, by falling count; ties keep order."""
        order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts >= self.min_count)]
        kept = (words[index] for index in order.tolist() if words[index] not in (END, self.unknown))
        return Vocabulary([END, self.unknown, *kept][: self.size], self.unknown)


def repeated_word(words: Sequence[str]) -> str | None:
    return next((word for word, count in Counter(words).items() if count > 1), None)


def read_symbols(path: Path) -> list[str]:
    """Read one word a line, or a Kaldi table of `word id` lines, keeping the order or the ids."""
    content = b"".join(read_blocks(path))
    if re.search(rb"(?m)^\S+[ \t]+[0-9]+$", content):  # in a table, the symbol may itself be a space
        content = re.sub(rb"(?m)^ (?=[ \t][0-9]+$)", SPACE.encode(), content)
    lines = content.split(b"\n")
    rows = [(number, fields) for number, line in enumerate(lines, 1) if (fields := line.split())]
    if not rows:
        raise InputError(f"{path} lists no words; give one word a line")
    is_table = len(rows[0][1]) > 1
    words: dict[int, str] = {}
    line_of: dict[str, int] = {}
    for number, fields in rows:
        where, word = f"{path}, line {number}", fields[0].decode()
        if len(fields) != 1 + is_table or (is_table and not (fields[1].isdigit() and len(fields[1]) < 20)):
            found = b" ".join(fields).decode()[:60]
            raise InputError(f"{where}: found {found!r}; give one word on every line, or 'word id' on all")
        if line_of.setdefault(word, number) != number:
            raise InputError(f"{where}: {word!r} is also on line {line_of[word]}; list each word once")
        index = int(fields[1]) if is_table else len(words)
        if index in words or index >= len(rows):
            raise InputError(
                f"{where}: {word!r} has id {index}, but the ids must be 0 to {len(rows) - 1}, each once. "
                "If these are counts, or the ids don't matter, keep only the words: awk '{print $1}'"
            )
        words[index] = word
    return [words[index] for index in range(len(words))]


@final
@dataclass(frozen=True)
class Spacing:
    """Whether ASCII spaces divide a text into words."""

    other_space: str | None = None  # the name of a character that does so instead
    run_together: bool = False  # whether nothing does, as is usual in Chinese
    word_length: float = 0.0  # on average
    has_phrases: bool = False  # whether much of it is unsegmented Chinese, whatever spaces stand around that

    @classmethod
    def of(cls, counted: Iterable[tuple[str, int]], sentences: int) -> "Spacing":
        """From each word and its count."""
        spaces: Counter[str] = Counter()
        words = characters = unspaced = in_phrases = 0
        for word, count in counted:
            words += count
            characters += count * len(word)
            if not word.isascii():
                unspaced += count * len(UNSPACED_SCRIPT.findall(word))
                in_phrases += count * sum(map(len, _HAN_PHRASE.findall(word)))
                for space in _OTHER_SPACE.findall(word):
                    spaces[space] += count
        gaps = words - sentences
        if spaces.total() > gaps:
            space = spaces.most_common(1)[0][0]
            return cls(other_space=f"U+{ord(space):04X} ({unicodedata.name(space, 'a control character')})")
        few_gaps = 2 * gaps < sentences or characters > _LONG_WORD * words
        return cls(
            run_together=2 * unspaced > characters and few_gaps,
            word_length=characters / max(words, 1),
            has_phrases=in_phrases > _MOST_IN_PHRASES * characters,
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
        is_unsegmented = self.has_phrases or (self.run_together and self.word_length > _LONG_LINE)
        if is_unsegmented and units.kind == "words":
            raise InputError(
                f"{source} has hardly any spaces between its words, so whole phrases would be words; "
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


def refuse_piece_list(source: str, listed: Sequence[str], words: Iterable[str]) -> None:
    """If a list that was taken for words is a recognizer's pieces, and the text is not split into them."""
    marked = {symbol for symbol in listed if symbol.startswith("\u2581")}
    if 10 * len(marked) > len(listed) and marked.isdisjoint(words):
        raise InputError(
            f"{source} lists SentencePiece's pieces, so most words would be unknown; "
            f"give their model as {option('sentencepiece')}, or as data.units.model in a config"
        )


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


def read_recognizer_symbols(path: Path) -> list[str]:
    """If nothing else separates words, a list's only line of spaces is a symbol too."""
    symbols = read_symbols(path)
    if not path.is_file() or SPACE in symbols or any(symbol[0] in "|\u2581" for symbol in symbols):
        return symbols
    rows = [split_words(line) for line in each_line(path) if line]
    if rows.count([]) == 1 and max(map(len, rows)) == 1:  # a table's space has an id beside it
        symbols.insert(rows.index([]), SPACE)
    return symbols


def saved_units(frontend: str | None, symbols: Sequence[str]) -> Units:
    """Transcripts that were saved without their units are characters if one symbol is a space."""
    return Units.of("chars") if not frontend and SPACE in symbols else Units(frontend)
