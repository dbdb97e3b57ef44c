"""Lists that guide a search: the only words allowed, and hotwords."""

import math
import re
from pathlib import Path

from nnlm.errors import InputError
from nnlm.formats.kaldi_tables import read_table
from nnlm.formats.text import END, START, UNKNOWN

_NOT_A_WORD = re.compile(rf"{START}|{END}|{UNKNOWN}|<eps>|#\d+", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def read_word_list(path: Path) -> list[str]:
    """Each line's first field, so that Kaldi's words.txt or a pronouncing dictionary will do."""
    if words := [entry.key for entry in read_table(path) if not _NOT_A_WORD.fullmatch(entry.key)]:
        return words
    raise InputError(f"{path} lists no words; give one word a line")


def read_hotwords(path: Path, default_boost: float) -> dict[str, float]:
    """Lines of `words`, `words boost` or, as in sherpa-onnx, `words :boost`."""
    boosts = {}
    for entry in read_table(path):
        *words, last = entry.key, *entry.words()
        boost = default_boost
        if words and _NUMBER.fullmatch(last.removeprefix(":")):
            boost = float(last.removeprefix(":"))
        else:
            words.append(last)
        if words[-1].startswith(":") or not math.isfinite(boost):
            raise InputError(f"{entry.where}: write a word or phrase, and then perhaps a boost such as 5")
        boosts[" ".join(words)] = boost
    return boosts
