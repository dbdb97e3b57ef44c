"""N-best lists and their references, and writing them as a Kaldi-style folder."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from nnlm.errors import InputError
from nnlm.formats.kaldi_tables import find_table, peek, read_keyed
from nnlm.formats.manifests import read_manifest, with_keys
from nnlm.formats.problems import Problems
from nnlm.formats.recordings import Place, place_of_key
from nnlm.formats.text import split_words, without_markers
from nnlm.outputs import open_folder

NBEST_FILES = "text", "ac_cost", "lm_cost", "first_pass", "ref", "segments"
LARGEST_COST = 1e300  # beyond that, sums would overflow
COST_FILE = re.compile(r"([^.].*)_cost(\.gz|\.xz)?")
_SPECIAL_TOKEN = re.compile(r"<\|[^|\s]+\|>")  # as Whisper's <|en|> and <|1.20|>
# The hypotheses' own fields, and what `--weight` takes for nnlm's own terms.
_RESERVED = re.compile(
    r"text|score|first_pass_lm|nnlm_total|lm_cost|(lm|lm_cost|ngram|cache|subtract)_weight"
    r"|also_weight(_\d+)?|(word|letter|oov)_penalty"
)
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?[\s[]*\{\s*"')


class Hypothesis(NamedTuple):
    """Costs are negated natural logs."""

    text: str  # far smaller than a list of words
    ac_cost: float
    lm_cost: float


class FirstPass(NamedTuple):
    """The recognizer ranked its hypotheses by ac_cost + lm_weight * lm_cost + word_penalty * words."""

    lm_weight: float = 0.0
    word_penalty: float = 0.0
    outside: Mapping[str, float] = {}  # the weights of further costs in that sum


@dataclass
class Nbest:
    """Each utterance has the recognizer's own choice first. A reader fills in what its format has."""

    path: Path
    lists: dict[str, list[Hypothesis]] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)  # where each list is, for messages
    # Further costs by name and utterance, one for each hypothesis. One that is lacking is NaN.
    outside: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    quoted: dict[str, str] = field(default_factory=dict)  # JSON fields of numbers in quotes, and where
    references: dict[str, str] | None = None
    reference_file: Path | None = None
    places: dict[str, Place] = field(default_factory=dict)
    recordings: list[list[str]] | None = None  # their utterances as spoken, if those are taken in context
    first_pass: FirstPass | None = None  # if the lists state it
    json_lines: dict[str, dict[str, Any]] = field(default_factory=dict)  # as they came


def as_sentence(words: list[str]) -> str:
    text = " ".join(without_markers(words))
    return " ".join(split_words(_SPECIAL_TOKEN.sub(" ", text))) if "<|" in text else text


def check_score_name(name: str, where: object) -> None:
    if _RESERVED.fullmatch(name.replace("-", "_")):
        raise InputError(
            f"{where}: nnlm has its own use for the name {name!r}, so a further score cannot have it; "
            f"rename it, as to 'my_{name}'"
        )


def holds_json(file: Path) -> bool:
    return bool(_JSON_START.match(peek(str(file), 256)))


def find_references(folder: Path) -> Path | None:
    return find_table(folder, "ref")


def read_transcripts(file: Path) -> dict[str, str | None]:
    """Read lines of `utt words`, or a manifest of JSON lines, whose utterances may have no text."""
    if not holds_json(file):
        return {key: as_sentence(entry.words()) for key, entry in read_keyed(file).items()}
    problems, texts = Problems(True, str(file)), dict[str, str | None]()
    utterances = with_keys(list(read_manifest(file, str(file), problems, None)))
    problems.refuse_any()
    for each in utterances:
        if each.key in texts or each.text_fault:
            fault = each.text_fault or f"{each.key!r:.100} is there twice; keep one of them"
            raise InputError(f"{each.where}: {fault}")
        texts[each.key] = each.text and as_sentence(split_words(each.text))
    return texts


def with_texts(transcripts: Mapping[str, str | None]) -> dict[str, str]:
    return {key: text for key, text in transcripts.items() if text is not None}


def read_sentences(file: Path) -> dict[str, str]:
    if sentences := with_texts(read_transcripts(file)):
        return sentences
    raise InputError(f"{file} has no transcripts; give lines of 'utt words', or a manifest with 'text'")


class FolderWriter(NamedTuple):
    files: Mapping[str, IO[bytes]]
    references: Mapping[str, str] | None
    places: Mapping[str, Place]

    def _line(self, name: str, key: str, value: object) -> None:
        self.files[name].write(f"{key} {value}".rstrip(" ").encode() + b"\n")

    def write_first_pass(self, weights: FirstPass) -> None:
        """Call this once, as soon as the weights are settled."""
        self._line("first_pass", "lm_weight", weights.lm_weight)
        self._line("first_pass", "word_penalty", weights.word_penalty)

    def write(self, utterance: str, hypotheses: Iterable[Hypothesis]) -> None:
        """The recognizer's choice comes first."""
        for rank, (text, ac_cost, lm_cost) in enumerate(hypotheses, 1):
            self._line("text", f"{utterance}-{rank}", text)
            self._line("ac_cost", f"{utterance}-{rank}", f"{ac_cost:.4f}")
            self._line("lm_cost", f"{utterance}-{rank}", f"{lm_cost:.4f}")
        if self.references:
            self._line("ref", utterance, self.references[utterance])
        if self.places:
            recording, start, end = self.places.get(utterance) or place_of_key(utterance)
            self._line("segments", utterance, f"{recording} {start} {start if end is None else end}")


@contextmanager
def open_nbest(
    folder: Path, references: Mapping[str, str] | None, places: Mapping[str, Place] = {}
) -> Iterator[FolderWriter]:
    """The folder gets its utterances' `references` as `ref`, and their `places` as `segments`."""
    for file in sorted(folder.glob("*_cost*")):
        if COST_FILE.fullmatch(file.name) and file.name not in NBEST_FILES:
            raise InputError(
                f"{file} would be read as the costs of the new hypotheses, which it was not made for; "
                "give another folder, or delete that file"
            )
    optional = {"ref": references, "segments": places}
    with open_folder(folder, [name for name in NBEST_FILES if optional.get(name, True)]) as files:
        yield FolderWriter(files, references, places)
