"""The training loop: steps, log lines, validation, checkpoints, and recovery from a divergence."""

import gc
import logging
import math
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, final

import numpy as np
from pydantic import TypeAdapter

from nnlm.backend.codes import Status
from nnlm.builtin import located
from nnlm.config.run import FEWEST_STEPS, Config
from nnlm.data.batching.aligned import AlignedExamples, longest_transcript
from nnlm.data.batching.chunker import Position, ReadAhead
from nnlm.data.corpus.reader import Waveforms
from nnlm.errors import InputError, Interrupted, RunError, first_few
from nnlm.formats.tensorboard import EventFile, event_files
from nnlm.metrics.curves import flat_figures
from nnlm.metrics.reports import Evaluation, TextReport
from nnlm.network.checkpoint import Checkpoint, NestedArrays, load_checkpoint, save_checkpoint
from nnlm.network.graph import Graph
from nnlm.network.parameters import Parameters
from nnlm.progress import ProgressBar
from nnlm.signals import deferred_signals
from nnlm.training.adapt import load_source, starting_weights
from nnlm.training.folder import RunFolder, RunLogger
from nnlm.training.forecast import Forecast
from nnlm.training.learning import CLEAR_GAIN, LEAST_GAIN, SETTLING_STEPS, LearningCheck, Standing
from nnlm.training.memory import planned_evaluator
from nnlm.training.progress import RECOVERY_RATE, Progress
from nnlm.training.start import Start
from nnlm.training.step import TrainingStep, training_source

log = RunLogger(logging.getLogger(__name__))

_LEAST_MOVE = 0.25  # of a parameter's starting norm


class Setback(Exception):
    """Training has diverged, collapsed or learned nothing. All ranks raise it at the same step."""


def _first_weights(config: Config, graph: Graph, progress: Progress) -> NestedArrays | None:
    """Return the weights that the run began with, or None if `init_from` has been deleted or replaced."""
    if config.init_from and not located(config.init_from).exists():
        return None
    if (source := load_source(config)) and source.digest() != progress.digests.get("init_from"):
        return None
    return starting_weights(config, graph, source)


def _have_hardly_moved(start: NestedArrays, now: NestedArrays) -> bool:
    """Weights that have hardly moved had too low a rate. Those that start at zero give no measure."""
    sizes = {name: np.linalg.norm(values) for name, values in start.items()}
    return all(
        np.linalg.norm(now[name] - start[name]) < _LEAST_MOVE * size for name, size in sizes.items() if size
    )


def _checksum(tree: NestedArrays) -> list[Any]:
    return [
        _checksum(value) if isinstance(value, Mapping) else zlib.crc32(np.ascontiguousarray(value).data)
        for value in tree.values()
    ]


def _has_good_model(progress: Progress) -> bool:
    return progress.best_step > 0 and not progress.best_flaw


def _giving_up(folder: RunFolder, failed: Progress, cause: str) -> RunError:
    if failed.recoveries:
        cause += f", even at 1/{RECOVERY_RATE**-failed.recoveries:.0f} of the rate"
    if _has_good_model(failed):
        cause += f"; {folder.best} has the last good weights, of step {failed.best_step}"
    return RunError(
        f"{cause}. Check the data, or try a lower learning rate and a longer run, in a new folder"
    )


def _recovery_point(
    config: Config, graph: Graph, failed: Progress, cause: str
) -> tuple[NestedArrays, Progress]:
    """Go back to the latest scheduled save since a validation, else to the best model, else to the start.

    No choice here depends on when the run was stopped, so a resumed run recovers in the same way.
    """
    folder = RunFolder(config.output)
    has_interim = failed.has_interim and folder.interim.exists()
    if has_interim or _has_good_model(failed):
        saved = load_checkpoint(folder.interim if has_interim else folder.best)
        weights, progress = saved.parameters, TypeAdapter(Progress).validate_python(saved.progress)
        if not has_interim:
            progress.validations += 1  # best.h5 was saved before its own was counted
    elif start := _first_weights(config, graph, failed):
        # best.h5 stays until the new attempt does better.
        weights = start
        progress = Progress(best=failed.best, best_step=failed.best_step, best_flaw=failed.best_flaw)
    else:
        raise RunError(f"{cause}; to start again at a lower rate, restore {config.init_from}")
    return weights, replace(
        progress,
        digests=failed.digests,
        seconds=failed.seconds,
        starting_loss=failed.starting_loss,
        unlearned_loss=failed.unlearned_loss,
        recoveries=failed.recoveries + 1,
        has_interim=False,  # its weights were only finite, so a second setback goes further back
    )


def _due(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0


def _which(key: str) -> str:
    return "" if key == "valid" else f" (data.{key})"


def _validation_metrics(evaluations: Mapping[str, Evaluation]) -> dict[str, Any]:
    """Return the first set's figures as `valid_*`. If the sets have names, each also stands under `valid`."""
    sets = {}
    for key, each in evaluations.items():
        figures = {name: value for name, value in each.items() if isinstance(value, float | dict)}
        sets[key.removeprefix("valid.")] = figures
    metrics = {f"valid_{name}": value for name, value in next(iter(sets.values()), {}).items()}
    return metrics | {"valid": sets} if sets and "valid" not in evaluations else metrics


def _validation_scalars(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return what TensorBoard shows of a line of metrics.jsonl. Named sets stand only under their names."""
    first = {key.removeprefix("valid_"): value for key, value in metrics.items() if key.startswith("valid_")}
    return {"epoch": metrics["epoch"], "valid": metrics.get("valid", first)}


class Beginning(NamedTuple):
    """This is what a run begins or resumes from. Only the leader reads it from files."""

    weights: NestedArrays
    training: NestedArrays | None = None  # as in a checkpoint


class _Totals(NamedTuple):
    """These are the sums over a stretch of training."""

    loss: float = 0.0
    targets: float = 0.0
    seconds: float = 0.0

    def since(self, earlier: "_Totals") -> "_Totals":
        return _Totals(*(now - then for now, then in zip(self, earlier, strict=True)))

    @property
    def mean_loss(self) -> float:
        return self.loss / max(self.targets, 1)

    @property
    def speed(self) -> float:
        return self.targets / self.seconds


@final
class Trainer:
    """It takes a run from `progress` to its horizon. Only the leading rank is given validation data."""

    def __init__(
        self,
        config: Config,
        parameters: Parameters,
        progress: Progress,
        parts: Sequence[AlignedExamples],  # of each corpus of `data.train`
        sounds: Mapping[str, Waveforms],  # for `data.augment`
        valid: Mapping[str, AlignedExamples],  # by their keys in `data`; the first steers the run
    ) -> None:
        self.config, self.parameters, self.progress, self.parts = config, parameters, progress, parts
        self.settings = settings = config.training
        self.ranks = parameters.ops.device.ranks
        self.folder = RunFolder(config.output)
        self.source = training_source(parameters.graph, parts, sounds, config, self.ranks)
        self.frames = [  # that each corpus gives an epoch
            round(each.weight * int(part.offsets[-1]))
            for each, part in zip(config.data.training.values(), parts, strict=True)
        ]
        labels = max((n for n in map(longest_transcript, parts) if n is not None), default=None)
        self._new_step = partial(TrainingStep, parameters, settings, self.source.frames, labels)
        self._step = self._new_step()
        self._evaluators = {
            key: planned_evaluator(parameters, each, settings, key) for key, each in valid.items()
        }
        self._check = None
        if settings.check_learning and self.ranks.leads:
            steering = next(iter(self._evaluators.values()), None)
            self._check = LearningCheck(parameters, parts, self.frames, steering, settings)
        self._fallback: NestedArrays = {}  # the weights of the best epoch, which newbob goes back to
        self._rate = 0.0
        self._clock = 0.0
        self._logged = _Totals()  # at the last log line
        self._forecast = Forecast(settings)
        self._events: EventFile | None = None
        self._has_drifted = False

    def load(self, start: Start) -> Beginning:
        """Set the weights, and whatever else training goes on from. Return that, for the other ranks."""
        if not (last := start.last):
            beginning = Beginning(starting_weights(self.config, self.parameters.graph, start.source))
            self.begin_from(beginning)
            return beginning
        beginning = Beginning(last.parameters, last.training)
        try:
            chunks_in_epoch = self.source.count(self.progress.epoch)
            if not 0 <= self.progress.chunk < chunks_in_epoch:
                raise ValueError(f"its epoch has no chunk {self.progress.chunk}")
            self.begin_from(beginning)
            self._rate = self.progress.learning_rate(last.config.training, chunks_in_epoch)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            problem = f"{self.folder.last} lacks the state to resume from ({error})"
            raise InputError(f"{problem}; restore it") from None
        return beginning

    def begin_from(self, beginning: Beginning) -> None:
        self.parameters.write(beginning.weights)
        if beginning.training is not None:
            self._step.write_state(beginning.training)
            self._fallback = beginning.training["fallback"]

    def run(self) -> None:
        self._clock = time.perf_counter()
        if self._check and not self.progress.step:
            self.progress.starting_loss = self._check.sample_loss()
            if not self._check.is_telling and not self._evaluators:
                log.warning(
                    "whether the model learns is not checked, as its targets hardly vary; give data.valid"
                )
            self._tick(training=False)
        self._begin_attempt()
        with deferred_signals() as received_signal, self.ranks.watching_hosts():
            while cause := self._try_to_finish(received_signal):
                self._recover(cause)
        if self.ranks.leads:
            self.folder.interim.unlink(missing_ok=True)

    def _begin_attempt(self) -> None:
        """Drop the points of later steps from TensorBoard's file, even if no new ones will be written."""
        self._forecast.skip_to(self.progress)
        if self.ranks.leads and (self.settings.tensorboard or event_files(self.folder.path)):
            self._events = EventFile(self.folder.path, self.progress.step)

    def _add_scalars(self, figures: Mapping[str, Any]) -> None:
        if self._events and self.settings.tensorboard:
            tagged = {name.replace(".", "/"): value for name, value in flat_figures(figures)}
            self._events.add(self.progress.step, tagged)

    def _try_to_finish(self, received_signal: Callable[[], int]) -> str | None:
        """Train up to the horizon, or return the cause of a setback."""
        position = Position(self.progress.epoch, self.progress.chunk)
        try:
            with ReadAhead(self.source, position, self.settings.epochs) as chunks:
                if self.progress.at_horizon(self.settings):  # which was lowered, between two validations
                    self._between_steps(self.source.count(self.progress.epoch), received_signal)
                while not self.progress.at_horizon(self.settings):
                    self._run_epoch(chunks, received_signal)
        except Setback as setback:
            return str(setback)
        return None

    def _recover(self, cause: str) -> None:
        """Go back to earlier weights, with a new optimizer and at a lower rate."""
        if self.progress.recoveries >= self.settings.recoveries:
            raise _giving_up(self.folder, self.progress, cause)
        weights, progress = self.ranks.share(
            _recovery_point(self.config, self.parameters.graph, self.progress, cause)
            if self.ranks.leads
            else ({}, self.progress)
        )
        self.progress = progress
        log.warning(
            "%s; going back to step %d, at 1/%d of the rate (recovery %d of %d)",
            cause,
            progress.step,
            RECOVERY_RATE**-progress.recoveries,
            progress.recoveries,
            self.settings.recoveries,
        )
        del self._step
        gc.collect()  # there may be no room for two sets of buffers
        self._step = self._new_step()
        self.parameters.write(weights)
        self._clear_totals()
        is_best = progress.step > 0 and progress.step == progress.best_step
        if self.settings.schedule.type == "newbob" and (is_best or not self._fallback):
            self._fallback = weights
        if is_best and progress.best is not None and self._ends_round():
            self._judge_epoch(progress.best)
        self._save_last()
        if self.ranks.leads:
            self.folder.write_metrics(progress.validations)
        self._begin_attempt()

    def _run_epoch(self, chunks: ReadAhead, received_signal: Callable[[], int]) -> None:
        progress = self.progress
        chunks_in_epoch = chunks.chunks_in_epoch()
        with ProgressBar(
            desc=f"epoch {progress.epoch + 1}",
            total=chunks_in_epoch,
            initial=progress.chunk,
            unit="chunk",
            disable=None if self.ranks.leads else True,
            leave=False,
        ) as bar:
            while True:
                self._take_step(chunks, chunks_in_epoch, bar.update)
                if _due(progress.step, self.settings.log_every):
                    self._log_step(chunks_in_epoch)
                self._between_steps(chunks_in_epoch, received_signal)
                if progress.chunk == 0 or progress.at_horizon(self.settings):
                    return

    def _take_step(self, chunks: ReadAhead, chunks_in_epoch: int, count_chunk: Callable[[], object]) -> None:
        """Make one update, from as many chunks as `accumulate` says and the epoch has left."""
        progress = self.progress
        self._rate = progress.learning_rate(self.settings, chunks_in_epoch)
        taken = min(self.settings.chunks_a_step(chunks_in_epoch), chunks_in_epoch - progress.chunk)
        for _ in range(taken - 1):
            self._step.accumulate(next(chunks), progress.step)
            count_chunk()
        self._step.step(next(chunks), progress.step, self._rate)
        count_chunk()
        progress.step += 1
        progress.ln_z = None
        progress.chunk += taken
        if progress.chunk == chunks_in_epoch:
            progress.epoch += 1
            progress.chunk = 0

    def _between_steps(self, chunks_in_epoch: int, received_signal: Callable[[], int]) -> None:
        """Validate, save and stop, whichever are due."""
        progress, settings = self.progress, self.settings
        if validating := self._validates():
            self._validate(chunks_in_epoch)
        elif _due(progress.step, settings.checkpoint_every):
            self._totals()  # which fails if a step has
            self._save(self.folder.interim, training_state={})
            progress.has_interim = True
        signal = self.ranks.largest(received_signal())
        if validating or signal or _due(progress.step, settings.checkpoint_every):
            self._save_last()
        if signal:
            raise Interrupted(signal, f"saved at step {progress.step}; the same command resumes")

    def _validates(self) -> bool:
        """Whether a validation is due after this step."""
        is_last = self.progress.at_horizon(self.settings)
        return is_last or self._ends_round() or _due(self.progress.step, self.settings.validate_every)

    def _ends_round(self) -> bool:
        """Whether this is a validation that newbob and patience go by."""
        return not self.progress.chunk and _due(self.progress.epoch, self.settings.validate_epochs)

    def _tick(self, training: bool) -> None:
        now = time.perf_counter()
        self.progress.seconds += now - self._clock
        if training:
            self.progress.seconds_since_validation += now - self._clock
        self._clock = now

    def _totals(self) -> _Totals:
        """Read the totals since the last validation. This waits for the device, and fails if a step has."""
        status = self.parameters.ops.read(self._step.optimizer.status)
        self._tick(training=True)
        if status[Status.FAILED_AT]:
            step = int(status[Status.FAILED_AT])
            raise Setback(f"training diverged: the loss or gradient was not finite at step {step}")
        return _Totals(
            status[Status.TOTAL_LOSS], status[Status.TOTAL_COUNT], self.progress.seconds_since_validation
        )

    def _clear_totals(self) -> None:
        self.parameters.ops.clear(self._step.optimizer.status[Status.TOTAL_LOSS : Status.TOTAL_COUNT + 1])
        self.progress.seconds_since_validation = 0.0
        self._logged = _Totals()

    def _note_steps(self, totals: _Totals) -> _Totals:
        """Time and chart the steps since the last log line, and return their totals."""
        recent, self._logged = totals.since(self._logged), totals
        if self.progress.step > self._forecast.step:
            self._forecast.add_steps(self.progress)
            loss = recent.mean_loss if recent.targets else None
            figures = {"loss": loss, "learning_rate": self._rate, "tokens_per_second": recent.speed}
            self._add_scalars({"train": figures})
        return recent

    def _log_step(self, chunks_in_epoch: int) -> None:
        recent = self._note_steps(self._totals())
        line = f"loss {recent.mean_loss:.5g}, rate {self._rate:.3g}, {recent.speed:,.0f} tokens/s"
        left = self._forecast.clause(self.progress, chunks_in_epoch, self._validates())
        log.info("step %d: %s%s", self.progress.step, line, left)

    def _evaluation(self, key: str) -> Evaluation:
        whole = self._evaluators[key].evaluate()
        evaluation = whole.masks.get("valid", whole)
        if evaluation.headline.value is None:
            raise InputError(
                f"the validation data{_which(key)} has no target that counts; check its masks and targets"
            )
        return evaluation

    def _evaluations(self) -> dict[str, Evaluation]:
        """Evaluate each validation set, for all ranks. A figure that is not finite is a setback."""
        evaluations = self.ranks.share({key: self._evaluation(key) for key in self._evaluators})
        self._tick(training=False)
        for key, each in evaluations.items():
            if not math.isfinite(each.headline.value or 0):
                flaw = f"the validation {each.headline.name}{_which(key)} is {each.headline.value}"
                raise Setback(f"training diverged: {flaw} at step {self.progress.step}")
        return evaluations

    def _validate(self, chunks_in_epoch: int) -> None:
        progress, totals = self.progress, self._totals()
        self._note_steps(totals)
        epoch, evaluations = progress.epochs_done(chunks_in_epoch), self._evaluations()
        first = next(iter(evaluations.values()), None)  # it steers the run
        figure = first.headline.value if first else None
        running = totals.mean_loss if totals.targets else math.inf
        standing = self._check.judge(first, running, progress) if self._check else Standing()
        standing = self.ranks.share(standing)
        self._tick(training=False)
        self._forecast.add_validation(progress)
        metrics = {
            "epoch": round(epoch, 4),
            "step": progress.step,
            "seconds": round(progress.seconds, 3),
            "learning_rate": self._rate,
            "train_loss": totals.mean_loss,
            "tokens_per_second": round(totals.speed, 1),
            **_validation_metrics(evaluations),
        }
        line = f"train loss {totals.mean_loss:.5g}"
        line += "".join(f"; {key} {each.summary()}" for key, each in evaluations.items())
        line += self._forecast.clause(progress, chunks_in_epoch)
        log.info("epoch %g, step %d: %s", round(epoch, 2), progress.step, line)
        progress.has_interim = False  # from here on, finite weights are not good enough
        if not standing.fits and progress.best_gain >= CLEAR_GAIN and progress.step >= SETTLING_STEPS:
            raise Setback(f"training collapsed at step {progress.step}: {standing.flaw}")
        is_over = progress.epoch >= self.settings.epochs
        if standing.blown_up and progress.step >= (SETTLING_STEPS if is_over else FEWEST_STEPS):
            raise Setback(f"training diverged at step {progress.step}: {standing.flaw}")
        texts = [each for each in first.outputs.values() if isinstance(each, TextReport)] if first else []
        progress.ln_z = (texts[0].ln_z_mean, texts[0].ln_z_std) if texts else None
        progress.advice = ""
        if figure is None or progress.best is None or figure < progress.best:
            progress.best = figure
            progress.best_step = progress.step
            progress.best_gain, progress.best_flaw = standing.gain, standing.flaw
            self._save(self.folder.best, training_state={})
        if self.ranks.leads:
            self.folder.write_metrics(progress.validations, metrics)
        self._add_scalars(_validation_scalars(metrics))
        progress.validations += 1
        self._clear_totals()
        if figure is not None and self._ends_round():
            self._judge_epoch(figure)
        has_nothing = progress.best_flaw and not standing.fits
        if has_nothing and progress.at_horizon(self.settings) and progress.step >= FEWEST_STEPS:
            self._end_unlearned(standing)
        self._tick(training=False)

    def _end_unlearned(self, standing: Standing) -> None:
        """Try again at a lower rate, unless that is unlikely to help."""
        progress = self.progress
        start = _first_weights(self.config, self.parameters.graph, progress) if self.ranks.leads else None
        if self.ranks.share(start and _have_hardly_moved(start, self.parameters.read())):
            progress.advice = "Its weights have hardly moved; raise the learning rate, or train longer"
        elif not progress.stopped and progress.epoch < self.settings.epochs:
            # Some models, such as those of CTC, learn nothing at first. This one can still go on.
            progress.advice = "Raise training.max_steps to go on, or lower the learning rate in a new folder"
        elif (standing.loss or 0) > (1 + LEAST_GAIN) * (progress.unlearned_loss or math.inf):
            progress.advice = "A lower rate did worse; check the data, or train longer in a new folder"
        else:
            progress.unlearned_loss = standing.loss
            raise Setback(f"training learned nothing in {progress.step} steps: {standing.flaw}")

    def _judge_epoch(self, figure: float) -> None:
        go_back = self.progress.judge_epoch(self.settings, figure)
        if self.settings.schedule.type == "newbob" and not self.progress.stale_epochs:
            self._fallback = self.parameters.read()
        if go_back:
            log.info("newbob: back to the weights of the best epoch, at half the rate")
            self.parameters.write(self._fallback)
            self._step.optimizer.reset()
            self.progress.ln_z = None

    def _save(self, path: Path, training_state: NestedArrays) -> None:
        values = self.parameters.read() if self.ranks.leads else {}
        spoiled = next((name for name, value in values.items() if not np.isfinite(value).all()), None)
        if spoiled := self.ranks.share(spoiled):
            raise Setback(f"training diverged: '{spoiled}' is not finite at step {self.progress.step}")
        if self.ranks.leads:
            progress = asdict(self.progress)
            save_checkpoint(
                Checkpoint(self.config, self.parameters.graph, values, progress, training_state), path
            )

    def _save_last(self) -> None:
        self._totals()  # a diverged run must not replace its last good checkpoint
        state = self._step.read_state()  # every rank takes part in this
        self._save(self.folder.last, {**state, "fallback": self._fallback})
        if self.ranks.size > 1:  # this also keeps a rank from ending the job while the leader writes
            self._undo_drift(state["optimizer"])
        self._tick(training=False)

    def _undo_drift(self, optimizer: NestedArrays) -> None:
        """Unlike processors may round the same update differently. All then go on from what was saved."""
        own = {"weights": self.parameters.read(), "optimizer": optimizer, "fallback": self._fallback}
        checksums = self.ranks.from_all((self.ranks.host, _checksum(own)))
        if not (hosts := sorted({host for host, checksum in checksums if checksum != checksums[0][1]})):
            return
        if not self._has_drifted:
            log.warning(
                "the ranks on %s round differently from rank 0, so they take its weights at each save",
                first_few(hosts),
            )
        self._has_drifted = True
        saved = self.ranks.share(own)
        self.parameters.write(saved["weights"])
        self._step.optimizer.write_state(saved["optimizer"])
        self._fallback = saved["fallback"]
