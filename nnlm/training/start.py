"""How a run starts: as a new one, perhaps from another run's model, or from its own last checkpoint."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import final

from pydantic import TypeAdapter

from nnlm.config.run import Config
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import TOKENS
from nnlm.errors import InputError, option
from nnlm.hdf5 import reading
from nnlm.metrics.oov import refuse_other_case, report_oovs
from nnlm.network.checkpoint import Checkpoint, load_checkpoint, vocabulary_digest
from nnlm.network.graph import Graph
from nnlm.training.adapt import check_fit, starting_values, weights_digest
from nnlm.training.folder import RunFolder
from nnlm.training.loop import Trainer
from nnlm.training.progress import Progress
from nnlm.training.resume import check_resumable
from nnlm.training.source_model import SourceModel, is_streamed, load_source

log = logging.getLogger(__name__)


class Start(ABC):
    """Every rank builds its own, from the config alone."""

    model: SourceModel | None = None  # whose vocabulary and units the run keeps
    resumes = False

    def __init__(self, config: Config) -> None:
        self.config = config
        self.folder = RunFolder(config.output)
        self.progress = Progress()

    def is_validated(self) -> bool:
        """Whether the weights that the run starts with have been validated."""
        return False

    def settled(self, graph: Graph) -> Config:
        """The config, with the defaults that depend on the optimizer, or on the model in `init_from`."""
        given = self.config.training
        implied = self._implied_settings(graph)
        unset = {key: value for key, value in implied.items() if key not in given.model_fields_set}
        self.config = self.config.model_copy(update={"training": given.model_copy(update=unset)})
        return self.config

    @abstractmethod
    def _implied_settings(self, graph: Graph) -> dict[str, str | int]: ...

    def digests(self) -> dict[str, str]:
        """Hashes of the model in `init_from`, if there is one, and of the vocabulary that it is taken to."""
        if not self.config.init_from:
            return {}
        digests, words = {"init_from": self._source_digest()}, self.config.data.vocabulary
        return digests | {"vocabulary": vocabulary_digest(words)} if words.chooses_words else digests

    @abstractmethod
    def _source_digest(self) -> str: ...

    @abstractmethod
    def check(self, graph: Graph, digests: Mapping[str, str]) -> None:
        """Refuse a model or data that cannot go on from here."""

    @abstractmethod
    def load_into(self, trainer: Trainer) -> None:
        """Set the weights, and whatever else training goes on from."""

    @abstractmethod
    def report_oovs(self, graph: Graph, corpora: Mapping[str, Corpus]) -> None:
        """Say how many words of each corpus the model lacks."""


@final
class New(Start):
    """The run has saved nothing yet. It starts from random weights, or from those of `init_from`."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.model = load_source(config)

    def _source_digest(self) -> str:
        assert self.model
        return weights_digest(self.model)

    def _implied_settings(self, graph: Graph) -> dict[str, str | int]:
        settings, implied = self.config.training, dict[str, str | int]()
        if settings.optimizer.type == "rprop":  # it goes by signs, which minibatches would make noise of
            implied["accumulate"] = "epoch"
        can_stream = settings.chunk_size and not graph.trains_on_whole_sequences
        if self.model and is_streamed(self.model) and can_stream:
            implied["mode"] = "streamed"
        return implied

    def check(self, graph: Graph, digests: Mapping[str, str]) -> None:
        if self.model:
            check_fit(self.model, graph)
        if not self.folder.best.exists():
            return
        # A best.h5 without a last.h5 is replaced only if this run was killed between writing the two.
        best = load_checkpoint(self.folder.best)
        check_resumable(best, self.config, graph.schema, digests)
        if best.progress.get("validations"):
            raise InputError(
                f"{self.folder.path} has a model but no last.h5 to resume from; "
                f"give another {option('output')}"
            )

    def load_into(self, trainer: Trainer) -> None:
        values = starting_values(self.config, trainer.parameters.graph, self.model)
        trainer.parameters.write(dict(values))

    def report_oovs(self, graph: Graph, corpora: Mapping[str, Corpus]) -> None:
        if TOKENS not in graph.needs.targets:
            return
        inherited = (
            self.model.graph.schema if self.model and not self.config.data.vocabulary.chooses_words else {}
        )
        known = inherited.get(TOKENS, graph.schema[TOKENS])
        for split, corpus in corpora.items():
            report_oovs(corpus, known, str(self.config.data.paths[split]))
        if TOKENS not in inherited:
            self._compare_case(corpora)

    def _compare_case(self, corpora: Mapping[str, Corpus]) -> None:
        """Refuse a training text whose letter case differs from the source's, or else the first text's."""
        texts = [(corpora[key], str(each.path)) for key, each in self.config.data.training.items()]
        if self.model and TOKENS in self.model.graph.schema:
            known, owner = self.model.graph.schema[TOKENS].vocabulary, "init_from"
        else:
            first, owner = texts.pop(0)
            known = first.streams[TOKENS].vocabulary
        for corpus, name in texts:
            refuse_other_case(corpus, name, known or [], owner)


@final
class Resumed(Start):
    """The run goes on from the folder's last.h5."""

    model: Checkpoint
    resumes = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.model = load_checkpoint(self.folder.last, training=True)
        with reading(f"the checkpoint {self.folder.last}"):
            self.progress = TypeAdapter(Progress).validate_python(self.model.progress)
        if self.progress.best_step and not self.folder.best.exists():
            self._forget_best()

    def _forget_best(self) -> None:
        progress, folder = self.progress, self.folder
        if progress.at_horizon(self.config.training) and self.is_validated():
            same = (
                "the same weights"
                if progress.best_step == progress.step
                else f"those of step {progress.step}"
            )
            raise InputError(
                f"{folder.best}, the model of step {progress.best_step}, is missing; restore it, "
                f"or use {folder.last}, which has {same}"
            )
        log.warning("%s is missing, so the best model is chosen among those still to come", folder.best)
        progress.best, progress.best_gain, progress.best_flaw = None, 0.0, "its file was deleted"

    def _implied_settings(self, graph: Graph) -> dict[str, str | int]:
        """They stay as they were when the run began."""
        begun, implied = self.model.config.training, dict[str, str | int]()
        if begun.optimizer.type == "rprop":
            implied["accumulate"] = begun.accumulate
        if self.config.init_from:
            implied["mode"] = begun.mode
        return implied

    def is_validated(self) -> bool:
        """Validating clears the optimizer's totals. Without them there is nothing to resume either."""
        try:
            return not self.model.training["optimizer"]["status"]["total_count"]
        except (LookupError, TypeError):
            return True

    def _source_digest(self) -> str:
        """Once a run has saved, it no longer needs the model that it started from."""
        init_from = self.config.init_from
        source = load_source(self.config) if init_from and init_from.exists() else None
        return weights_digest(source) if source else self.progress.digests.get("init_from", "?")

    def check(self, graph: Graph, digests: Mapping[str, str]) -> None:
        check_resumable(self.model, self.config, graph.schema, digests)

    def load_into(self, trainer: Trainer) -> None:
        try:
            trainer.resume(self.model)
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"{self.folder.last} lacks the state to resume from ({error}); restore it"
            ) from None

    def report_oovs(self, graph: Graph, corpora: Mapping[str, Corpus]) -> None:
        """That was said when the run began."""


def choose_start(config: Config, config_file: Path | None) -> Start:
    folder = RunFolder(config.output)
    if folder.last.exists():
        return Resumed(config)
    folder.check_unused(config_file)
    return New(config)
