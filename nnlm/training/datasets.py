"""A run's corpora. Text and noise are prepared into the run folder, and again only if they have changed."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, final

import numpy as np

from nnlm.builtin import located
from nnlm.config.run import Config, DataSettings
from nnlm.data.augment.sounds import SoundFolder, decoded_from, open_decoded, original_audio
from nnlm.data.corpus.reader import Corpus, Waveforms, is_corpus
from nnlm.data.corpus.schema import TOKENS, Weighted
from nnlm.data.text.cleaning import TextSettings, read_cleaned
from nnlm.data.text.prepare import open_data, write_text_corpus
from nnlm.data.text.units import Units, UnitSettings, tags_among
from nnlm.data.text.vocabulary import VocabularyRule, read_symbols
from nnlm.errors import InputError
from nnlm.files import TEMPORARY_SUFFIX, scratch
from nnlm.formats.text import BREAK_ID, UNKNOWN, WordNumbering
from nnlm.network.graph import Graph
from nnlm.training.adapt import check_fit
from nnlm.training.folder import not_own_file, refuse_to_replace
from nnlm.training.start import Start

log = logging.getLogger(__name__)

_PIPED = "a pipe"  # in place of a fingerprint, since a pipe can be read only once


def _text_rules(start: Start, threads: int | None = None) -> tuple[VocabularyRule, Units | UnitSettings]:
    """Decide with which words, and in which units, the training texts become corpora.

    With a source or several corpora, each corpus keeps every word, and the model chooses among them.
    """
    data, inherited = start.config.data, start.inherited.get(TOKENS)
    rule = data.vocabulary.rule()
    if data.vocabulary.extend and not inherited:
        raise InputError(
            "data.vocabulary.extend adds words to a model's, so it needs init_from with a language model"
        )
    given = None
    if data.vocabulary.chooses_words and not inherited and not data.is_mixture:
        given = "data.vocabulary"
    elif rule.unknown != UNKNOWN:
        given = "data.vocabulary.unknown"
    elif data.units != UnitSettings():
        given = "data.units"
    prepared = next(filter(is_corpus, (each.path for each in data.training.values())), None)
    if prepared and (key := given or ("data.text" if data.text.cleans else None)):
        raise InputError(f"{key} applies to text, but {prepared} is a corpus; set it when you prepare that")
    if inherited:
        if given:
            log.info("%s is not used: the units and the unknown word are those of init_from", given)
        return VocabularyRule(), inherited.units.cleaning(data.text) if data.text.cleans else inherited.units
    if not data.is_mixture and not start.config.init_from:
        return rule, data.units
    if not prepared:
        return VocabularyRule(), _shared_units(data, threads)
    with Corpus(prepared) as corpus:
        return VocabularyRule(), _units_of(corpus)


def _units_of(corpus: Corpus) -> Units:
    tokens = corpus.streams.get(TOKENS)
    return Units(tokens.frontend if tokens else None)


def _shared_units(data: DataSettings, threads: int | None) -> Units:
    rule = data.vocabulary
    listed = read_symbols(rule.file) if rule.file else None
    counts = _word_counts(data, threads) if data.units.size else Counter()
    units = data.units.for_list(listed, rule.file).learn(list(counts), counts.values(), rule.unknown)
    return units.keeping_whole(tags_among(listed or ())).cleaning(data.text)


def _word_counts(data: DataSettings, threads: int | None) -> Counter[str]:
    """Count the words of all the texts, to learn pieces from."""
    numbering, counts = WordNumbering(), Counter[int]()
    lightest = min(each.weight for each in data.training.values())
    for key, each in data.training.items():
        if each.path.exists() and not each.path.is_file():
            raise InputError(
                f"data.{key}: pieces are learned from all the texts first, and a pipe can be read only once; "
                "give a file, or data.units.model"
            )
        for block in numbering.number(read_cleaned(each.path, data.text, data.vocabulary.unknown, threads)):
            ids, times = np.unique(block[block != BREAK_ID], return_counts=True)
            weighted = np.rint(times * (each.weight / lightest)).astype(np.int64)
            counts.update(dict(zip(ids.tolist(), weighted.tolist(), strict=True)))
    words = numbering.words()
    return Counter({words[index]: count for index, count in counts.items()})


def config_graph(start: Start) -> Graph:
    """Build the model that a config would train, without a run folder."""
    rule, units = _text_rules(start)
    with ExitStack() as stack:
        parts = [
            Weighted(
                stack.enter_context(open_data([each.path], units, rule, start.config.data.text)), each.weight
            )
            for each in start.config.data.training.values()
        ]
        graph = start.graph(parts)
    if start.source:
        check_fit(start.source, graph)
    return graph


def _fingerprint(
    text: Path, rule: VocabularyRule, units: Units | UnitSettings, cleaning: TextSettings
) -> str:
    parts = [f"{rule.size} {rule.min_count}", *([str(cleaning)] if cleaning.cleans else [])]
    named = units.frontend if isinstance(units, Units) else f"{units.type} {units.size}"
    if rule.unknown != UNKNOWN:
        parts.append(rule.unknown)
    parts.append(hashlib.sha256(str(named).encode()).hexdigest())
    for path in filter(None, (text, rule.file, units.model if isinstance(units, UnitSettings) else None)):
        if not path.is_file():
            return _PIPED
        with path.open("rb") as file:
            parts.append(hashlib.file_digest(file, "sha256").hexdigest())
    return " ".join(parts)


def input_files(config: Config) -> dict[str, Path]:
    """Return the files that a config names, by their keys."""
    data, model = config.data, config.init_from and located(config.init_from)
    named = {
        **{f"data.{key}": path for key, path in data.paths.items()},
        "data.vocabulary.file": data.vocabulary.file,
        "data.units.model": data.units.model,
        "init_from": model / "best.h5" if model and model.is_dir() else model,
    }
    return {key: path for key, path in named.items() if path}


def _identity(path: Path) -> tuple[int, int, int]:
    """This is the same on all hosts that see one file."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


class TrainingFiles(NamedTuple):
    """These are the only files that the other ranks read. A host may have copies of its own."""

    corpora: dict[str, Path]  # by their keys in `data`
    sounds: dict[str, Path]  # by the keys of `Augment.folders`
    identities: dict[Path, tuple[int, int, int]]
    digests: dict[str, str]

    def flaw(self) -> str | None:
        """Say how this host's files differ from the leader's. Only a copy is read to find out."""
        for path, identity in self.identities.items():
            if not path.is_file():
                return f"{path} is missing"
            try:
                if _identity(path) != identity and not self._has_same_content(path):
                    return f"{path} has other content than rank 0's"
            except InputError as error:
                return str(error)
        return None

    def _has_same_content(self, path: Path) -> bool:
        key = next(key for key, each in (*self.corpora.items(), *self.sounds.items()) if each == path)
        if key in self.sounds:
            return decoded_from(path) == self.digests[f"audio.augment.{key}.path"]
        with Corpus(path) as corpus:
            if expected := self.digests.get(f"audio.{key}"):
                audio = corpus.waveforms()
                if not audio or audio.digest() != expected:
                    return False
            return corpus.digest() == self.digests[key]


@final
class Datasets:
    """Newly prepared corpora replace the folder's only at `keep`, so a refused run changes nothing."""

    def __init__(self, start: Start, stack: ExitStack, threads: int | None = None) -> None:
        config = start.config
        self._cleaning, self._threads = config.data.text, threads
        self._given, self._folder, self._stack = input_files(config), start.folder.data, stack
        for key, path in self._given.items():
            if key != "init_from" and (path.is_dir() or not path.exists()):
                cause = "is a folder" if path.exists() else "does not exist"
                raise InputError(f"{key}: {path} {cause}; a path in a config is relative to that config")
        rule, units = _text_rules(start, threads)
        self._staged: dict[Path, Path] = {}
        self._unknown = None  # the unknown word that the run began with, which the text itself may have named
        if start.last and start.last.config.data.vocabulary.unknown == config.data.vocabulary.unknown:
            tokens = start.last.graph.schema.get(TOKENS)
            self._unknown = tokens.units.unknown if tokens else None
        self.corpora: dict[str, Corpus] = {}  # by the keys of `DataSettings.paths`
        self.paths = dict(config.data.paths)  # where they are after `keep`
        for split, path in config.data.paths.items():
            if not is_corpus(path):
                judged = split in config.data.training and not start.last
                self.paths[split] = self._folder / f"{split}.h5"
                path = self._prepared(path, self.paths[split], rule, units, judged)
            self.corpora[split] = stack.enter_context(Corpus(path))
            if len(self.corpora) == 1:  # the others keep every word, in its units
                rule, units = VocabularyRule(), _units_of(self.corpora[split])
        self.training = [
            Weighted(self.corpora[key], each.weight) for key, each in config.data.training.items()
        ]
        self.sounds: dict[str, Waveforms] = {}  # by the keys of `Augment.folders`
        self.sound_paths: dict[str, Path] = {}  # where they are after `keep`
        self._audio_digests: dict[str, str] = {}
        if config.data.augment:
            self._open_audio(list(config.data.training), config.data.augment.folders)

    def _open_audio(self, splits: list[str], sounds: dict[str, Path]) -> None:
        featurizer, audio = original_audio([self.corpora[split] for split in splits])
        for key, path in sounds.items():
            recordings = SoundFolder(path, f"data.augment.{key}.path", featurizer)
            source = self._audio_digests[f"audio.augment.{key}.path"] = recordings.fingerprint()
            decoded = self.sound_paths[key] = self._folder / f"augment.{key}.h5"
            if (previous := decoded_from(decoded)) != source:
                decoded = self._stage(decoded, previous is None)
                recordings.decode(decoded, source)
            self.sounds[key] = self._stack.enter_context(open_decoded(decoded))
        for split, each in zip(splits, audio, strict=True):
            self._audio_digests[f"audio.{split}"] = each.digest()

    def _prepared(
        self, text: Path, target: Path, rule: VocabularyRule, units: Units | UnitSettings, judged: bool
    ) -> Path:
        source = _fingerprint(text, rule, units, self._cleaning)
        previous: str | None = ""  # a missing or damaged corpus is prepared again
        with suppress(InputError), Corpus(target) as existing:
            previous = existing.attributes.get("source")
        if previous == source != _PIPED:
            return target
        staged = self._stage(target, previous is None)
        rule = replace(rule, unknown=self._unknown or rule.unknown)
        report = write_text_corpus(
            [text], staged, rule, {"source": source}, units, judged, self._cleaning, self._threads
        )
        log.debug("%s became %s", text, report.summary())
        return staged

    def _stage(self, target: Path, is_foreign: bool) -> Path:
        """Return where to write what is to replace `target`."""
        refuse_to_replace(target, self._given)
        if is_foreign:
            raise not_own_file(target)
        staged = self._staged[target] = target.with_name(f".{target.name}{TEMPORARY_SUFFIX}")
        return self._stack.enter_context(scratch(staged))

    def digests(self) -> dict[str, str]:
        return {split: corpus.digest() for split, corpus in self.corpora.items()} | self._audio_digests

    def keep(self) -> None:
        for target, staged in self._staged.items():
            staged.replace(target)

    def training_files(self, splits: Iterable[str], digests: dict[str, str]) -> TrainingFiles:
        """Call this after `keep`."""
        corpora = {split: self.paths[split] for split in splits}
        identities = {path: _identity(path) for path in (*corpora.values(), *self.sound_paths.values())}
        return TrainingFiles(corpora, self.sound_paths, identities, digests)
