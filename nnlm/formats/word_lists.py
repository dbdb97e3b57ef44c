"""Lists that guide a search: the only words allowed, and hotwords."""

import math
import re
from collections.abc import Collection
from pathlib import Path

from nnlm.errors import InputError
from nnlm.formats.text import END, START, UNKNOWN, UNSPACED_SCRIPT, display_name, each_line

_NOT_A_WORD = re.compile(rf"{START}|{END}|{UNKNOWN}|<eps>", re.IGNORECASE)
_NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_COMMENT = re.compile(r"(?<!\S)#.*|^;;;.*")  # the second is CMUdict's
_BOOST = re.compile(rf"(?!(?<=[0-9]):[0-9]+$)[\t:\uff1a] *({_NUMBER})$")  # but 10:30 is a word
_PHONE_BYTES = 2.5  # on average, without stress and position: ARPAbet has 1.4


def _lines(path: Path) -> dict[int, str]:
    """Return each line that holds more than a comment, by its number."""
    lines = enumerate(each_line(path), 1)
    if kept := {number: text for number, line in lines if (text := _COMMENT.sub("", line).strip())}:
        return kept
    raise InputError(f"{display_name(path)} is empty; list some words, or leave its option out")


def _is_plainly_pronounced(word: str, rest: list[str]) -> bool:
    """Whether `rest` spells the word in pieces, is in /slashes/ or [brackets], or romanizes it."""
    said = "".join(rest)
    is_romanized = bool(UNSPACED_SCRIPT.match(word)) and said.isascii()
    return said.strip("\u2581_|") == word or said.startswith(("/", "[")) or is_romanized


def _are_pronunciations(rows: Collection[list[str]]) -> bool:
    """Whether each word is followed by its phones, or by pieces that spell it."""
    by_phones = [(word, rest) for word, *rest in rows if not _is_plainly_pronounced(word, rest)]
    phones = [re.split(r"[0-9_]", field)[0] for _, rest in by_phones for field in rest]
    are_short = len("".join(phones).encode()) <= _PHONE_BYTES * len(phones)
    are_many = 2 * len(phones) >= sum(len(word) for word, _ in by_phones if word[0].isalpha())
    return all(len(row) > 1 for row in rows) and are_short and are_many


def read_word_list(path: Path) -> list[str]:
    """Read one word a line, as in Kaldi's words.txt or a pronouncing dictionary, or all on one line."""
    lines = _lines(path)
    if len(lines) == 1:
        words = re.findall(r"[^\s,;]+", lines[min(lines)])
        words = words[:1] if len(words) == 2 and re.fullmatch(_NUMBER, words[1]) else words
    else:
        rows = {}
        for number, line in lines.items():
            word, *rest = line.split()
            if rest or not _NOT_A_WORD.fullmatch(word):
                rows[number] = [word, *(field for field in rest if not re.fullmatch(_NUMBER, field))]
        longest = max(rows, key=lambda number: len(rows[number]), default=0)
        if longest and len(rows[longest]) > 1 and not _are_pronunciations(rows.values()):
            raise InputError(
                f"{display_name(path)}, line {longest}: {lines[longest]!r:.60} seems to be several words; "
                "give one word a line, or of a dictionary only the first column"
            )
        words = [row[0] for row in rows.values()]
    if words := [word for word in words if not _NOT_A_WORD.fullmatch(word)]:
        return words
    raise InputError(f"{display_name(path)} lists no words; give one word a line")


def read_hotwords(path: Path, default_boost: float) -> dict[str, float]:
    """Read one phrase a line. A final number is a boost only after a tab or, as in sherpa-onnx, a colon."""
    boosts = {}
    for number, line in _lines(path).items():
        marked = _BOOST.search(line)
        phrase, boost = (line[: marked.start()], float(marked[1])) if marked else (line, default_boost)
        words = phrase.split()
        if not words or any(word.startswith(":") for word in words) or not math.isfinite(boost):
            raise InputError(
                f"{display_name(path)}, line {number}: write words, then perhaps a boost such as :2.5"
            )
        boosts[" ".join(words)] = boost
    return boosts
