"""ARPA n-gram files as toolkits really write them, and the one strict form that KenLM reads."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import IO, TypeAlias

from nnlm.errors import InputError
from nnlm.files import most_bytes
from nnlm.formats.text import END, START, UNKNOWN, each_line, split_words

NEVER = -99.0  # ARPA's base-10 log of zero

Words: TypeAlias = tuple[str, ...]
Ngrams: TypeAlias = dict[Words, tuple[float, float]]  # base-10 logs: the probability, and the backoff weight

_SECTION = re.compile(r"\\(\d{1,3})-grams:", re.IGNORECASE)
_COUNT = re.compile(r"ngram\s*(\d{1,3})\s*=\s*(\d{1,18})", re.IGNORECASE)
_SPELLINGS = {"<UNK>": UNKNOWN}  # as in KenLM
_ROUNDING = 1e-3  # some toolkits write a probability of one as a little more
_LONGEST = 16  # words; completing an n-gram takes the cube of its length
_SHORTEST_LINE = len("0 a\n")


def _entry(fields: list[str], order: int, where: str) -> tuple[Words, tuple[float, float]]:
    try:
        if len(fields) - order not in (1, 2):
            raise ValueError
        probability, backoff = float(fields[0]), float(fields[-1]) if len(fields) == order + 2 else 0.0
        if not (probability < _ROUNDING and backoff < math.inf):
            raise ValueError
    except ValueError:
        found = " ".join(fields)
        raise InputError(
            f"{where}: {found!r:.100} is not a {order}-gram, "
            "which is a base-10 log-probability, the words, and perhaps a backoff weight"
        ) from None
    words = fields[1 : order + 1]
    return tuple(map(_SPELLINGS.get, words, words)), (min(max(probability, NEVER), 0.0), max(backoff, NEVER))


def _skip_comment(path: Path, lines: Iterator[tuple[int, str]]) -> None:
    """Skip what stands above `\\data\\`, but refuse IRSTLM's own forms, whose numbers mean other things."""
    for _, line in lines:
        if line.lower() == "\\data\\":
            return
        if split_words(line)[:1] in (["iARPA"], ["qARPA"]):
            raise InputError(f"{path} is IRSTLM's {line[:5]}; convert it with compile-lm --text=yes")
    raise InputError(f"{path} has no line \\data\\; give an ARPA file or a KenLM binary")


def _check_end(
    path: Path, rest: Iterator[tuple[int, str]], promised: dict[int, int], found: Counter[int]
) -> None:
    """More n-grams than the header counts do no harm, since all are read."""
    for order, count in promised.items():
        if found[order] < count:
            raise InputError(
                f"{path} has {found[order]:,} of its {count:,} {order}-grams; copy it again or, if the "
                f"others were taken out on purpose, write 'ngram {order}={found[order]}' in its header"
            )
    for number, line in rest:
        if line and not line.startswith("#"):
            raise InputError(f"{path}, line {number}: more follows \\end\\; keep one plain model in a file")


def _entries(path: Path) -> Iterator[tuple[Words, tuple[float, float], str]]:
    """Yield each n-gram, its numbers and its place."""
    lines = enumerate((line.strip(" \t") for line in each_line(path)), 1)
    _skip_comment(path, lines)
    name = str(path)
    order, promised, found, unigrams = 0, dict[int, int](), Counter[int](), set[str]()
    for number, line in lines:
        where = f"{name}, line {number}"
        if line.lower() == "\\end\\":
            _check_end(path, lines, promised, found)
            return
        if section := _SECTION.fullmatch(line):
            if int(section[1]) <= order:
                raise InputError(
                    f"{where}: the {section[1]}-grams follow the {order}-grams; list shorter ones first"
                )
            if (order := int(section[1])) > _LONGEST:
                raise InputError(f"{where}: n-grams of over {_LONGEST} words are not read; lower the order")
        elif line and order:
            found[order] += 1
            words, numbers = _entry(fields := split_words(line), order, where)
            if order == 1:
                unigrams.add(fields[1])
                if len(unigrams) < found[1]:
                    raise InputError(
                        f"{where}: {fields[1]!r:.100} is listed twice, as after a change of letter case; "
                        "estimate the model again from the changed text"
                    )
            yield words, numbers, where
        elif count := _COUNT.fullmatch(line):
            promised[int(count[1])] = int(count[2])
            if _SHORTEST_LINE * sum(promised.values()) > most_bytes(path):  # KenLM would make room for them
                raise InputError(f"{where}: the file is too small for so many n-grams; is it truncated?")
    raise InputError(f"{path} is truncated: it has no line \\end\\; copy it again")


def read_words(path: Path) -> list[str]:
    """Return the unigrams. The rest of the file is not read."""
    return [words[0] for words, _, _ in takewhile(lambda entry: len(entry[0]) == 1, _entries(path))]


def _backed_off(ngrams: Ngrams, words: Words) -> float:
    if words in ngrams:
        return ngrams[words][0]
    return ngrams.get(words[:-1], (0.0, 0.0))[1] + _backed_off(ngrams, words[1:])


def _add_with_parts(ngrams: Ngrams, words: Words) -> None:
    """KenLM looks an n-gram up by way of its beginning and its end, so both must be listed."""
    if words not in ngrams:
        ngrams[words] = min(0.0, _backed_off(ngrams, words)), 0.0
    for part in words[:-1], words[1:]:
        if part and part not in ngrams:
            _add_with_parts(ngrams, part)


def read_arpa(path: Path) -> Ngrams:
    """Read the whole model, and add the entries that KenLM needs. They change no probability."""
    ngrams: Ngrams = {(START,): (NEVER, 0.0)}
    for words, numbers, where in _entries(path):
        if len(words) > 1 and (unlisted := [word for word in words if (word,) not in ngrams]):
            raise InputError(f"{where}: {unlisted[0]!r:.100} is not among the 1-grams; list it there")
        ngrams[words] = numbers
    if (END,) not in ngrams:
        raise InputError(f"{path} has no 1-gram {END}, so it cannot score a sentence; give a model that has")
    longest = max(map(len, ngrams))
    # The longest n-grams never use their backoff weights.
    ngrams |= {words: (numbers[0], 0.0) for words, numbers in ngrams.items() if len(words) == longest}
    for words in list(ngrams):
        _add_with_parts(ngrams, words)
    _add_with_parts(ngrams, (START, END))  # KenLM needs a bigram
    return ngrams


def write_arpa(ngrams: Ngrams, file: IO[str]) -> None:
    orders: list[list[Words]] = [[] for _ in range(max(map(len, ngrams)))]
    for words in ngrams:
        orders[len(words) - 1].append(words)
    file.write("\\data\\\n")
    file.writelines(f"ngram {order}={len(entries)}\n" for order, entries in enumerate(orders, 1))
    for order, entries in enumerate(orders, 1):
        file.write(f"\n\\{order}-grams:\n")
        for words in entries:
            probability, backoff = ngrams[words]
            ending = f"\t{backoff}\n" if backoff else "\n"
            file.write(f"{probability}\t{' '.join(words)}{ending}")
    file.write("\n\\end\\\n")
