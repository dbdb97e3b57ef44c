"""How a run starts: as a new one, perhaps from another run's model, or from its own last checkpoint."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, final

from pydantic import TypeAdapter

from nnlm.builtin import is_builtin, located
from nnlm.config.run import Config, DataSettings, Decay, Splice, VocabularySettings
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import FEATURES, TOKENS, Schema, Weighted, learn_schema
from nnlm.data.text.vocabulary import read_symbols
from nnlm.errors import InputError, first_few, option
from nnlm.hdf5 import reading
from nnlm.metrics.evaluate import check_output_names
from nnlm.metrics.oov import refuse_other_case, report_oovs
from nnlm.network.checkpoint import Checkpoint, load_checkpoint
from nnlm.network.graph import Graph
from nnlm.training.adapt import check_fit, inherit_schema, load_source, with_chosen_words, with_own_targets
from nnlm.training.folder import RunFolder
from nnlm.training.progress import Progress

log = logging.getLogger(__name__)

_MAY_CHANGE = {
    "epochs",
    "max_steps",
    "checkpoint_every",
    "validate_every",
    "log_every",
    "tensorboard",
    "recoveries",
    "check_learning",
}
_DATA_SETTINGS = ("text", "normalize", "splice", "subsample", "augment")  # the rest is known by content


@final
class Start:
    """A run that resumes has its `last` checkpoint. A new one has a `source`, or else random weights."""

    def __init__(self, config: Config, resumes: bool = False) -> None:
        self.config, self.folder, self.progress = config, RunFolder(config.output), Progress()
        self.last = load_checkpoint(self.folder.last, training=True) if resumes else None
        self.source = None if resumes else load_source(config)
        self.inherited = self.source.schema if self.source else {}  # the vocabulary and units of init_from
        if self.last:
            self.inherited = self.last.graph.schema if config.init_from else {}
            with reading(f"the checkpoint {self.folder.last}"):
                self.progress = TypeAdapter(Progress).validate_python(self.last.progress)
            if self.progress.best_step and not self.folder.best.exists():
                self._forget_best()

    def is_finished(self) -> bool:
        """Whether the run has reached its horizon, and has been validated there."""
        if not self.last or not self.progress.at_horizon(self.config.training):
            return False
        try:
            return not self.last.training["optimizer"]["status"]["total_count"]  # which validating clears
        except (LookupError, TypeError):
            return True  # without the optimizer's state there is nothing to resume either

    def _forget_best(self) -> None:
        progress, folder = self.progress, self.folder
        if self.is_finished():
            is_same = progress.best_step == progress.step
            weights = "the same weights" if is_same else f"those of step {progress.step}"
            raise InputError(
                f"{folder.best}, the model of step {progress.best_step}, is missing; restore it, "
                f"or use {folder.last}, which has {weights}"
            )
        log.warning("%s is missing, so the best model is chosen among those still to come", folder.best)
        progress.best, progress.best_gain, progress.best_flaw = None, 0.0, "its file was deleted"

    def graph(self, parts: Sequence[Weighted]) -> Graph:
        """Build the model for this training data."""
        config, words = self.config, self.config.data.vocabulary
        learned = learn_schema(parts, config.data.normalize)
        has_every_word = config.data.is_mixture or config.init_from
        if has_every_word and words.chooses_words and TOKENS not in self.inherited:
            learned = with_chosen_words(learned, parts, words)
        if not self.source:
            return _graph(config, {name: self.inherited.get(name, spec) for name, spec in learned.items()})
        adapted = _graph(config, inherit_schema(self.source, learned, parts, words))
        return _graph(config, with_own_targets(adapted, self.source, learned))

    def settle(self, graph: Graph) -> Config:
        """Complete the config with the defaults that depend on the optimizer, or on `init_from`."""
        given, implied = self.config.training, dict[str, str | int]()
        if self.last:  # they stay as they were when the run began
            begun = self.last.config.training
            if begun.optimizer.type == "rprop":
                implied["accumulate"] = begun.accumulate
            if self.config.init_from:
                implied["mode"] = begun.mode
        elif given.optimizer.type == "rprop":  # it goes by signs, which minibatches would make noise of
            implied["accumulate"] = "epoch"
        if self.source and self.source.streamed and given.chunk_size and not graph.trains_on_whole_sequences:
            implied["mode"] = "streamed"
        unset = {key: value for key, value in implied.items() if key not in given.model_fields_set}
        self.config = self.config.model_copy(update={"training": given.model_copy(update=unset)})
        return self.config

    def digests(self) -> dict[str, str]:
        """Hash the model in `init_from`, if there is one, and the vocabulary that it is taken to."""
        if not self.config.init_from:
            return {}
        # Once a run has saved, it no longer needs the model that it started from, and an upgrade of nnlm may
        # replace a built-in one.
        named = self.config.init_from
        is_same_builtin = is_builtin(named) and self.last and self.last.config.init_from == named
        is_compared = located(named).exists() and not is_same_builtin
        source = self.source or (load_source(self.config) if is_compared else None)
        digests = {"init_from": source.digest() if source else self.progress.digests.get("init_from", "?")}
        words, saved = self.config.data.vocabulary, self.progress.digests
        ignored = self.last and self.last.config.data.vocabulary.chooses_words and "vocabulary" not in saved
        if ignored and not words.extend:  # as earlier releases did beside init_from
            log.info("data.vocabulary is not used: this run began with the vocabulary of init_from")
            return digests
        return digests | {"vocabulary": _vocabulary_digest(words)} if words.chooses_words else digests

    def check(self, graph: Graph, digests: Mapping[str, str]) -> None:
        """Refuse a model or data that cannot go on from here."""
        if self.source:
            check_fit(self.source, graph)
        if self.last:
            _check_resumable(self.last, self.config, graph.schema, digests)
        elif self.folder.best.exists():
            # A best.h5 without a last.h5 is replaced only if this run was killed between writing the two.
            best = load_checkpoint(self.folder.best)
            _check_resumable(best, self.config, graph.schema, digests)
            if best.progress.get("validations"):
                raise InputError(
                    f"{self.folder.path} has a model but no last.h5 to resume from; "
                    f"give another {option('output')}"
                )

    def report_oovs(self, graph: Graph, corpora: Mapping[str, Corpus]) -> None:
        """When a run begins, say how many words of each corpus the model lacks."""
        if self.last or TOKENS not in graph.needs.targets:
            return
        data, inherited = self.config.data, self.inherited.get(TOKENS)
        kept = None if data.vocabulary.chooses_words else inherited
        for split, corpus in corpora.items():
            report_oovs(corpus, kept or graph.schema[TOKENS], str(data.paths[split]))
        if kept:
            return
        # Refuse a training text whose letter case differs from the source's, or else from the first text's.
        texts = [(corpora[key], str(each.path)) for key, each in data.training.items()]
        if inherited:
            known, owner = inherited.vocabulary, "init_from"
        else:
            first, owner = texts.pop(0)
            known = first.streams[TOKENS].vocabulary
        for corpus, name in texts:
            refuse_other_case(corpus, name, known or [], owner)


def _vocabulary_digest(settings: VocabularySettings) -> str:
    """Hash the rule that chooses words. A resumed run may have lost the source that it was applied to."""
    listed = read_symbols(settings.file) if settings.file else None
    rule = [settings.size, settings.min_count, settings.extend, listed]
    return hashlib.sha256(json.dumps(rule).encode()).hexdigest()


def _graph(config: Config, schema: Schema) -> Graph:
    data, schema = config.data, dict(schema)
    if data.subsample > 1 or data.splice != Splice():
        features = schema.get(FEATURES)
        if features is None or features.symbolic or features.per_sequence or TOKENS in schema:
            raise InputError(
                "data.splice and data.subsample apply to a corpus of real-valued 'features', one a frame"
            )
        schema[FEATURES] = replace(
            features, splice_left=data.splice.left, splice_right=data.splice.right, subsample=data.subsample
        )
    if TOKENS in schema:
        schema[TOKENS] = replace(schema[TOKENS], backward=data.reverse)
    graph = Graph(config.model, schema, dense=config.training.gradient == "rtrl")
    if data.reverse and TOKENS not in graph.needs.targets:
        raise InputError("data.reverse is for a language model, which predicts 'tokens'; leave it out")
    if data.augment and (FEATURES not in graph.needs.inputs or TOKENS in schema):
        raise InputError("data.augment is for a model that reads the 'features' of recordings; leave it out")
    check_output_names(graph)
    return graph


def _differences(key: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in ["type"] if old.get("type") != new.get("type") else old | new:
            yield from _differences(f"{key}.{name}", old.get(name), new.get(name))
    elif isinstance(old, list) and isinstance(new, list) and key.endswith("layers") and len(old) != len(new):
        yield f"{key} had {len(old)} entries, and now has {len(new)}"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(f"{key}.{index}", *pair)
    elif old != new:
        yield f"{key} was {json.dumps(old):.80}, and is now {json.dumps(new):.80}"


def _vocabulary_differences(old: Schema, new: Schema) -> Iterator[str]:
    for name in old.keys() & new.keys():
        before, after = old[name].vocabulary or [], new[name].vocabulary or []
        for index, (was, now) in enumerate(zip_longest(before, after)):
            if was != now:
                sizes = f"it had {len(before):,} symbols, and now has {len(after):,}"
                change = (
                    sizes if len(before) != len(after) else f"symbol {index} was {was!r}, and is now {now!r}"
                )
                yield f"the vocabulary of '{name}' differs: {change}"
                break
    if TOKENS in old.keys() & new.keys():
        yield from _differences("the unknown word", old[TOKENS].units.unknown, new[TOKENS].units.unknown)


def _fixed_settings(config: Config) -> dict[str, Any]:
    """Return the settings that cannot change during a run, by section."""
    data, training = config.data.plain(), config.training.plain()
    for effect in config.data.augment.folders if config.data.augment else ():
        data["augment"][effect]["path"] = "a folder"  # which is known by its content
    return {
        "model": config.model.plain(),
        "data": {key: data.get(key) for key in _DATA_SETTINGS} | {"reverse": config.data.reverse},
        "training": {key: value for key, value in training.items() if key not in _MAY_CHANGE},
    }


def _content_differences(config: Config, old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    for split in (key for key in {**old, **new} if key.partition(".")[0] in ("train", "valid", "test")):
        if old.get(split) == new.get(split):
            continue
        if split not in new:
            yield f"data.{split} was removed"
        elif split not in old:
            yield f"data.{split} was added"
        else:
            yield f"data.{split} ({config.data.paths[split]}) has other content"
    for key in (key for key in new if key.startswith("audio.") and old.get(key, new[key]) != new[key]):
        yield f"data.{key.removeprefix('audio.')} has other audio"
    if old.get("init_from") != new.get("init_from"):
        yield "init_from is another model, or was added or removed"
    elif old.get("vocabulary") != new.get("vocabulary"):
        yield "data.vocabulary has changed"


def _mixing_differences(old: DataSettings, new: DataSettings) -> Iterator[str]:
    for key, was in old.training.items():
        yield from _differences(f"data.{key}.weight", was.weight, new.training.get(key, was).weight)
    before, now = list(old.validation), list(new.validation)
    if sorted(before) == sorted(now) and before[:1] != now[:1]:
        yield f"the first validation set was data.{before[0]}, and is now data.{now[0]}"


def _check_resumable(last: Checkpoint, config: Config, schema: Schema, digests: Mapping[str, str]) -> None:
    old, new = _fixed_settings(last.config), _fixed_settings(config)
    differences = [line for section in old for line in _differences(section, old[section], new[section])]
    differences += _mixing_differences(last.config.data, config.data)
    differences += _vocabulary_differences(last.graph.schema, schema)
    differences += _content_differences(config, last.progress.get("digests", {}), digests)
    if differences:
        raise InputError(
            f"{config.output} holds a different run: {first_few(differences)}. "
            f"Undo the change to resume it, or give another {option('output')}"
        )
    before, now = last.config.training, config.training
    if (before.epochs, before.max_steps) != (now.epochs, now.max_steps) and isinstance(now.schedule, Decay):
        log.info("the horizon has changed, so the %s schedule is recomputed for it", now.schedule.type)
