"""A whole run: check everything, train or resume, and test."""

import json
import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from nnlm.backend.device import Device
from nnlm.backend.ops import Ops
from nnlm.config.run import Config
from nnlm.data.batching.aligned import AlignedExamples
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import TOKENS
from nnlm.errors import InputError, Interrupted, RunError
from nnlm.hdf5 import reading
from nnlm.lm.text_report import per_word, report_oovs
from nnlm.metrics.evaluate import Evaluator
from nnlm.metrics.figures import summary
from nnlm.network.checkpoint import Checkpoint, load_checkpoint
from nnlm.network.graph import Graph
from nnlm.network.parameters import Parameters
from nnlm.runtime.runner import wired_for_inference
from nnlm.training.adapt import check_fit, starting_values, weights_digest
from nnlm.training.datasets import Datasets, training_graph
from nnlm.training.folder import RunFolder, write_text
from nnlm.training.loop import Trainer
from nnlm.training.memory import check_weights_fit, refusing_large_chunks
from nnlm.training.profile import profile
from nnlm.training.progress import Progress
from nnlm.training.resume import check_resumable

log = logging.getLogger(__name__)


def train(
    config: Config,
    device: Device,
    source: Path | None = None,
    show_profile: Callable[[str], None] | None = None,
) -> dict[str, Any] | None:
    """Returns the test figures, if any. `source` is the config's file, which is never replaced.

    Among several ranks, this is the leader's part; the others `follow`.
    """
    folder = RunFolder(config.output)
    with ExitStack() as stack:
        stack.enter_context(folder.locked())
        last = load_checkpoint(folder.last, training=True) if folder.last.exists() else None
        if not last:
            folder.check_unused(source)
        with reading(f"the checkpoint {folder.last}"):
            progress = TypeAdapter(Progress).validate_python(last.progress if last else {})
        # Once a run has saved, it no longer needs the model that it started from.
        wanted = config.init_from if config.init_from and (not last or config.init_from.exists()) else None
        initial = load_checkpoint(wanted) if wanted else None
        datasets = Datasets(config, last or initial, folder.data, stack)
        digests = {split: corpus.digest() for split, corpus in datasets.corpora.items()}
        if config.init_from:
            kept = progress.digests.get("init_from", "?")
            digests["init_from"] = weights_digest(initial) if initial else kept
        graph = training_graph(config, datasets.corpora["train"], last or initial)
        examples = _examples(config, graph, datasets.corpora)
        if initial and not last:
            check_fit(initial, graph)
        if last:
            check_resumable(last, config, graph.schema, digests)
        elif folder.best.exists():
            _check_first_validation(folder, config, graph, digests)

        progress.digests = digests
        if show_profile or not progress.at_horizon(config.training):
            check_weights_fit(graph, config.training, device)
        if show_profile:
            with refusing_large_chunks(config.training, device):
                show_profile(profile(Ops(device), graph, examples["train"], config.training))
        parameters = Parameters(Ops(device), graph)
        if progress.at_horizon(config.training):
            mend = progress.stopped or "raise training.epochs or max_steps to go on"
            log.info("%s is finished, at step %d: %s", folder.path, progress.step, mend)
            device.ranks.share(None)
        else:
            with refusing_large_chunks(config.training, device):
                trainer = Trainer(config, parameters, examples, progress)
            _start(trainer, last, initial)
            datasets.keep()
            if not last and TOKENS in graph.needs.targets:
                known = {**graph.schema, **(initial.graph.schema if initial else {})}[TOKENS]
                for split, corpus in datasets.corpora.items():
                    report_oovs(corpus, known, str(getattr(config.data, split)))
            device.ranks.share((config, graph.schema, datasets.path("train"), progress))
            del last, initial
            folder.test.unlink(missing_ok=True)
            folder.write_config(config, source)
            folder.write_metrics(keep=progress.validations)
            stack.enter_context(folder.logging())
            _run(trainer, examples["train"])
            del trainer
        return _test(config, parameters, examples["test"]) if "test" in examples else None


def follow(device: Device) -> None:
    """Take every step of the run that the leader has checked, on this rank's lanes."""
    start: Any = device.ranks.share(None)
    if start is None:
        return
    config, schema, corpus_path, progress = start
    graph = Graph(config.model, schema, dense=config.training.gradient == "rtrl")
    with Corpus(corpus_path) as corpus:
        trainer = Trainer(config, Parameters(Ops(device), graph), {"train": graph.examples(corpus)}, progress)
        last = load_checkpoint(trainer.folder.last, training=True) if progress.step else None
        _start(trainer, last, load_checkpoint(config.init_from) if config.init_from and not last else None)
        del last
        trainer.run()


def _examples(config: Config, graph: Graph, corpora: Mapping[str, Corpus]) -> dict[str, AlignedExamples]:
    """A mask of the training corpus stands in for validation or test data that was not given."""
    training, inference = graph.examples(corpora["train"]), wired_for_inference(graph)
    examples = dict.fromkeys(["train", *training.masks], training)
    examples |= {split: inference.examples(corpus) for split, corpus in corpora.items() if split != "train"}
    if "valid" not in examples and (config.training.patience or config.training.schedule.type == "newbob"):
        raise InputError("training: 'newbob' and 'patience' go by the validation figure; set data.valid")
    return examples


def _check_first_validation(
    folder: RunFolder, config: Config, graph: Graph, digests: Mapping[str, str]
) -> None:
    """A best.h5 without a last.h5 is replaced only if this very run was killed between writing the two."""
    best = load_checkpoint(folder.best)
    check_resumable(best, config, graph.schema, digests)
    if best.progress.get("validations"):
        raise InputError(f"{folder.path} has a model but no last.h5 to resume from; give another --output")


def _start(trainer: Trainer, last: Checkpoint | None, initial: Checkpoint | None) -> None:
    if not last:
        return trainer.parameters.write(
            dict(starting_values(trainer.parameters.graph, trainer.settings.seed, initial))
        )
    try:
        trainer.resume(last)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{trainer.folder.last} lacks the state to resume from ({error}); restore it"
        ) from None


def _run(trainer: Trainer, examples: AlignedExamples) -> None:
    progress, settings, parameters = trainer.progress, trainer.settings, trainer.parameters
    frames = int(examples.offsets[-1])
    log.info(
        "%s %s: %s parameters, %s frames an epoch, %s, on %s",
        f"resuming at step {progress.step} in" if progress.step else "training in",
        trainer.folder.path,
        f"{parameters.graph.parameter_count:,}",
        f"{frames:,}",
        settings.mode,
        parameters.ops.device.description,
    )
    if settings.precision not in parameters.ops.device.precisions:
        log.info("training.precision: %s is for GPUs; the CPU computes in float32", settings.precision)
    chunks = trainer.chunker.count(0)
    if (
        not trainer.chunker.whole
        and chunks > 1
        and 2 * frames < chunks * settings.batch_size * trainer.chunker.frames
    ):
        log.warning("most of each chunk is padding; lower training.batch_size, or use mode: streamed")
    for short in (each.too_short for each in examples.transcripts.values() if len(each.too_short)):
        first = examples.corpus.name_of(short[0])
        log.warning(
            "%d utterances, such as %s, are too short for their transcripts, and are left out",
            len(short),
            first,
        )
    if settings.optimizer.type == "rprop" and settings.chunks_a_step(chunks) < chunks:
        log.warning("rprop needs the gradient of all the data; set training.accumulate: epoch")
    try:
        trainer.run()
    except (RunError, Interrupted) as error:
        log.error("%s", error, extra={"file_only": True})
        raise
    log.info("%s; the best model is from step %d", progress.stopped or "finished", progress.best_step)


def _test(config: Config, parameters: Parameters, examples: AlignedExamples) -> dict[str, Any]:
    """Evaluate the best model, unless test.json has its figures already."""
    folder = RunFolder(config.output)
    with suppress(OSError, ValueError, TypeError, KeyError):
        kept = dict(json.loads(folder.test.read_bytes()))
        summary(kept)  # fails if the file is damaged
        return kept
    best = load_checkpoint(folder.best)
    parameters.write(best.parameters)
    figures = Evaluator(parameters, config.training.mode).evaluate(examples)
    report = {"data": str(config.data.test or config.data.train), "step": best.progress.get("step")}
    report |= figures.get("test", figures | per_word(examples.corpus, figures))
    log.info("test %s", summary(report), extra={"file_only": True})
    write_text(folder.test, json.dumps(report) + "\n")
    return report
