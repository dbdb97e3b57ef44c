"""Small n-grams in each kind of units, and the probability of a text by listing all its cuts."""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

import nnlm

CHINESE = "天气好"


class Kind(NamedTuple):
    """What each symbol spells, and how a sentence's text may be framed."""

    spellings: dict
    frames: tuple = (" {}",)
    letters: str = "ab"
    empty: str = ""  # the text of a sentence without words


def _letters(boundary, frame="{}", letters="ab"):
    return Kind({boundary: " "} | {each: each for each in letters}, (frame,), letters)


def _opening(mark):
    return {f"{mark}{each}": f" {each}" for each in ("a", "ab", "bab")} | {mark: " "}


_PLAIN = {each: each for each in ("a", "b", "ba", "aab")}
_OF_CHINESE = {each: each for each in (*CHINESE, "天气", "气好", "好a")}
KINDS = {
    "letters": _letters("|"),
    "closed letters": _letters("_", "{} ")._replace(empty=" "),
    "opened letters": _letters("▁", " {}"),
    "sentencepiece": Kind(_opening("▁") | _PLAIN),
    "wordpiece": Kind({each: f" {each}" for each in _PLAIN} | {f"##{each}": each for each in _PLAIN}),
    "subword-nmt": Kind({e: f"{e} " for e in _PLAIN} | {f"{e}@@": e for e in _PLAIN}, ("{} ",)),
    "word ends": Kind({f"{each}</w>": f"{each} " for each in _PLAIN} | _PLAIN, ("{} ",)),
    "bytes": Kind(
        _opening("Ġ") | _PLAIN | {"Ã": b"\xc3", "©": b"\xa9", "Ã©": "é", "©a": b"\xa9a"}, ("{}", " {}"), "abé"
    ),
    "chinese words": Kind(
        {each: f" {each}" for each in (*_OF_CHINESE, "a", "aa", "aaa", "aaaa", "a天")}, letters="a天气好"
    ),
    "chinese letters": _letters("<space>", letters="a天气好"),
    "chinese pieces": Kind({"▁": " ", "▁天": " 天", "▁a": " a", "a": "a"} | _OF_CHINESE, letters="a天气好"),
}


def spaced_forms(kind, text):
    """With and without a space beside each Chinese character."""
    parts = re.findall(f"[{CHINESE}]|[^ {CHINESE}]+", text)
    pairs = itertools.pairwise(parts)
    gaps = [("", " ") if left in CHINESE or right in CHINESE else (" ",) for left, right in pairs]
    frames = [*kind.frames, *(("{}", " {}") if parts and parts[0] in CHINESE else ())]
    for chosen in itertools.product(*gaps):
        joined = "".join(map(str.__add__, parts, [*chosen, ""]))
        yield from dict.fromkeys(frame.format(joined) if parts else kind.empty for frame in frames)


def cuts(kind, text):
    spellings = {
        name: each if isinstance(each, bytes) else each.encode() for name, each in kind.spellings.items()
    }

    def of(rest):
        if not rest:
            yield []
        for symbol, spelling in spellings.items():
            if rest.startswith(spelling):
                yield from ([symbol, *others] for others in of(rest[len(spelling) :]))

    return [cut for form in spaced_forms(kind, text) for cut in of(form.encode())]


def random_texts(kind, count, seed, most_words=3):
    """Each has a cut."""
    random, texts = np.random.default_rng(seed), []
    while len(texts) < count:
        lengths = random.integers(1, 4, random.integers(1, most_words + 1))
        text = " ".join("".join(random.choice(list(kind.letters), length)) for length in lengths)
        texts += [text] * bool(cuts(kind, text))
    return texts


def write_ngram(lines, path="lm.arpa", order=3):
    Path("split.txt").write_text("".join(" ".join(line) + "\n" for line in lines), "utf-8")
    nnlm.ngram("split.txt", output=path, order=order, threads=1)
    return nnlm.Ngram(path)


def split_texts(kind):
    """Random cuts of random texts, in which every symbol occurs."""
    random = np.random.default_rng(0)
    found = [cuts(kind, text) for text in random_texts(kind, 40, 0, most_words=2)]
    return [each[random.integers(len(each))] for each in found] + [list(kind.spellings)]


def summed(kind, path="lm.arpa"):
    """A function from a text to its log-probability."""
    ngram = nnlm.Ngram(path)
    return lambda text: np.logaddexp.reduce(ngram.score_lines(map(" ".join, cuts(kind, text))))
