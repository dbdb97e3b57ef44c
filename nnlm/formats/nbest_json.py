"""N-best lists as JSON, an utterance a line. Its scores are log-probabilities, so the negated costs."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, final

from nnlm.errors import InputError
from nnlm.formats.nbest import LARGEST_COST, FirstPass, Hypothesis, Nbest, as_sentence, check_score_name
from nnlm.formats.recordings import Place
from nnlm.formats.text import display_name, read_blocks

JSON_SUFFIXES = ".jsonl", ".json"
_FIRST_PASS_LM = "first_pass_lm"  # a Kaldi folder's lm_cost
_TOTAL, _WEIGHTS = "nnlm_total", "nnlm_weights"  # what ranked a list that nnlm wrote
_WORD_PENALTY = "word_penalty"
_LAYOUT = '{"id": "utt7", "hypotheses": [{"text": "a b", "score": -1.5}]}'
_BETWEEN = re.compile(r"[][,\s]*")
_TITLE = re.compile(r"[^{}]*\n(?=[ \t[]*\{)")
_QUOTED_NUMBER = re.compile(r"\s*[-+]?\d+(\.\d*)?([eE][-+]?\d+)?\s*")


def read_json_lists(path: Path, with_references: bool, in_context: bool) -> Nbest:
    """A line without `hypotheses` is only a reference, whose utterance is missing."""
    found, references, seen = Nbest(path), dict[str, str](), dict[str, str]()
    for where, line in _objects(path):
        key = "_".join(_words(line, "id", where))
        if not key:
            raise InputError(f"{where}: its 'id' is empty; name the utterance")
        if key in seen:
            raise InputError(f"{where}: the id {key!r:.100} is also at {seen[key]}; keep one of them")
        seen[key], found.json_lines[key] = where, line
        if line.get("reference") is not None:
            references[key] = as_sentence(_words(line, "reference", where))
        if "hypotheses" in line or line.keys() != {"id", "reference"}:
            _add_list(found, key, line, where)
            _add_place(found, key, line, where, in_context)
    if not found.lists:
        raise InputError(f"{display_name(path)} has no lists; write lines like {_LAYOUT}")
    if references and with_references:
        if lacking := [key for key in found.lists if key not in references]:
            raise InputError(f"{seen[lacking[0]]} has no 'reference'; give one in every line, or in none")
        found.references, found.reference_file = references, path
    found.quoted = _quoted_numbers(found)
    found.first_pass = _stated_weights([found.json_lines[key].get(_WEIGHTS) for key in found.lists])
    return found


def _objects(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """An object may also take several lines, and all may stand in an array."""
    text, name = b"".join(read_blocks(path, whole_words=False)).decode(), display_name(path)
    decoder, start, stop, number = json.JSONDecoder(strict=False), 0, 0, 1
    if title := _TITLE.match(text):
        stop = title.end()
    while (between := _BETWEEN.match(text, stop)) and between.end() < len(text):
        number, start = number + text.count("\n", start, between.end()), between.end()
        where = f"{name}, line {number}"
        try:
            line, stop = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where} is not JSON ({error}); write lines like {_LAYOUT}") from None
        if not isinstance(line, dict):
            raise InputError(f"{where} is not a JSON object; write lines like {_LAYOUT}")
        yield where, line


def _wrong(fields: Mapping[str, Any], name: str, where: str, wanted: str) -> InputError:
    fault = f"'{name}' is {fields[name]!r:.60}, not {wanted}" if name in fields else f"there is no '{name}'"
    return InputError(f"{where}: {fault}; write lines like {_LAYOUT}")


def _words(fields: Mapping[str, Any], name: str, where: str) -> list[str]:
    """A name may be a whole number. JSON can escape characters that no text holds."""
    value = fields.get(name)
    if type(value) is int and name in ("id", "recording"):
        return [str(value)]
    if not isinstance(value, str) or re.search("[\0\ud800-\udfff]", value):
        raise _wrong(fields, name, where, "text")
    return value.split()


def _is_number(value: object) -> bool:
    return type(value) in (int, float)  # a bool is none


def _finite(value: Any) -> float:
    return float(value) if _is_number(value) and abs(value) < LARGEST_COST else math.nan


def _number(fields: Mapping[str, Any], name: str, where: str, default: float | None = None) -> float:
    if math.isnan(value := _finite(fields.get(name, default))):
        raise _wrong(fields, name, where, "a finite number")
    return value


def _add_list(found: Nbest, key: str, line: Mapping[str, Any], where: str) -> None:
    listed = line.get("hypotheses")
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise _wrong(line, "hypotheses", where, "a list of objects")
    listed = listed or [{"text": "", "score": 0.0}]  # the recognizer heard nothing
    found.origins[key], found.lists[key] = where, []
    for rank, each in enumerate(listed, 1):
        at = f"{where}, hypothesis {rank}"
        costs = -_number(each, "score", at), -_number(each, _FIRST_PASS_LM, at, 0.0)
        found.lists[key].append(Hypothesis(as_sentence(_words(each, "text", at)), *costs))
    for name in dict.fromkeys(name for each in listed for name, value in each.items() if _is_number(value)):
        if name not in ("score", _FIRST_PASS_LM, _TOTAL):
            check_score_name(name, where)
            found.outside.setdefault(name, {})[key] = [-_finite(each.get(name)) for each in listed]


def _add_place(found: Nbest, key: str, line: Mapping[str, Any], where: str, in_context: bool) -> None:
    if type(line.get("recording")) in (str, int):
        has_start = in_context and line.get("start") is not None  # otherwise it may hold anything
        start = _number(line, "start", where) if has_start else len(found.lists)
        found.places[key] = Place("_".join(_words(line, "recording", where)), start)


def _quoted_numbers(found: Nbest) -> dict[str, str]:
    """The further fields whose text is always a number, each with the first line that has it so."""
    places, texts = dict[str, str](), {"text"}
    for key, where in found.origins.items():
        for each in found.json_lines[key]["hypotheses"]:
            for name in each.keys() - texts:
                if isinstance(each[name], str):
                    places.setdefault(name, where)
                    if not _QUOTED_NUMBER.fullmatch(each[name]):
                        texts.add(name)
    return {name: places[name] for name in sorted(places.keys() - texts)}


def _stated_weights(stated: Sequence[Any]) -> FirstPass | None:
    """They count only if all lines agree."""
    if not isinstance(stated[0], dict) or any(each != stated[0] for each in stated):
        return None
    weights = {name: _finite(weight) for name, weight in stated[0].items()}
    if not all(map(math.isfinite, weights.values())):
        return None
    return FirstPass(weights.pop(_FIRST_PASS_LM, 0.0), weights.pop(_WORD_PENALTY, 0.0), weights)


def as_fields(hypothesis: Hypothesis, with_lm: bool) -> dict[str, Any]:
    fields = {"text": hypothesis.text, "score": as_score(hypothesis.ac_cost)}
    return fields | {_FIRST_PASS_LM: as_score(hypothesis.lm_cost)} if with_lm else fields


def as_score(cost: float) -> float:
    return round(-float(cost), 6) + 0.0


@final
@dataclass
class JsonWriter:
    """It has the methods of `FolderWriter`, and one for hypotheses that have further fields."""

    file: IO[bytes]
    references: Mapping[str, str] | None
    places: Mapping[str, Place]
    _weights: dict[str, float] = field(default_factory=dict)

    def write_first_pass(self, weights: FirstPass) -> None:
        """Call this first, with the weights that ranked the lists."""
        self._weights = {
            _FIRST_PASS_LM: weights.lm_weight,
            _WORD_PENALTY: weights.word_penalty,
            **weights.outside,
        }

    def write(self, utterance: str, hypotheses: Sequence[Hypothesis]) -> None:
        lm_weight, word_penalty = self._weights[_FIRST_PASS_LM], self._weights[_WORD_PENALTY]
        with_lm = any(each.lm_cost for each in hypotheses)
        totals = [ac + lm_weight * lm + word_penalty * len(text.split()) for text, ac, lm in hypotheses]
        self.write_fields(utterance, [as_fields(each, with_lm) for each in hypotheses], totals)

    def write_fields(
        self,
        utterance: str,
        hypotheses: Sequence[Mapping[str, Any]],
        total_costs: Sequence[float],
        read: Mapping[str, Any] = {},
    ) -> None:
        """`read` is the line as it came. Without hypotheses, only the reference is written."""
        line: dict[str, Any] = {"id": utterance, **read}
        if hypotheses:
            pairs = zip(hypotheses, total_costs, strict=True)
            line["hypotheses"] = [{**each, _TOTAL: as_score(cost)} for each, cost in pairs]
            line[_WEIGHTS] = self._weights
            if (place := self.places.get(utterance)) and "recording" not in read:
                line |= {name: value for name, value in place._asdict().items() if value is not None}
        if self.references and utterance in self.references:
            line["reference"] = self.references[utterance]
        self.file.write(json.dumps(line, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
