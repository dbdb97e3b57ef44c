"""Decoding a set, and writing what is asked for as each utterance ends."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from nnlm.decoding.ctc.batch import search_all
from nnlm.decoding.ctc.beam import Search, Transcript
from nnlm.decoding.ctc.tally import Tally
from nnlm.decoding.ctc.utterances import Utterance
from nnlm.errors import InputError
from nnlm.formats.ctm import ctm_lines
from nnlm.formats.problems import BadUtterance
from nnlm.outputs import is_stream, open_output
from nnlm.progress import ProgressBar

log = logging.getLogger(__name__)


def _line(key: str, value: object) -> bytes:
    return f"{key} {value}".rstrip(" ").encode() + b"\n"


class NbestFolder(NamedTuple):
    """As `rescore` reads it. Hotwords' boosts are taken off `ac_cost`, so that they still count there."""

    files: Mapping[str, IO[bytes]]
    references: Mapping[str, str] | None

    def write(self, key: str, transcripts: Sequence[Transcript]) -> None:
        for rank, each in enumerate(transcripts, 1):
            self.files["text"].write(_line(f"{key}-{rank}", each.text))
            self.files["ac_cost"].write(_line(f"{key}-{rank}", f"{each.ac_cost - each.boost:.4f}"))
            self.files["lm_cost"].write(_line(f"{key}-{rank}", f"{each.lm_cost:.4f}"))
        if self.references:
            self.files["ref"].write(_line(key, self.references[key]))


@contextmanager
def open_nbest(folder: Path, references: Mapping[str, str] | None) -> Iterator[NbestFolder]:
    if is_stream(folder) or folder.is_file():
        raise InputError(f"--nbest {folder} is not a folder; give the name of one")
    with ExitStack() as stack:
        names = ["text", "ac_cost", "lm_cost", *(["ref"] if references else [])]
        yield NbestFolder(
            {name: stack.enter_context(open_output(folder / name)) for name in names}, references
        )


class Outputs(NamedTuple):
    text: IO[bytes] | None = None
    nbest: NbestFolder | None = None
    ctm: IO[bytes] | None = None
    frame_seconds: float = 0.0


def decode_set(
    search: Search, utterances: Iterable[Utterance], count: int, tally: Tally, outputs: Outputs
) -> None:
    """`count` transcripts of each utterance go to the tally, and to the n-best folder."""
    results = ProgressBar(
        search_all(search, utterances, count), unit=" utterances", leave=False, disable=None
    )
    words = oovs = 0
    for (key, scores), (transcripts, symbols) in results:
        tally.add(key, search.alphabet.greedy(scores), transcripts)
        words, oovs = words + transcripts[0].word_count, oovs + transcripts[0].oovs
        if outputs.text:
            outputs.text.write(_line(key, transcripts[0].text))
            outputs.text.flush()
        if outputs.nbest:
            outputs.nbest.write(key, transcripts)
        if outputs.ctm:
            try:
                timed = search.alphabet.timed_words(scores, symbols, outputs.frame_seconds)
            except BadUtterance as problem:
                raise InputError(f"'{key}' {problem}; cut it into shorter utterances") from None
            outputs.ctm.write(ctm_lines(key, timed).encode())
    if 2 * oovs > words + 10:
        log.warning(
            "the language model lacks %.0f%% of the decoded words; check its language, "
            "the order of the symbols, --blank and --word-boundary",
            100 * oovs / words,
        )
