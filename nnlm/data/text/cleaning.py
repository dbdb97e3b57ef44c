"""Cleaning that belongs to a model: its settings, and reading a text with them on all cores.

Every job imports the settings, so the rules and their libraries are imported only when they are used.
"""

import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from queue import SimpleQueue
from subprocess import Popen
from typing import TYPE_CHECKING, Self, final

from pydantic import field_validator, model_validator

from nnlm.formats.text import UNKNOWN, SentenceReader, read_blocks
from nnlm.machine import usable_cores
from nnlm.requests.preparing import Case, Numbers, Punctuation, Sentences, UnicodeForm
from nnlm.settings import Settings

if TYPE_CHECKING:
    from nnlm.data.text.spelling import Speller

PASSAGES_BEFORE_WORKERS = 48  # about 12 MB, which take as long to clean as workers take to start
_MOST_WORKERS = 8  # more would wait for the one process that numbers their words
_SAMPLE_CHARACTERS = 1 << 18
_FEW_SPLITS = 0.02  # of a text's lines


@final
class TextSettings(Settings):
    """How raw text is cleaned. By default it is left exactly as it is."""

    case: Case = "keep"
    punctuation: Punctuation = "keep"
    sentences: Sentences = "lines"
    numbers: Numbers = "keep"
    unicode: UnicodeForm = "keep"
    language: str | None = None

    @field_validator("language", mode="before")
    @classmethod
    def _language_code(cls, value: object) -> object:
        value = "no" if value is False else value  # Norwegian, as YAML reads it
        if not isinstance(value, str):
            return value
        if not (code := re.fullmatch(r"([a-z]{2,3})([-_][a-z0-9]+)*", value.lower())):
            raise ValueError(f"should be a language's code, such as en, de or zh (found {value!r})")
        return code[1]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.numbers == "spell":
            if not self.language:
                raise ValueError("numbers can be spelled only in a given language, such as en")
            from nnlm.data.text.numerals import LANGUAGES

            if self.language not in LANGUAGES:
                raise ValueError(
                    f"numbers cannot be spelled in the language '{self.language}'; "
                    f"keep them, or give one of: {' '.join(sorted(LANGUAGES))}"
                )
        return self

    def changes(self) -> dict[str, str]:
        """The settings that differ from their defaults."""
        return self.model_dump(exclude_defaults=True)

    @property
    def cleans(self) -> bool:
        return bool(self.changes().keys() - {"language"})

    def __str__(self) -> str:
        return ", ".join(f"{key}: {value}" for key, value in self.changes().items()) or "none"


@cache
def speller(settings: TextSettings, unknown: str = UNKNOWN) -> "Speller":
    from nnlm.data.text.spelling import Speller

    return Speller(settings, unknown)


def clean_text(text: str, settings: TextSettings, unknown: str = UNKNOWN) -> str:
    """Clean whole paragraphs, with "\\n" line ends. Each line of the result is a sentence, or is blank."""
    if not settings.cleans:
        return text
    if settings.sentences == "split":
        from nnlm.data.text.sentences import one_sentence_a_line

        text = one_sentence_a_line(text, settings.language)
    return speller(settings, unknown).lines(text)


def suggest(sample: str, symbols: Iterable[str] = ()) -> TextSettings:
    """Choose the cleaning that suits a speech recognizer, from a sample of raw text with its line ends.

    The case is lower, unless the recognizer's own `symbols` are mostly in upper case.
    """
    import py3langid

    from nnlm.data.text.numerals import LANGUAGES
    from nnlm.data.text.sentences import one_sentence_a_line

    sample = "\n".join(sample[:_SAMPLE_CHARACTERS].splitlines())
    words = clean_text(sample, TextSettings(case="lower", punctuation="remove")).split()
    language = py3langid.classify(" ".join(words))[0] if any(map(str.isalpha, words)) else None
    language = {"wuu": "zh", "yue": "zh", "zxx": None}.get(language or "", language)
    lines, sentences = (
        ["".join(line.split()) for line in text.split("\n") if line.strip()]
        for text in (sample, one_sentence_a_line(sample, language))
    )
    known = set(sentences)
    is_split = sum(line not in known for line in lines) > _FEW_SPLITS * len(lines)
    cased = [symbol.isupper() for symbol in symbols if symbol.isupper() or symbol.islower()]
    return TextSettings(
        case="upper" if 2 * sum(cased) > len(cased) else "lower",
        punctuation="remove",
        sentences="split" if is_split else "lines",
        numbers="spell" if language in LANGUAGES else "keep",
        unicode="nfc" if language in ("th", "lo") else "nfkc",  # which would take their vowel "am" apart
        language=language,
    )


def read_cleaned(
    path: Path | SentenceReader, settings: TextSettings, unknown: str = UNKNOWN, threads: int | None = None
) -> Iterator[bytes]:
    """Yield blocks of the cleaned text, as `read_blocks` does of a clean one. `unknown` is left as it is."""
    if not settings.cleans:
        yield from read_blocks(path)
        return
    from nnlm.data.text.sentences import read_passages

    passages, workers = read_passages(path), min(threads or usable_cores(), _MOST_WORKERS)
    for passage in islice(passages, PASSAGES_BEFORE_WORKERS if workers > 1 and sys.executable else None):
        yield clean_text(passage, settings, unknown).encode()
    yield from _clean_in_workers(passages, settings, unknown, workers)


def _clean_in_workers(
    passages: Iterable[str], settings: TextSettings, unknown: str, count: int
) -> Iterator[bytes]:
    """The workers are fresh interpreters. Those of `multiprocessing` would run the user's script again."""
    from concurrent.futures import Future, ThreadPoolExecutor
    from multiprocessing.connection import Connection, Pipe

    command = [sys.executable, "-P", "-m", __name__, settings.model_dump_json(), unknown]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": "1"}
    idle: SimpleQueue[Connection] = SimpleQueue()
    pending: deque[Future[bytes]] = deque()

    def clean(passage: str) -> bytes:
        worker = idle.get()
        try:
            worker.send_bytes(passage.encode())
            return worker.recv_bytes()
        except (OSError, EOFError):  # it was killed, or could not start
            return clean_text(passage, settings, unknown).encode()
        finally:
            idle.put(worker)

    with ExitStack() as stack, ThreadPoolExecutor(count, "nnlm-clean") as pool:
        for index, passage in enumerate(passages):
            if index < count:
                ours, theirs = Pipe()
                with theirs, suppress(OSError):  # in its own group it gets no Ctrl-C; it ends with the pipe
                    stack.enter_context(
                        Popen(command, stdin=theirs.fileno(), env=environment, process_group=0)
                    )
                idle.put(stack.enter_context(ours))
            pending.append(pool.submit(clean, passage))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)


def _work(described: str, unknown: str) -> None:
    from multiprocessing.connection import Connection

    settings, parent = TextSettings.model_validate_json(described), Connection(sys.stdin.fileno())
    with suppress(EOFError, OSError):
        while True:
            parent.send_bytes(clean_text(parent.recv_bytes().decode(), settings, unknown).encode())


if __name__ == "__main__":
    _work(*sys.argv[1:])
