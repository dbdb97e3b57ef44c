"""Telling which n-best lists a name stands for, and reading those of Kaldi, SRILM, ESPnet and NeMo."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from nnlm.errors import InputError, option
from nnlm.files import format_suffix
from nnlm.formats.kaldi_tables import TableEntry, find_table, peek, read_keyed, read_table, require_keys
from nnlm.formats.nbest import (
    COST_FILE,
    LARGEST_COST,
    FirstPass,
    Hypothesis,
    Nbest,
    as_sentence,
    check_score_name,
    find_references,
    holds_json,
    read_sentences,
    read_transcripts,
    with_texts,
)
from nnlm.formats.nbest_json import JSON_SUFFIXES, read_json_lists
from nnlm.formats.recordings import find_recordings
from nnlm.formats.text import STDIN, each_line, split_words

_SRILM_PAUSE = "-pau-"
_SRILM_SUFFIXES = re.compile(r"(\.(score|nbest|txt))?(\.(gz|xz))?$", re.IGNORECASE)
_TENSOR = re.compile(r"tensor\(\[?([^],)]*).*\)")  # as in tensor(-1.2, device='cuda:0')
_ENOUGH = 10  # cases, to judge a file by
_UNRELATED = 50  # percent; two sentences seldom have so much in common by chance
_NEMO_START = re.compile(rb"[^\t\n]*\t-?[\d.]+(e[-+]?\d+)?\r?\n")


def read_nbest(path: Path, reference_file: Path | None = None, in_context: bool = False) -> Nbest:
    """The lists, sorted by id. Without `reference_file`, the references are their own, if they have any."""
    if not path.exists() and str(path) != STDIN:
        raise InputError(f"{path} does not exist; give a file or a folder of n-best lists")
    reference_file = reference_file or find_references(path)
    if _is_nemo(path):
        found = _read_nemo(path, reference_file)
    else:
        found = _read_lists(path, reference_file, in_context)
        if reference_file:
            found.references, found.reference_file = read_sentences(reference_file), reference_file
    found.lists = dict(sorted(found.lists.items()))
    if found.references and found.reference_file:
        require_keys(found.origins, found.references, found.reference_file)
    if in_context:
        found.recordings = find_recordings(found.origins, path, stated=found.places)
    if first_pass := find_table(path, "first_pass"):
        found.first_pass = _read_first_pass(first_pass)
    return found


def _read_lists(path: Path, reference_file: Path | None, in_context: bool) -> Nbest:
    if not path.is_dir() and (str(path) == STDIN or format_suffix(path) in JSON_SUFFIXES or holds_json(path)):
        return _checked(read_json_lists(path, with_references=not reference_file, in_context=in_context))
    text, ac_cost, lm_cost = (find_table(path, name) for name in ("text", "ac_cost", "lm_cost"))
    if text and ac_cost:
        return _read_kaldi(path, text, ac_cost)
    if ranks := _espnet_ranks(path):
        return _read_espnet(path, ranks)
    if text or ac_cost or lm_cost:
        raise InputError(
            f"{path} has no {'ac_cost' if text else 'text'}; a Kaldi-style folder needs 'text' "
            "(utt-K words) and 'ac_cost' (utt-K cost), and ESPnet's needs its folders '1best_recog' and so on"
        )
    others = [reference_file, *(find_table(path, name) for name in ("ref", "segments", "first_pass"))]
    return _read_srilm(path, _srilm_files(path, others))


def _read_first_pass(file: Path) -> FirstPass:
    weights = {"lm_weight": 0.0, "word_penalty": 0.0}
    for name, entry in read_keyed(file).items():
        if name not in weights:
            raise InputError(f"{entry.where}: {name!r:.60} is neither {' nor '.join(weights)}")
        weights[name] = _number(entry.value, entry.where, "name weight")
        if name == "lm_weight" and weights[name] < 0:
            raise InputError(f"{entry.where}: lm_weight is {entry.value}; give 0 or more")
    return FirstPass(weights["lm_weight"], weights["word_penalty"])


def _origins(entries: Mapping[str, TableEntry]) -> dict[str, str]:
    return {key: entry.where for key, entry in entries.items()}


def _number(field: str, where: str, layout: str) -> float:
    with suppress(ValueError):
        if abs(value := float(_TENSOR.sub(r"\1", field))) < LARGEST_COST:
            return value
    raise InputError(f"{where}: {field!r:.60} is not a finite number; write lines of '{layout}'")


def _read_kaldi(folder: Path, text: Path, ac_cost: Path) -> Nbest:
    entries = read_keyed(text)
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
        table = read_keyed(path)
        costs = {key: _number(entry.value, entry.where, "utt-K cost") for key, entry in table.items()}
        require_keys(_origins(table), entries, text)
        require_keys(_origins(entries), table, path)
        return costs

    files = list(filter(None, (COST_FILE.fullmatch(file.name) for file in sorted(folder.iterdir()))))
    for file in files:
        check_score_name(file[1], folder / file[0])
    costs = {file[1]: read_costs(find_table(folder, f"{file[1]}_cost") or ac_cost) for file in files}
    acoustic, language = costs.pop("ac"), costs.pop("lm", {})
    found = Nbest(folder, origins=origins)
    for utterance, ranks in ranked.items():
        keys = [ranks[rank] for rank in sorted(ranks)]
        found.lists[utterance] = [
            Hypothesis(as_sentence(entries[key].words()), acoustic[key], language.get(key, 0.0))
            for key in keys
        ]
        for name, table in costs.items():
            found.outside.setdefault(name, {})[utterance] = [table[key] for key in keys]
    if (
        not any(language.values())
        and _are_reversed(found)
        and any(each[0].ac_cost < 0 for each in found.lists.values())
    ):
        raise InputError(
            f"{ac_cost} holds log-probabilities, which fall from rank to rank; negate them to get costs"
        )
    return found


def _are_reversed(found: Nbest) -> bool:
    """Whether the costs fall from rank to rank, which would make each list's worst hypothesis win."""
    steps = [
        worse.ac_cost - better.ac_cost for each in found.lists.values() for better, worse in pairwise(each)
    ]
    return sum(step < 0 for step in steps) >= 10 * (sum(step > 0 for step in steps) + 1)


def _checked(found: Nbest) -> Nbest:
    """Refuse scores that are plainly no log-probabilities."""
    scores = [-each.ac_cost for listed in found.lists.values() for each in listed]
    if not found.first_pass and _are_reversed(found) and min(scores) >= 0:
        raise InputError(f"{found.path} holds costs, which rise from rank to rank; negate them to get scores")
    if len(set(scores)) > 1 and 0 < min(scores) <= max(scores) <= 1:
        raise InputError(f"{found.path}: all its scores lie between 0 and 1; give their natural logs")
    if not found.first_pass:
        _check_order(found)
    return found


def _check_order(found: Nbest) -> None:
    """The first hypothesis is the baseline, so a random one would flatter the gain.

    A length penalty may rank a longer hypothesis above a likelier one, so such pairs show nothing.
    """

    def beats(one: Hypothesis, other: Hypothesis) -> bool:
        is_as_long = len(one.text) >= len(other.text) and one.text.count(" ") >= other.text.count(" ")
        return is_as_long and one.ac_cost < other.ac_cost and one.lm_cost <= other.lm_cost

    right = sum(beats(first, each) for first, *others in found.lists.values() for each in others)
    wrong = [key for key, (first, *others) in found.lists.items() for each in others if beats(each, first)]
    if len(wrong) >= max(_ENOUGH, right / 2):
        raise InputError(
            f"{found.origins[wrong[0]]}: the lists are not best first, as later hypotheses score higher in "
            f"{len(set(wrong)):,} of {len(found.lists):,}; sort each by falling score"
        )


def _srilm_files(path: Path, others: Iterable[Path | None]) -> list[Path]:
    if not path.is_dir():
        return [path]
    skipped = {file.resolve() for file in others if file}
    files = [file for file in sorted(path.iterdir()) if not (file.name.startswith(".") or file.is_dir())]
    if files := [file for file in files if file.resolve() not in skipped]:
        return files
    raise InputError(f"{path} has no n-best lists; it needs 'text' and 'ac_cost', or SRILM's files")


def _read_srilm(path: Path, files: list[Path]) -> Nbest:
    found = Nbest(path)
    for file in files:
        utterance = _SRILM_SUFFIXES.sub("", file.name)
        if split_words(utterance) != [utterance]:
            raise InputError(f"{file}: its name is the utterance's id, so must be one word; rename it")
        if utterance in found.lists:
            raise InputError(
                f"{found.origins[utterance]} and {file} are both for '{utterance}'; keep one of them"
            )
        found.lists[utterance] = list(map(_srilm_hypothesis, read_table(file)))
        found.origins[utterance] = str(file)
    return found


def _srilm_hypothesis(entry: TableEntry) -> Hypothesis:
    layout, fields = "acoustic lm word-count words", [entry.key, *entry.words()]
    if entry.key.startswith("NBestList"):
        raise InputError(f"{entry.where}: Decipher's format is not read; write lines of '{layout}'")
    if len(fields) < 3 or not fields[2].isdecimal():
        raise InputError(
            f"{entry.where} is not SRILM's '{layout}'; for Kaldi-style lists, "
            "give the folder that holds 'text' and 'ac_cost', and for JSON lists or NeMo's, the file itself"
        )
    acoustic, language = (-math.log(10) * _number(field, entry.where, layout) for field in fields[:2])
    return Hypothesis(as_sentence([word for word in fields[3:] if word != _SRILM_PAUSE]), acoustic, language)


def _espnet_ranks(folder: Path) -> list[tuple[int, Path]]:
    """Its folders `Nbest_recog` by N, of one job or of all."""
    for jobs in "", "output.*/", "logdir/output.*/":
        names = {each: each.name.removesuffix("best_recog") for each in folder.glob(f"{jobs}*best_recog")}
        if ranks := sorted((int(rank), each) for each, rank in names.items() if rank.isdecimal()):
            return ranks
    return []


def _read_espnet(path: Path, ranks: list[tuple[int, Path]]) -> Nbest:
    found, jobs = Nbest(path), dict[str, Path]()
    for _, folder in ranks:
        text, score = find_table(folder, "text"), find_table(folder, "score")
        if not text or not score:
            raise InputError(f"{folder} has no {'score' if text else 'text'}; decode that job again")
        texts, scores = read_keyed(text), read_keyed(score)
        require_keys(_origins(texts), scores, score)
        for key, entry in texts.items():
            if jobs.setdefault(key, folder.parent) != folder.parent:
                raise InputError(
                    f"{entry.where}: {key!r:.100} is also in {jobs[key]}; remove the jobs of an earlier run"
                )
            cost = -_number(scores[key].value, scores[key].where, "utt score")
            found.lists.setdefault(key, []).append(Hypothesis(as_sentence(entry.words()), cost, 0.0))
            found.origins.setdefault(key, entry.where)
    # Each job was given its utterances in such a file, which shows if it has not finished.
    for file in sorted([*path.glob("keys.*.scp"), *path.glob("logdir/keys.*.scp")]):
        if lost := [entry for entry in read_table(file) if entry.key not in found.lists]:
            raise InputError(
                f"{lost[0].where}: {lost[0].key!r:.100} has no hypothesis; decode that job again"
            )
    return found


def _is_nemo(path: Path) -> bool:
    """SRILM's lines may have tabs too, but then at least two."""
    head = peek(str(path), 1 << 14)
    return bool(_NEMO_START.match(head)) or (format_suffix(path) == ".tsv" and not holds_json(path))


def _read_nemo(path: Path, manifest: Path | None) -> Nbest:
    """The rows have no ids. Each of the manifest's utterances has equally many, in its order."""
    if not manifest:
        raise InputError(
            f"{path} is in NeMo's format, which does not say whose rows they are; give the manifest that was "
            f"decoded as {option('ref')}, or for the tuning set as {option('tune_ref')}"
        )
    transcripts, rows = read_transcripts(manifest), _nemo_rows(path)
    if not rows or not transcripts or len(rows) % len(transcripts):
        raise InputError(
            f"{path} has {len(rows):,} rows, and {manifest} has {len(transcripts):,} utterances; "
            "give the manifest that was decoded, and the same number of rows for each of its utterances"
        )
    found = Nbest(path, references=with_texts(transcripts), reference_file=manifest)
    size = len(rows) // len(transcripts)
    for key, start in zip(transcripts, range(0, len(rows), size), strict=True):
        found.lists[key] = [hypothesis for _, hypothesis in rows[start : start + size]]
        found.origins[key] = rows[start][0]
    _check_boundaries(found, size)
    _check_owners(found)
    return _checked(found)


def _nemo_rows(path: Path) -> list[tuple[str, Hypothesis]]:
    rows: list[tuple[str, Hypothesis]] = []
    for number, line in enumerate(each_line(path), 1):
        text, tab, score = line.rstrip().rpartition("\t")
        where = f"{path}, line {number}"
        if not rows and (not tab or score.strip('" ').lower() == "score"):  # a title or a header
            continue
        if re.fullmatch(r'"([^"]|"")*"', text) and ('""' in text or score.startswith('"')):  # a spreadsheet's
            text = text[1:-1].replace('""', '"')
        if score and (not tab or "\t" in text):
            raise InputError(f"{where} is not NeMo's 'text score', with one tab between them")
        if score:
            cost = -_number(score.strip('" '), where, "text<tab>score")
            rows.append((where, Hypothesis(as_sentence(text.split()), cost, 0.0)))
    return rows


def _check_boundaries(found: Nbest, size: int) -> None:
    """Where rows are shifted, a list ends in what resembles the next list, and not its own start.

    Where it holds two whole lists, the score rises at a row that is unlike the one before.
    """
    from rapidfuzz.fuzz import ratio

    shifted = [
        key
        for (key, own), (_, following) in pairwise(found.lists.items())
        if ratio(own[-1].text, following[0].text) > ratio(own[-1].text, own[0].text) + 40  # percent
    ]
    joined = [
        key
        for key, own in found.lists.items()
        if any(b.ac_cost < a.ac_cost and ratio(a.text, b.text) < _UNRELATED for a, b in pairwise(own))
    ]
    if len(joined) > max(1, len(found.lists) / 4):
        shifted += joined
    if len(shifted) > max(1, len(found.lists) / 20):
        raise InputError(
            f"{found.origins[shifted[0]]}: these {size} rows seem to be of two utterances; give the manifest "
            "that was decoded, and the same number of rows for each of its utterances"
        )


def _check_owners(found: Nbest) -> None:
    """Only their order ties the rows to the manifest, whose lines may have been sorted since."""
    from rapidfuzz.fuzz import ratio

    references = found.references or {}
    unlike = [
        key
        for key, text in references.items()
        if ratio(found.lists[key][0].text, text, processor=str.casefold) < _UNRELATED
    ]
    if len(unlike) >= max(_ENOUGH, len(references) / 2):
        raise InputError(
            f"{found.origins[unlike[0]]}: {len(unlike):,} of {len(references):,} lists are nothing like "
            f"their texts in {found.reference_file}; give the manifest that was decoded, in the same order"
        )
