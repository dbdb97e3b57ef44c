"""N-best lists in a Kaldi-style folder or SRILM's files, and the order in which they were spoken."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import IO, NamedTuple

from nnlm.errors import InputError
from nnlm.formats.kaldi_tables import TableEntry, read_table
from nnlm.formats.text import split_words, without_markers
from nnlm.outputs import open_folder

log = logging.getLogger(__name__)

NBEST_FILES = "text", "ac_cost", "lm_cost", "first_pass", "ref"

_SRILM_PAUSE = "-pau-"
_SRILM_SUFFIXES = re.compile(r"(\.(score|nbest|txt))?(\.(gz|xz))?$", re.IGNORECASE)
_TIMED = re.compile(r"(.+)[-_.]([0-9]{5,18})[-_]([0-9]{5,18})")  # a start and an end: sw02001-A_000098-001156
_NUMBERED = re.compile(r"(.+)[-_.]([0-9]{1,18})")


class Hypothesis(NamedTuple):
    """Costs are negated natural logs."""

    text: str  # far smaller than a list of words
    ac_cost: float
    lm_cost: float


class FirstPass(NamedTuple):
    """The recognizer ranked its hypotheses by ac_cost + lm_weight * lm_cost + word_penalty * words."""

    lm_weight: float = 0.0
    word_penalty: float = 0.0


class Nbest(NamedTuple):
    """Utterances are sorted by id, and each has the recognizer's own choice first."""

    path: Path
    lists: dict[str, list[Hypothesis]]
    references: dict[str, str] | None
    reference_file: Path | None
    recordings: list[list[str]] | None = None  # their utterances as spoken, if those are taken in context
    first_pass: FirstPass | None = None  # if the folder states it


def read_nbest(path: Path, reference_file: Path | None = None, in_context: bool = False) -> Nbest:
    """Without `reference_file`, the references are the folder's `ref`, if it has one."""
    if not path.exists():
        raise InputError(f"{path} does not exist; give a folder of n-best lists")
    own_references = find_references(path)
    segments, first_pass = _find(path, "segments"), _find(path, "first_pass")
    reference_file = reference_file or own_references
    text, ac_cost, lm_cost = (_find(path, name) for name in ("text", "ac_cost", "lm_cost"))
    if text and ac_cost:
        lists, origins = _read_kaldi(text, ac_cost, lm_cost)
    elif text or ac_cost or lm_cost:
        raise InputError(
            f"{path} has no {'ac_cost' if text else 'text'}; a Kaldi-style folder needs 'text' "
            "(utt-K words) and 'ac_cost' (utt-K cost)"
        )
    else:
        lists, origins = _read_srilm(
            _srilm_files(path, [reference_file, own_references, segments, first_pass])
        )
    lists = dict(sorted(lists.items()))
    references = read_sentences(reference_file) if reference_file else None
    if reference_file and references:
        _require_keys(origins, references, reference_file)
    recordings = find_recordings(origins, path) if in_context else None
    stated = _read_first_pass(first_pass) if first_pass else None
    return Nbest(path, lists, references, reference_file, recordings, stated)


def _read_first_pass(file: Path) -> FirstPass:
    weights = {}
    for name, entry in _read_keyed(file).items():
        if name not in FirstPass._fields:
            raise InputError(f"{entry.where}: {name!r:.60} is neither {' nor '.join(FirstPass._fields)}")
        weights[name] = _number(entry.value, entry.where, "name weight")
        if name == "lm_weight" and weights[name] < 0:
            raise InputError(f"{entry.where}: lm_weight is {entry.value}; give 0 or more")
    return FirstPass(**weights)


def _find(folder: Path, name: str) -> Path | None:
    candidates = (folder / f"{name}{suffix}" for suffix in ("", ".gz", ".xz"))
    return next((path for path in candidates if path.exists() or path.is_symlink()), None)


def _read_keyed(path: Path) -> dict[str, TableEntry]:
    entries: dict[str, TableEntry] = {}
    for entry in read_table(path):
        if (first := entries.setdefault(entry.key, entry)) is not entry:
            raise InputError(
                f"{entry.where}: the key {entry.key!r:.100} is also at {first.where}; keep one of them"
            )
    return entries


def _require_keys(origins: Mapping[str, str], present: Mapping[str, object], path: Path) -> None:
    """`origins` says where each required key was seen."""
    if missing := [key for key in origins if key not in present]:
        others = f", nor are {len(missing) - 1:,} more" if missing[1:] else ""
        raise InputError(
            f"{origins[missing[0]]}: {missing[0]!r:.100} is not in {path}{others}; both need the same keys"
        )


def _origins(entries: Mapping[str, TableEntry]) -> dict[str, str]:
    return {key: entry.where for key, entry in entries.items()}


def _number(field: str, where: str, layout: str) -> float:
    with suppress(ValueError):
        if abs(value := float(field)) < 1e300:  # beyond that, sums would overflow
            return value
    raise InputError(f"{where}: {field!r:.60} is not a finite number; write lines of '{layout}'")


def _sentence(words: list[str]) -> str:
    return " ".join(without_markers(words))


def _read_kaldi(
    text: Path, ac_cost: Path, lm_cost: Path | None
) -> tuple[dict[str, list[Hypothesis]], dict[str, str]]:
    """Return each utterance's hypotheses, and where it was first seen."""
    entries = _read_keyed(text)
    ranked: defaultdict[str, dict[int, str]] = defaultdict(dict)
    origins: dict[str, str] = {}
    for key, entry in entries.items():
        if not (parts := re.fullmatch(r"(.+)-([0-9]{1,18})", key)):
            raise InputError(
                f"{entry.where}: the key {key!r:.100} does not end in a hyphen and a rank; "
                "write lines of 'utt-K words', as in 'utt7-1 hello'"
            )
        if (first := ranked[parts[1]].setdefault(int(parts[2]), key)) != key:
            raise InputError(f"{entry.where}: '{key}' has the same rank as '{first}'; renumber one of them")
        origins.setdefault(parts[1], entry.where)

    def read_costs(path: Path) -> dict[str, float]:
        table = _read_keyed(path)
        costs = {key: _number(entry.value, entry.where, "utt-K cost") for key, entry in table.items()}
        _require_keys(_origins(table), entries, text)
        _require_keys(_origins(entries), table, path)
        return costs

    acoustic, language = read_costs(ac_cost), read_costs(lm_cost) if lm_cost else {}
    lists = {
        utterance: [
            Hypothesis(_sentence(entries[key].words()), acoustic[key], language.get(key, 0.0))
            for _, key in sorted(keys.items())
        ]
        for utterance, keys in ranked.items()
    }
    if not any(language.values()):
        _refuse_scores(lists.values(), ac_cost)
    return lists, origins


def _refuse_scores(lists: Collection[list[Hypothesis]], file: Path) -> None:
    """Log-probabilities in place of costs would make each list's worst hypothesis win."""
    steps = [worse.ac_cost - better.ac_cost for listed in lists for better, worse in pairwise(listed)]
    falls, rises = sum(step < 0 for step in steps), sum(step > 0 for step in steps)
    if falls >= 10 * (rises + 1) and any(listed[0].ac_cost < 0 for listed in lists):
        raise InputError(
            f"{file} holds log-probabilities, which fall from rank to rank; negate them to get costs"
        )


def _srilm_files(path: Path, others: Iterable[Path | None]) -> list[Path]:
    if not path.is_dir():
        return [path]
    skipped = {file.resolve() for file in others if file}
    files = [file for file in sorted(path.iterdir()) if not (file.name.startswith(".") or file.is_dir())]
    if files := [file for file in files if file.resolve() not in skipped]:
        return files
    raise InputError(f"{path} has no n-best lists; it needs 'text' and 'ac_cost', or SRILM's files")


def _read_srilm(files: list[Path]) -> tuple[dict[str, list[Hypothesis]], dict[str, str]]:
    lists: dict[str, list[Hypothesis]] = {}
    origins: dict[str, str] = {}
    for file in files:
        utterance = _SRILM_SUFFIXES.sub("", file.name)
        if split_words(utterance) != [utterance]:
            raise InputError(f"{file}: its name is the utterance's id, so must be one word; rename it")
        if utterance in lists:
            raise InputError(f"{origins[utterance]} and {file} are both for '{utterance}'; keep one of them")
        lists[utterance], origins[utterance] = list(map(_srilm_hypothesis, read_table(file))), str(file)
    return lists, origins


def _srilm_hypothesis(entry: TableEntry) -> Hypothesis:
    layout, fields = "acoustic lm word-count words", [entry.key, *entry.words()]
    if entry.key.startswith("NBestList"):
        raise InputError(f"{entry.where}: Decipher's format is not read; write lines of '{layout}'")
    if len(fields) < 3 or not fields[2].isdecimal():
        raise InputError(
            f"{entry.where} is not SRILM's '{layout}'; for Kaldi-style lists, "
            "give the folder that holds 'text' and 'ac_cost'"
        )
    acoustic, language = (-math.log(10) * _number(field, entry.where, layout) for field in fields[:2])
    return Hypothesis(_sentence([word for word in fields[3:] if word != _SRILM_PAUSE]), acoustic, language)


def find_references(folder: Path) -> Path | None:
    return _find(folder, "ref")


def read_sentences(file: Path) -> dict[str, str]:
    """Read lines of `utt words`."""
    return {key: _sentence(entry.words()) for key, entry in _read_keyed(file).items()}


class NbestWriter(NamedTuple):
    files: Mapping[str, IO[bytes]]
    references: Mapping[str, str] | None

    def _line(self, name: str, key: str, value: object) -> None:
        self.files[name].write(f"{key} {value}".rstrip(" ").encode() + b"\n")

    def write_first_pass(self, weights: FirstPass) -> None:
        """Call this once, as soon as the weights are settled."""
        for name, weight in weights._asdict().items():
            self._line("first_pass", name, weight)

    def write(self, utterance: str, hypotheses: Iterable[Hypothesis]) -> None:
        """The recognizer's choice comes first."""
        for rank, (text, ac_cost, lm_cost) in enumerate(hypotheses, 1):
            self._line("text", f"{utterance}-{rank}", text)
            self._line("ac_cost", f"{utterance}-{rank}", f"{ac_cost:.4f}")
            self._line("lm_cost", f"{utterance}-{rank}", f"{lm_cost:.4f}")
        if self.references:
            self._line("ref", utterance, self.references[utterance])


@contextmanager
def open_nbest(folder: Path, references: Mapping[str, str] | None) -> Iterator[NbestWriter]:
    """With `references`, the folder gets those of its utterances as `ref`."""
    names = [name for name in NBEST_FILES if references or name != "ref"]
    with open_folder(folder, names) as files:
        yield NbestWriter(files, references)


def _place_of_key(key: str) -> tuple[str, float]:
    """Return the recording that an utterance's id suggests, and its place there."""
    if (timed := _TIMED.fullmatch(key)) and len(timed[2]) == len(timed[3]) and timed[2] < timed[3]:
        return timed[1], int(timed[2])
    if numbered := _NUMBERED.fullmatch(key):
        return numbered[1], int(numbered[2])
    return f"{key} alone", 0


def _place_of_segment(entry: TableEntry) -> tuple[str, float]:
    with suppress(ValueError):
        recording, first, last, *_ = entry.words()
        start, _ = float(first), float(last)
        if math.isfinite(start):
            return recording, start
    raise InputError(
        f"{entry.where}: the key has {entry.value!r:.80}; "
        "write 'key recording start end', with seconds like 1.5"
    )


def find_recordings(origins: Mapping[str, str], path: Path, segments: Path | None = None) -> list[list[str]]:
    """List each recording's utterances in order: by `segments`, by that file in `path`, or by their ids.

    If `path` is a file, a `segments` beside it may be another set's, so it counts only if it has these keys.
    """
    if not segments and path.is_file() and (beside := _find(path.parent, "segments")):
        segments = beside if origins.keys() <= _read_keyed(beside).keys() else None
    if segments := segments or _find(path, "segments"):
        entries = _read_keyed(segments)
        _require_keys(origins, entries, segments)
        places = {key: _place_of_segment(entries[key]) for key in origins}
    else:
        places = {key: _place_of_key(key) for key in origins}
    recordings = defaultdict(list)
    for key in sorted(places, key=lambda key: (places[key], key)):
        recordings[places[key][0]].append(key)
    if len(places) > 1 and 2 * len(recordings) > len(places):
        log.warning(
            f"{segments or path}: its {len(places)} utterances seem to be of {len(recordings)} recordings, "
            "so there is little context; a file 'segments' in its folder says which belong together"
        )
    return list(recordings.values())
