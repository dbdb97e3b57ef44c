"""`nnlm init` for a user's text: from raw files and a time to a folder that is ready to train."""

import hashlib
import json
import logging
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any, final

from nnlm.backend.device import Device
from nnlm.backend.select import open_device
from nnlm.config.load import load_config
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import TOKENS
from nnlm.data.text.cleaning import TextSettings, clean_text, suggest
from nnlm.data.text.holdout import RawText
from nnlm.data.text.prepare import check_inputs
from nnlm.data.text.starter import InitReport
from nnlm.data.text.units import AS_IT_IS, SPACE, UNSPACED, UnitSettings
from nnlm.data.text.vocabulary import own_unknown, read_symbols
from nnlm.errors import InputError, option
from nnlm.files import TEMPORARY_SUFFIX, atomic_write, remove_if_empty, scratch
from nnlm.formats.text import UNSPACED_SCRIPT, display_name, read_blocks, split_words
from nnlm.requests.base import as_path, as_paths
from nnlm.requests.preparing import InitRequest
from nnlm.training.datasets import Datasets
from nnlm.training.planning import Plan, Planner
from nnlm.training.start import Start

log = logging.getLogger(__name__)

FEWEST_TOKENS = 2000
_SAMPLE_BYTES = 1 << 18
_HELD_SHARE, _HELD_TOKENS = 0.05, (15_000, 200_000)  # the first for one minute; it grows with the root
_MOST_REPEATED = 0.8  # of the held-out text
_NOTABLY_SHARED, _MOST_SHARED = 0.05, 0.5  # of a given validation text, with the training text
_WORD_SEPARATOR = re.compile(rb"(?m)^\|(?!\S)")  # as wav2vec2 spells the space
_NOTABLY_UNKNOWN, _MOST_UNKNOWN = 0.1, 0.5  # of the text, in a recognizer's symbols
_UNSPACED_SHARE = 0.2  # of a text's characters, from which it is modelled by character
_MOST_SYMBOLS = 200_000
_NEVER_THINNED = 5e6  # tokens
_SPARE_TEXT = 1.3  # times what a first timing says that training will read
_IMPORT_SECONDS = 1.0
_STAND_IN_MODEL = {"layers": [{"type": "embedding", "size": 1}, {"type": "softmax"}]}


@final
@dataclass(frozen=True)
class ProjectReport(InitReport):
    tokens: int  # of the training text, with `</s>`
    vocabulary_size: int
    parameters: int
    steps: int
    minutes: float  # that `train` should take

    def summary(self) -> str:
        return (
            f"{self.tokens:,} tokens, {self.vocabulary_size:,} symbols; a model of {self.parameters:,} "
            f"parameters, {self.steps:,} steps, about {self.minutes:.2g} min\n{super().summary()}"
        )


def _flow(value: Any) -> str:
    """Write a mapping of plain words on one line, as a person would."""
    items = (f"{key}: {json.dumps(each) if each == 'no' else each}" for key, each in value.items())
    return "{" + ", ".join(items) + "}"


def _text_rules(request: InitRequest, sample: str, copies: Path) -> str:
    """Write the lines of `data` that say how text becomes symbols."""
    listed = read_symbols(copies / "vocab.txt") if request.vocab else []
    pieces = _pieces(copies / "pieces.model") if request.sentencepiece else []
    cleaning: TextSettings = AS_IT_IS if request.as_is else suggest(sample, listed or pieces)
    lines = [f"text: {_flow(cleaning.changes())}  # for all commands"] if cleaning.cleans else []
    words = split_words(clean_text(sample, cleaning))
    cleaned, counts = " ".join(words), Counter(words)
    if pieces:
        lines.append("units: {type: sentencepiece, model: text/pieces.model}")
    elif listed:
        kind = "words" if not _are_characters(listed) else "chars" if SPACE in listed else UNSPACED
        lines += [f"units: {kind}", "vocabulary: {file: text/vocab.txt}"]
    else:
        # Spaces say little here: they also stand around Latin words, and where punctuation was.
        is_unspaced = len(UNSPACED_SCRIPT.findall(cleaned)) > _UNSPACED_SHARE * len(cleaned)
        lines.append(f"units: {UNSPACED if is_unspaced else 'words'}")
        if 1000 * counts[own_unknown(counts, ())] > counts.total():
            lines.append(f"vocabulary: {{size: {_MOST_SYMBOLS}}}  # the text has its own unknown word")
        else:
            rule = f"{{min_count: 2, size: {_MOST_SYMBOLS}}}"
            lines.append(f"vocabulary: {rule}  # the rarest teach the model when to expect <unk>")
    return "".join(f"  {line}\n" for line in lines)


def _are_characters(symbols: Sequence[str]) -> bool:
    """A list of characters has some tags too."""
    return 10 * sum(len(symbol) == 1 for symbol in symbols) > 7 * len(symbols)


def _pieces(model: Path) -> list[str]:
    return UnitSettings(type="sentencepiece", model=model).learn([], []).inventory() or []


@final
class _Draft:
    """The project is made in a hidden folder, so that a refusal or a failure leaves nothing."""

    def __init__(self, request: InitRequest, folder: Path, stack: ExitStack) -> None:
        self.request, self.folder, self._stack = request, folder, stack
        self.texts = folder / "text"
        self.texts.mkdir(parents=True)
        spool = stack.enter_context((folder / "raw.txt").open("w+b"))
        self.raw = RawText(as_paths(request.text), spool, request.keys)
        if request.valid:
            self._copy_validation_text(Path(request.valid))
        self._sample = self.raw.sample(_SAMPLE_BYTES)
        if request.vocab:  # it may be a pipe, so only the copy is read again
            listed = b"".join(read_blocks(Path(request.vocab)))
            if SPACE.encode() not in listed.split() and _are_characters(
                re.findall(r"(?m)^\S+", listed.decode())
            ):
                listed = _WORD_SEPARATOR.sub(SPACE.encode(), listed, count=1)
            (self.texts / "vocab.txt").write_bytes(listed)
        if request.sentencepiece:
            (self.texts / "pieces.model").write_bytes(Path(request.sentencepiece).read_bytes())
        with self._naming_given_files():
            self.rules = _text_rules(request, self._sample, self.texts)

    def _copy_validation_text(self, path: Path) -> None:
        """It is kept whole, since the user may compare its figures with others'."""
        with (self.texts / "valid.txt").open("w+b") as file:
            repeated = self.raw.share_repeated(RawText([path], file, self.request.keys).sample(_SAMPLE_BYTES))
        overlap = f"{repeated:.0%} of {display_name(path)} is in the training text too"
        if repeated > _MOST_SHARED:
            raise InputError(f"{overlap}; take it out of {option('text')}, or leave out {option('valid')}")
        if repeated > _NOTABLY_SHARED:
            log.warning("%s, so its perplexity will be lower than that of new text", overlap)

    def fingerprint(self) -> str:
        """Hash all that was given, but not the machine."""
        digest = hashlib.sha256(f"{self.request.minutes} {self.request.as_is} {self.raw.digest}".encode())
        for path in sorted(self.texts.iterdir()):
            with path.open("rb") as file:
                digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:16]

    def _prepare(self, data: str, output: Path) -> dict[str, Corpus]:
        """Prepare the texts as `train` does. It later finds the corpora in its folder."""
        path = self.folder / "draft.yaml"
        path.write_text(f"model: {json.dumps(_STAND_IN_MODEL)}\n{data}", "utf-8")
        with self._naming_given_files():
            datasets = Datasets(Start(load_config(path, output=output)), self._stack, self.request.threads)
        datasets.keep()
        return datasets.corpora

    @contextmanager
    def _naming_given_files(self) -> Iterator[None]:
        """The user knows their own files, and not the copies."""
        request = self.request
        given = {
            "valid.txt": request.valid,
            "vocab.txt": request.vocab,
            "pieces.model": request.sentencepiece,
        }
        copy = re.compile(rf"{re.escape(str(self.folder))}/(?:text/)?(\w+\.\w+)")
        try:
            yield
        except InputError as error:
            message = copy.sub(lambda found: str(given.get(found[1]) or "the text"), str(error))
            raise InputError(message) from None

    def _check_coverage(self, sample: Corpus) -> None:
        """A text that is mostly `<unk>` has a perplexity that looks good."""
        given, replaced = self.request.vocab or self.request.sentencepiece, sample.streams.get("oov")
        if not given or not replaced:
            return
        share = sum(int(block.sum()) for block in replaced.blocks()) / replaced.frames
        lack = f"{given} lacks {share:.0%} of the text's tokens"
        if share > _MOST_UNKNOWN:
            raise InputError(f"{lack}; check that it is for this language and script")
        if share > _NOTABLY_UNKNOWN:
            log.warning("%s, which lowers the perplexity but not the errors", lack)

    def divide(self, device: Device) -> str:
        """Write the texts, and return the config's `data` section."""
        request = self.request
        (self.folder / "sample.txt").write_text(self._sample, "utf-8")
        sample = self._prepare(f"data:\n  train: sample.txt\n{self.rules}", self.folder / "sample")["train"]
        self._check_coverage(sample)
        bytes_a_token = len(self._sample.encode()) / _tokens(sample)
        tokens = round(self.raw.size / bytes_a_token)
        if tokens < FEWEST_TOKENS:
            cause = "to learn from" if request.valid else "to hold any out"
            raise InputError(
                f"the text has about {tokens:,} words, which is too little {cause}; "
                f"give {FEWEST_TOKENS:,} or more"
            )
        least, most = _HELD_TOKENS
        held = round(min(_HELD_SHARE * tokens, least * math.sqrt(request.minutes), most))
        most_bytes = math.inf
        if tokens > _NEVER_THINNED:
            plan = Planner(device, sample, {"train": tokens, "valid": held}, request.minutes, 0).choose_size()
            most_bytes = _SPARE_TEXT * plan.design.read_tokens * bytes_a_token
        repeated = self.raw.split(self.texts, 0 if request.valid else round(held * bytes_a_token), most_bytes)
        if repeated > _MOST_REPEATED:
            raise InputError(
                f"the text repeats itself: {repeated:.0%} of what would be held out is in the rest too; "
                f"give each file once, or other text as {option('valid')}"
            )
        if repeated >= 0.01:
            log.info(
                "%.0f%% of the held-out lines are in the training text too, and are left out", 100 * repeated
            )
        share = (self.texts / "train.txt").stat().st_size / self.raw.size
        note = f"  # {share:.1%} of the text, as there is no time to read more" if share < 0.8 else ""
        test = "" if request.valid else "  test: text/test.txt\n"
        return f"data:\n  train: text/train.txt{note}\n  valid: text/valid.txt\n{test}{self.rules}"

    def plan(self, data: str, device: Device) -> Plan:
        corpora = self._prepare(data, self.folder / "run")
        # `train` will check the texts against their corpora, and count the words.
        start = perf_counter()
        for corpus in self._prepare(data, self.folder / "run").values():
            corpus.digest()
        starting_seconds = _IMPORT_SECONDS + 2 * (perf_counter() - start)
        tokens = {key: _tokens(corpus) for key, corpus in corpora.items()}
        return Planner(device, corpora["train"], tokens, self.request.minutes, starting_seconds).plan()


def _tokens(corpus: Corpus) -> int:
    stream = corpus.streams[TOKENS]
    return stream.frames + len(stream.offsets) - 1


def write_project(request: InitRequest) -> InitReport:
    folder = Path(request.folder)
    config, is_new = folder / "config.yaml", not folder.exists()
    given = [*as_paths(request.text), *map(as_path, (request.valid, request.vocab, request.sentencepiece))]
    check_inputs([path for path in given if path])
    taken = next((path for path in (config, folder / "text", folder / "run") if path.exists()), None)
    refusal = InputError(f"{taken} exists, and would be replaced; give another folder")
    if taken and taken != config:
        raise refusal
    device = open_device(request.device, request.threads)
    with ExitStack() as stack:
        if is_new:
            stack.callback(remove_if_empty, folder)
        hidden = folder.resolve() / f".{os.urandom(4).hex()}{TEMPORARY_SUFFIX}"
        draft = _Draft(request, stack.enter_context(scratch(hidden)), stack)
        mark = f"# Made from {draft.fingerprint()}."
        if taken:  # a recipe may run again, and must then go on with the same run
            if mark.encode() not in config.read_bytes():
                raise refusal
            log.info("%s was made from the same text and options, and is kept", config)
            return InitReport(folder, config)
        data = draft.divide(device)
        plan = draft.plan(data, device)
        heading = (
            f"# nnlm init chose this to train for {plan.seconds / 60:.2g} min on {device.description}. "
            f"Paths are relative to this file.\n{mark}\n"
        )
        for name in "text", "run":
            (draft.folder / name).rename(folder / name)
        with atomic_write(config) as file:
            file.write(f"{heading}{data}{plan.sections()}output: run\n".encode())
    if plan.seconds < 0.75 * 60 * request.minutes:
        log.info("the text is small, so training for longer would gain nothing")
    design = plan.design
    return ProjectReport(
        folder, config, design.text_tokens, design.symbols, plan.parameters, plan.steps, plan.seconds / 60
    )
