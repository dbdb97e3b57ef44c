"""A whole run: check everything, train or resume, and test."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, final

import numpy as np

from nnlm.backend.device import Device
from nnlm.backend.ops import Ops
from nnlm.backend.ranks import Ranks, join_ranks
from nnlm.backend.select import open_device
from nnlm.config.load import load_config
from nnlm.config.run import Config, TrainingSettings
from nnlm.data.augment.sounds import open_decoded
from nnlm.data.batching.aligned import AlignedExamples
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import Schema
from nnlm.errors import InputError, Interrupted, RunError, first_few, option
from nnlm.metrics.evaluate import with_per_word
from nnlm.metrics.reports import Evaluation
from nnlm.network.checkpoint import load_checkpoint
from nnlm.network.graph import Graph
from nnlm.network.parameters import Parameters
from nnlm.report import Report
from nnlm.requests.base import as_path
from nnlm.requests.training import TrainRequest
from nnlm.training.datasets import Datasets, TrainingFiles, input_files
from nnlm.training.folder import FAILED, RunFolder, RunLogger, logging_to, write_text
from nnlm.training.forecast import plan_summary
from nnlm.training.loop import Beginning, Trainer
from nnlm.training.memory import (
    check_room_to_save,
    check_weights_fit,
    planned_evaluator,
    refusing_large_chunks,
)
from nnlm.training.progress import RECOVERY_RATE, Progress
from nnlm.training.start import Start
from nnlm.training.step import profile

log = RunLogger(logging.getLogger(__name__))

_MOST_DRAWN_SEQUENCES = 10_000_000  # an epoch's order takes about 20 bytes for each
_MOST_SHORT_SHARE, _FEW = 0.1, 5  # of the utterances, which CTC cannot train on


@final
@dataclass(frozen=True)
class TrainingReport(Report):
    output: Path  # the run folder
    test: Evaluation | None  # of the best model, if there is test data
    profile: str | None  # a step's time by layer and by operation, if that was asked for
    rank: int = 0  # of this process, under mpiexec

    def summary(self) -> str:
        return f"test {self.test.summary()}" if self.test else ""


class _Orders(NamedTuple):
    """This is what the leader tells the other ranks."""

    config: Config
    schema: Schema
    files: TrainingFiles
    progress: Progress
    beginning: Beginning


def train(request: TrainRequest) -> tuple[TrainingReport, Device]:
    """Under mpiexec, every rank takes part and gets the leader's report."""
    ranks = join_ranks()
    file = None if isinstance(request.config, Mapping) else Path(request.config)
    with ranks.ending_together():
        ranks.check_one_job(
            {
                "working folder": Path.cwd(),
                "config": file or str(request.config),
                option("output"): as_path(request.output),
                option("settings"): str(request.settings),
            }
        )
        if ranks.leads:
            if request.profile and ranks.size > 1:
                raise InputError(f"{option('profile')} times one process; run it without mpiexec")
            config = load_config(request.config, request.settings, as_path(request.output))
            device = open_device(request.device, request.threads, ranks)
            report = _lead(request, config, file, device)
        else:
            with _logging_only_errors():
                report, device = None, open_device(request.device, request.threads, ranks)
                _follow(device)
        report = ranks.share(report)
    assert report is not None
    return replace(report, rank=ranks.rank), device


@contextmanager
def _logging_only_errors() -> Iterator[None]:
    logger = logging.getLogger("nnlm")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _lead(request: TrainRequest, config: Config, file: Path | None, device: Device) -> TrainingReport:
    """Do the run, alone or as the leader of several ranks. `file` is the config's."""
    folder = RunFolder(config.output)
    with folder.locked(has_ranks=device.ranks.size > 1), ExitStack() as stack:
        # 1. Read and check everything. A run that is refused leaves the folder as it was.
        folder.check_inputs(input_files(config) | ({"the config": file} if file else {}))
        if not (resumes := folder.last.exists()):
            folder.check_unused(file)
        start = Start(config, resumes)
        datasets = Datasets(start, stack, request.threads)
        digests = datasets.digests() | start.digests()
        graph = start.graph(datasets.training)
        config = start.settle(graph)
        settings = config.training
        start.check(graph, digests)
        parts = [graph.examples(each.corpus) for each in datasets.training]
        valid, test = _held_out(config, graph, datasets.corpora, parts[0])
        if not resumes:
            _check_training_data(config, parts)
        progress, table = replace(start.progress, digests=digests), None
        if request.profile or not start.is_finished():
            check_weights_fit(graph, settings, device)
        if request.profile:
            with refusing_large_chunks(settings, device):
                table = profile(Ops(device), graph, parts[0], settings)
            if callable(request.profile):
                request.profile(table)

        # 2. Train.
        parameters = Parameters(Ops(device), graph)
        if start.is_finished():
            _refuse_unlearned(progress, settings)
            reason = progress.stopped or "raise training.epochs or max_steps to go on"
            log.info("%s is finished, at step %d: %s", folder.path, progress.step, reason)
            device.ranks.share(None)
        else:
            if test:  # only a trial, since it needs no room beside the step's buffers
                planned_evaluator(parameters, test, settings, "test")
            with refusing_large_chunks(settings, device):
                trainer = Trainer(config, parameters, progress, parts, datasets.sounds, valid)
                check_room_to_save(graph, settings, device)
            beginning = trainer.load(start)
            start.report_oovs(graph, datasets.corpora)
            datasets.keep()
            files = datasets.training_files(config.data.training, digests)
            device.ranks.share(_Orders(config, graph.schema, files, progress, beginning))
            del start, beginning  # and with them a copy of the weights
            _check_hosts(device.ranks, files)
            folder.begin(config, progress.validations)
            stack.enter_context(logging_to(folder.log))
            _run(trainer)
            del trainer  # and with it the step's buffers

        # 3. Test.
        return TrainingReport(config.output, _test(config, parameters, test) if test else None, table)


def _follow(device: Device) -> None:
    """Take every step of the run that the leader has checked, on this rank's lanes."""
    orders: _Orders | None = device.ranks.share(None)
    if orders is None:
        return
    config, files = orders.config, orders.files
    _check_hosts(device.ranks, files)
    graph = Graph(config.model, orders.schema, dense=config.training.gradient == "rtrl")
    with ExitStack() as stack:
        parts = [graph.examples(stack.enter_context(Corpus(path))) for path in files.corpora.values()]
        sounds = {key: stack.enter_context(open_decoded(path)) for key, path in files.sounds.items()}
        trainer = Trainer(config, Parameters(Ops(device), graph), orders.progress, parts, sounds, valid={})
        trainer.begin_from(orders.beginning)
        del orders  # and with them a copy of the weights
        _note_precision(device, config.training)
        trainer.run()


def _check_hosts(ranks: Ranks, files: TrainingFiles) -> None:
    """With other data, a host would spoil the model unnoticed, or take fewer steps and hang the job."""
    flaw = files.flaw() if ranks.rank_on_node == 0 and not ranks.leads else None
    if flaws := [each for each in ranks.from_all(flaw and f"on {ranks.host}, {flaw}") if each]:
        raise InputError(
            f"{first_few(flaws)}. Every host needs that file: use a shared file system, "
            "or give data.train a prepared corpus that each host has at the same path"
        )


def _note_precision(device: Device, settings: TrainingSettings) -> None:
    """All ranks must call this together."""
    ranks = device.ranks.from_all((device.ranks.host, device.has(settings.precision)))
    if lacking := [host for host, has_it in ranks if not has_it]:
        which = "this processor" if len(lacking) == len(ranks) else first_few(sorted(set(lacking)))
        log.info(
            "training.precision: %s has no fast %s, so it computes in float32", which, settings.precision
        )


def _held_out(
    config: Config, graph: Graph, corpora: Mapping[str, Corpus], first: AlignedExamples
) -> tuple[dict[str, AlignedExamples], AlignedExamples | None]:
    """Return the validation sets and the test set. A mask of the `first` training corpus may stand in."""
    inference, masked = graph.for_inference(), dict.fromkeys(first.masks, first)
    valid = {key: inference.examples(corpora[key]) for key in config.data.validation}
    if not valid and "valid" in masked:
        valid = {"valid": first}
    test = inference.examples(corpora["test"]) if config.data.test else masked.get("test")
    if not valid and (config.training.patience or config.training.schedule.type == "newbob"):
        raise InputError("training: 'newbob' and 'patience' go by the validation figure; set data.valid")
    return valid, test


def _check_training_data(config: Config, parts: Sequence[AlignedExamples]) -> None:
    sequences = [len(part.offsets) - 1 for part in parts]
    weights = [each.weight for each in config.data.training.values()]
    if (drawn := np.dot(weights, sequences)) > max(_MOST_DRAWN_SEQUENCES, 10 * sum(sequences)):
        raise InputError(
            f"data.train: at these weights an epoch has {drawn:,.0f} sequences, and the limit is "
            f"{_MOST_DRAWN_SEQUENCES:,}; divide all weights by one number, and multiply training.epochs by it"
        )
    for part, count in zip(parts, sequences, strict=True):
        for short in (each.too_short for each in part.transcripts.values()):
            if len(short) > max(_FEW, _MOST_SHORT_SHARE * count):
                raise InputError(
                    f"{part.corpus.path}: {len(short):,} of {count:,} utterances, such as "
                    f"{part.corpus.name_of(short[0])}, have too few frames for their transcripts; "
                    "lower data.subsample, or use larger units"
                )


def _run(trainer: Trainer) -> None:
    corpora, frames = trainer.config.data.training.values(), trainer.frames
    progress, settings, parameters = trainer.progress, trainer.settings, trainer.parameters
    device = parameters.ops.device
    log.info(
        "%s %s: %s parameters, %s frames an epoch, %s, in %s on %s",
        f"resuming at step {progress.step} in" if progress.step else "training in",
        trainer.folder.path,
        f"{parameters.graph.parameter_count:,}",
        f"{sum(frames):,}",
        settings.mode,
        settings.precision if device.has(settings.precision) else "float32",
        device.description,
    )
    chunks = trainer.source.count(progress.epoch)
    log.info("%s", plan_summary(progress, settings, chunks))
    if progress.recoveries:
        log.info("after its recoveries, it runs at 1/%d of the rate", RECOVERY_RATE**-progress.recoveries)
    if trainer.config.data.is_mixture:
        for each, own in zip(corpora, frames, strict=True):
            share = f"{own:,} frames an epoch ({own / sum(frames):.1%})"
            log.info("%s: weight %g, %s", each.path, each.weight, share)
    _note_precision(device, settings)
    _warn_of_waste(trainer, chunks)
    for part in trainer.parts:
        _warn_of_lengths(part, settings.batch_frames, trainer.source.frames)
    try:
        trainer.run()
        _refuse_unlearned(trainer.progress, settings)
    except Exception as error:
        kind = "" if isinstance(error, Interrupted) else FAILED
        log.error("%s%s", kind, str(error) or type(error).__name__, extra={"file_only": True})
        raise
    progress = trainer.progress
    if progress.best is None:
        kept = f"without validation data, best.h5 is simply the last model, from step {progress.best_step}"
    else:
        kept = f"the best model is from step {progress.best_step}"
    if progress.best_flaw and settings.check_learning:
        log.warning("stopped at step %d, too soon to learn: %s; %s", progress.step, progress.best_flaw, kept)
    else:
        log.info("%s; %s", progress.stopped or "finished", kept)


def _refuse_unlearned(progress: Progress, settings: TrainingSettings) -> None:
    """Fail at the end of a run that learned nothing, and that a lower rate would not help."""
    if not progress.has_not_learned(settings):
        return
    advice = progress.advice or (
        "Check that the validation data is like the training data; "
        "then give more data, a smaller model, or training.validate_every"
    )
    flaw = f"even at step {progress.best_step}, {progress.best_flaw}"
    raise RunError(f"training gave no useful model: {flaw}. {advice}")


def _warn_of_waste(trainer: Trainer, chunks: int) -> None:
    """Warn of settings that work, but badly. An epoch has so many chunks."""
    settings = trainer.settings
    if settings.chunk_size and not trainer.parameters.graph.trains_on_whole_sequences and chunks > 1:
        room = chunks * settings.batch_size * settings.chunk_size
        if 2 * sum(trainer.frames) < room:
            log.warning("most of each chunk is padding; lower training.batch_size, or use mode: streamed")
    if settings.optimizer.type == "rprop" and settings.chunks_a_step(chunks) < chunks:
        log.warning("rprop works best on the gradient of all the data; leave training.accumulate out")


def _warn_of_lengths(examples: AlignedExamples, batch_frames: int | None, longest_chunk: int) -> None:
    lengths = np.diff(examples.offsets)
    lengths[lengths > longest_chunk] = 0  # those are cut
    if batch_frames and (over := np.count_nonzero(lengths > batch_frames)):
        log.warning(
            "a sequence longer than training.batch_frames takes a step alone (%d in all); "
            "the longest, %s, has %d frames, and sets the memory needed",
            over,
            examples.corpus.name_of(int(lengths.argmax())),
            lengths.max(),
        )
    for transcripts in examples.transcripts.values():
        if len(transcripts.too_short):
            log.warning(
                "%d utterances, such as %s, are too short for their transcripts, and are left out",
                len(transcripts.too_short),
                examples.corpus.name_of(transcripts.too_short[0]),
            )


def _test(config: Config, parameters: Parameters, examples: AlignedExamples) -> Evaluation:
    """Evaluate the best model, unless test.json has its figures already."""
    folder = RunFolder(config.output)
    best = load_checkpoint(folder.best)
    with suppress(OSError, ValueError, TypeError, KeyError):
        saved = json.loads(folder.test.read_bytes())
        if saved["step"] == best.progress.get("step"):
            return Evaluation.from_plain(saved, parameters.graph)
    parameters.write(best.parameters)
    whole = planned_evaluator(parameters, examples, config.training, "test").evaluate()
    evaluation = whole.masks.get("test") or with_per_word(whole, examples.corpus)
    log.info("test %s", evaluation.summary(), extra={"file_only": True})
    path = config.data.test or next(iter(config.data.paths.values()))
    source = {"data": str(path), "step": best.progress.get("step")}
    write_text(folder.test, json.dumps(source | evaluation.plain()) + "\n")
    return evaluation
