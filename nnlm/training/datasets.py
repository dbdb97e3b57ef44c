"""A run's corpora. Text is prepared into the run folder, and again only if it has changed."""

import hashlib
import logging
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import final

from nnlm.config.run import Config, DataSettings, Splice
from nnlm.data.corpus import Corpus
from nnlm.data.prepare_text import prepare_text
from nnlm.data.schema import FEATURES, TOKENS, learn_schema
from nnlm.data.source import is_corpus, open_data
from nnlm.data.vocabulary import VocabularyRule
from nnlm.errors import InputError
from nnlm.files import TEMPORARY_SUFFIX
from nnlm.inference.evaluate import check_output_names
from nnlm.network.graph import Graph

log = logging.getLogger(__name__)


def vocabulary_rule(data: DataSettings) -> VocabularyRule:
    rule = VocabularyRule(**dict(data.vocabulary))
    if rule != VocabularyRule() and is_corpus(data.train):
        raise InputError(
            f"data.vocabulary applies to text, but {data.train} is a corpus; prepare it with those words"
        )
    return rule


def training_graph(config: Config, corpus: Corpus) -> Graph:
    data, schema = config.data, dict(learn_schema(corpus, config.data.normalize))
    if data.subsample > 1 or data.splice != Splice():
        if (
            FEATURES not in schema
            or schema[FEATURES].symbolic
            or schema[FEATURES].per_sequence
            or TOKENS in schema
        ):
            raise InputError(
                "data.splice and data.subsample apply to a corpus of real-valued 'features', one a frame"
            )
        framing = {
            "splice_left": data.splice.left,
            "splice_right": data.splice.right,
            "subsample": data.subsample,
        }
        schema[FEATURES] = replace(schema[FEATURES], **framing)  # type: ignore[arg-type]
    graph = Graph(config.model, schema, dense=config.training.gradient == "rtrl")
    check_output_names(graph)
    return graph


def config_graph(config: Config) -> Graph:
    """The model that a config would train, without a run folder."""
    with open_data(config.data.train, vocabulary_rule(config.data)) as corpus:
        return training_graph(config, corpus)


def _fingerprint(text: Path, rule: VocabularyRule) -> str:
    parts = [f"{rule.size} {rule.min_count}"]
    for path in filter(None, (text, rule.file)):
        with path.open("rb") as file:
            parts.append(hashlib.file_digest(file, "sha256").hexdigest())
    return " ".join(parts)


@final
class Datasets:
    """Newly prepared corpora replace the folder's only at `keep`, so a refused run changes nothing."""

    def __init__(self, data: DataSettings, folder: Path, stack: ExitStack) -> None:
        named = {"train": data.train, "valid": data.valid, "test": data.test}
        paths = {split: path for split, path in named.items() if path}
        for key, path in (paths | {"vocabulary.file": data.vocabulary.file}).items():
            if path and not path.is_file():
                cause = "is not a regular file" if path.exists() else "does not exist"
                raise InputError(f"data.{key}: {path} {cause}; a path in a config is relative to that config")
        rules = {"train": vocabulary_rule(data)}
        self._staged: dict[Path, Path] = {}
        self.corpora: dict[str, Corpus] = {}
        for split, path in reversed(paths.items()):  # the small ones first, to find their mistakes sooner
            if not is_corpus(path):
                path = self._prepared(path, folder / f"{split}.h5", rules.get(split, VocabularyRule()), stack)
            self.corpora[split] = stack.enter_context(Corpus(path))

    def _prepared(self, text: Path, target: Path, rule: VocabularyRule, stack: ExitStack) -> Path:
        source = _fingerprint(text, rule)
        previous: str | None = ""  # a missing or damaged corpus is prepared again
        with suppress(InputError), Corpus(target) as existing:
            previous = existing.attributes.get("source")
        if previous == source:
            return target
        if previous is None:
            raise InputError(f"{target} is not a run's own, and would be replaced; give another --output")
        staged = self._staged[target] = target.with_name(f".{target.name}{TEMPORARY_SUFFIX}")
        stack.callback(staged.unlink, missing_ok=True)
        log.debug("%s: %s", text, prepare_text([text], staged, rule, {"source": source}))
        return staged

    def keep(self) -> None:
        for target, staged in self._staged.items():
            staged.replace(target)
