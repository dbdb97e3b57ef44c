"""Lists that guide a search: the only words allowed, and hotwords."""

import math
import re
from itertools import chain
from pathlib import Path

from nnlm.errors import InputError
from nnlm.formats.text import END, START, UNKNOWN, display_name, read_lines, split_words

_NOT_A_WORD = re.compile(rf"{START}|{END}|{UNKNOWN}|<eps>|#\d+", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def _rows(path: Path) -> dict[int, list[str]]:
    """The fields of each line that has any, by its number."""
    lines = enumerate(chain.from_iterable(read_lines(path)), 1)
    if rows := {number: fields for number, line in lines if (fields := split_words(line))}:
        return rows
    raise InputError(f"{display_name(path)} is empty; list some words, or leave its option out")


def read_word_list(path: Path) -> list[str]:
    """Each line's first field, so that Kaldi's words.txt or a pronouncing dictionary will do."""
    if words := [word for word, *_ in _rows(path).values() if not _NOT_A_WORD.fullmatch(word)]:
        return words
    raise InputError(f"{display_name(path)} lists no words; give one word a line")


def read_hotwords(path: Path, default_boost: float) -> dict[str, float]:
    """Lines of `words`, `words boost` or, as in sherpa-onnx, `words :boost`."""
    boosts = {}
    for number, (*words, last) in _rows(path).items():
        boost = default_boost
        if words and _NUMBER.fullmatch(last.removeprefix(":")):
            boost = float(last.removeprefix(":"))
        else:
            words.append(last)
        if words[-1].startswith(":") or not math.isfinite(boost):
            raise InputError(
                f"{display_name(path)}, line {number}: write words, then perhaps a boost such as 5"
            )
        boosts[" ".join(words)] = boost
    return boosts
