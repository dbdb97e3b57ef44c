"""Where sentences end in raw text, and which line ends are only those of hard-wrapped paragraphs."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from unicodedata import normalize

import regex
import sentencex

from nnlm.data.text.spelling import TERMINAL_CODES
from nnlm.errors import InputError
from nnlm.formats.text import UNSPACED_SCRIPT, SentenceReader, display_name, read_blocks

PASSAGE_CHARACTERS = 1 << 18
_WRAPPED_COLUMNS = range(30, 161)
_FULL_LINE = 0.75  # of a paragraph's width, with the next line's first word
_OPEN_ENDS = tuple(':,-"\u2014\u201d\uff1a')  # of a paragraph that leads into the next, or breaks off
_ORDINAL_DOT = ("cs", "da", "de", "et", "fi", "hr", "hu", "is", "lv", "no", "pl", "sk", "sl", "sr", "tr")

_CLOSERS = r"""[\p{Pe}\p{Pf}"'*_\u201c\u2018\u00ab\u2039]"""  # German closes with what English opens with
_WIDE_MARKS = r"[\u3002\uff01\uff1f\uff61]"  # no space follows them
_END = regex.compile(
    r"\p{Sentence_Terminal}(?<!\p{Sentence_Terminal}.)\p{Sentence_Terminal}*+(?:"  # a run is tried once
    rf"(?<={_WIDE_MARKS})(?:(?<=\u3002)[\p{{Pe}}\p{{Pf}}]*+|(?![\p{{Pe}}\p{{Pf}}]))"
    rf"|(?P<closers>{_CLOSERS}*+(?:[ \u00a0\u202f]\u00bb(?!\w))?+)(?=\s)"
    r"(?=[^\p{L}\p{N}\n]{0,20}+(?P<next>[\p{L}\p{N}]{0,20})))"
)
_LAST_WORD = regex.compile(r"(?r)[\p{L}\p{N}\p{M}.'\u2019]{0,20}")
_FINAL_MARK = regex.compile(rf"(?r)(\p{{Sentence_Terminal}})({_CLOSERS}*)")
_HAS_WORD = regex.compile(r"[\p{L}\p{N}]")
# How a heading, a list's item, a table's row or an author's name under a quotation starts.
_OWN_LINE = regex.compile(r"\s*(?:#+ |[*+\u2022|] |\d{1,2}\) )|\s+--|\s*[-\u2013\u2014]+ \P{Ll}")
_WIDE = regex.compile(r"[\p{East_Asian_Width=W}\p{East_Asian_Width=F}]")
_MARK = regex.compile(r"\p{Mn}")
_BEYOND_ALPHABETS = regex.compile(
    r"[\u0300-\u036f\u0590-\U0010ffff]"
)  # where those two are; a quicker search
_FIRST_WORD = regex.compile(r"[\p{L}\p{N}]{1,20}")
_BROKEN_WORD = regex.compile(r"(?<=\p{Ll})[-\u00ad]\n(?=\p{Ll})(?!(?:and|or|und|oder)\b)")
# Where to cut a text, the best first. Only the first two are sure to leave all sentences as they are.
_CUTS = [
    regex.compile(f"(?r){pattern}")
    for pattern in (
        r"\n[^\p{L}\p{N}\n]*\n",
        rf"\p{{Ll}}{{4}}[.!?]{_CLOSERS}* *\n(?=\p{{Lu}})|\u3002\n",
        r"\n",
        r"\p{Ll} (?=\p{Ll})",
        r"\u3002[\p{Pe}\p{Pf}]*(?=\w)",
        r"\s",
    )
]


def read_passages(path: Path | SentenceReader) -> Iterator[str]:
    """Yield parts that can be cleaned apart. The cuts depend on the text alone, not on how it arrives."""
    text = ""
    for block in read_blocks(path, whole_words=False):
        text += block.decode()
        while len(text) > PASSAGE_CHARACTERS:
            cut = next(filter(None, (each.search(text, 0, PASSAGE_CHARACTERS) for each in _CUTS)), None)
            if not cut:
                raise InputError(
                    f"{display_name(path)} has over {PASSAGE_CHARACTERS:,} characters without a space or "
                    "a full stop; give text whose words are separated by spaces"
                )
            yield text[: cut.end()]
            text = text[cut.end() :]
    yield text + "\n"


def one_sentence_a_line(text: str, language: str | None) -> str:
    language = language or "en"
    lines: list[str] = []
    paragraph: list[str] = []
    *whole, unfinished = TERMINAL_CODES.sub("", text).split("\n")
    for line in [*whole, ""]:
        if _HAS_WORD.search(line):
            paragraph.append(line.rstrip())
        else:
            lines += _unwrapped(paragraph, language) if len(paragraph) > 1 else paragraph
            lines.append(line)
            paragraph = []
    lines[-1] = unfinished
    return _END.sub(lambda end: end[0] + "\n" * _ends_sentence(end, language), "\n".join(lines))


def _ends_sentence(end: regex.Match[str], language: str) -> bool:
    following = end["next"]
    if following is None:
        return True
    if not following or following[0].islower():  # as in: "Why?" said he.
        return False
    if end[0] != ".":
        return True
    word = _LAST_WORD.match(end.string, 0, end.start())
    return bool(word and _is_full_stop(word[0], following, language))


def _is_full_stop(word: str, following: str, language: str) -> bool:
    """Whether the dot between two words ends a sentence, rather than an abbreviation or an ordinal."""
    word = normalize("NFC", word.lstrip(".'\u2019"))
    if word.isdecimal():
        return len(word) > 2 or language not in _ORDINAL_DOT
    if len(word) == 1 and word.lower() != word.upper() and (word, language) != ("I", "en"):  # an initial
        return False
    if word.lower() == "no":
        return not following.isdecimal()
    return _splits(word, "Zzz", language) or _splits(word, following, language)


@lru_cache(1 << 16)
def _splits(word: str, following: str, language: str) -> bool:
    """The library knows each language's abbreviations. Given whole texts, it would not split quotations."""
    return len(sentencex.segment(language, f"Zzz zzz {word}. {following} zzz")) > 1


def _unwrapped(lines: list[str], language: str) -> list[str]:
    """Join a paragraph's lines, if they are filled to one width and its sentences run across them."""
    widths = list(map(_columns, lines))
    width = sorted(widths)[len(lines) * 19 // 20]
    if width not in _WRAPPED_COLUMNS:
        return lines
    closed = [_is_closed(line, after, language) for line, after in pairwise([*lines, ""])]
    closed[-1] |= lines[-1].endswith(_OPEN_ENDS)
    inner = sum(
        _ends_sentence(end, language)
        for line in lines
        for end in _END.finditer(line)
        if end.end() < len(line)
    )
    if 20 * (inner + sum(closed)) < len(lines) or sum(closed) > 3 * (inner + 1):
        return lines  # it has hardly any punctuation, or has that only at the ends of lines

    # Each of these numbers is that of a line, and stands for the break after it.
    first_words = [line.split()[0][:20] for line in lines[1:]]
    joinable = [
        at for at, after in enumerate(lines[1:]) if lines[at][0] != "#" and not _OWN_LINE.match(after)
    ]
    unclosed = [at for at in joinable if not closed[at]]
    wraps = {at for at in unclosed if widths[at] + _columns(first_words[at]) > _FULL_LINE * width}
    if not wraps or 2 * len(wraps) < len(unclosed):
        return lines
    wraps.update(at for at in joinable if first_words[at][0].islower())
    joined = [[lines[0]]]
    for at, after in enumerate(lines[1:]):
        if at in wraps:
            joined[-1].append(after.lstrip().lstrip("> "))
        else:
            joined.append([after])
    return [_join(parts) for parts in joined]


def _columns(line: str) -> int:
    if line.isascii() or not _BEYOND_ALPHABETS.search(line):
        return len(line)
    return len(line) + len(_WIDE.findall(line)) - len(_MARK.findall(line))


def _is_closed(line: str, after: str, language: str) -> bool:
    """Whether a sentence ends with the line."""
    if not (mark := _FINAL_MARK.match(line)):
        return False
    following = first[0] if (first := _FIRST_WORD.search(after)) else ""
    if mark[2]:
        return not following[:1].islower()
    word = _LAST_WORD.match(line, 0, mark.start())
    return mark[1] != "." or not after or bool(word and _is_full_stop(word[0], following, language))


def _join(lines: list[str]) -> str:
    first, *others = _BROKEN_WORD.sub("", "\n".join(lines)).split("\n")
    parts = [first]
    for line in others:
        is_unspaced = UNSPACED_SCRIPT.match(parts[-1][-1:]) and UNSPACED_SCRIPT.match(line)
        parts += [line] if is_unspaced else [" ", line]
    return "".join(parts)
