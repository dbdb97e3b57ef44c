"""The training loop: steps, log lines, validation and checkpoints."""

import gc
import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, final

import numpy as np
from pydantic import TypeAdapter

from nnlm.backend.codes import Status
from nnlm.config.run import Config
from nnlm.data.batching.aligned import AlignedExamples
from nnlm.data.batching.source import ChunkSource, ReadAhead
from nnlm.errors import InputError, Interrupted, RunError
from nnlm.metrics.reports import Evaluation, TextReport
from nnlm.network.checkpoint import Checkpoint, Tree, load_checkpoint, save_checkpoint
from nnlm.network.parameters import Parameters
from nnlm.progress import ProgressBar
from nnlm.signals import deferred_signals
from nnlm.training.adapt import starting_values
from nnlm.training.folder import RunFolder
from nnlm.training.learning import CLEAR_GAIN, FEWEST_STEPS, SETTLING_STEPS, LearningCheck, Standing
from nnlm.training.log import RunLogger
from nnlm.training.memory import planned_evaluator
from nnlm.training.progress import RECOVERY_RATE, Progress
from nnlm.training.source_model import load_source
from nnlm.training.step import TrainingStep

log = RunLogger(logging.getLogger(__name__))


def _due(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0


def _which(key: str) -> str:
    return "" if key == "valid" else f" (data.{key})"


def _figures(evaluation: Evaluation) -> dict[str, Any]:
    return {name: value for name, value in evaluation.plain().items() if isinstance(value, float | dict)}


class _Totals(NamedTuple):
    """Of a stretch of training."""

    loss: float = 0.0
    targets: float = 0.0
    seconds: float = 0.0

    def since(self, earlier: "_Totals") -> "_Totals":
        return _Totals(
            self.loss - earlier.loss, self.targets - earlier.targets, self.seconds - earlier.seconds
        )

    @property
    def mean_loss(self) -> float:
        return self.loss / max(self.targets, 1)

    @property
    def speed(self) -> float:
        return self.targets / self.seconds


class _Validation(NamedTuple):
    """Empty if there is no validation data."""

    figure: float | None = None  # the one that is minimized
    metrics: Mapping[str, Any] = {}
    line: str = ""  # for the log
    ln_z: tuple[float, float] | None = None
    standing: Standing = Standing()


class _Setback(Exception):
    """A divergence or a collapse. All ranks raise it at the same step."""


@final
class Trainer:
    """Takes a run from `progress` to its horizon. Only the leading rank is given validation data."""

    def __init__(
        self,
        config: Config,
        parameters: Parameters,
        source: ChunkSource,
        progress: Progress,
        *,
        labels: int | None,  # in the longest transcript
        valid: Mapping[str, AlignedExamples],  # by their keys in `data`; the first steers the run
        judged_on: AlignedExamples | None,  # training data, for the check that it learns
    ) -> None:
        self.config = config
        self.settings = settings = config.training
        self.parameters = parameters
        self.source = source
        self.progress = progress
        self.ranks = parameters.ops.device.ranks
        self.folder = RunFolder(config.output)
        self._new_step = partial(TrainingStep, parameters, settings, source.frames, labels)
        self._step = self._new_step()
        self._evaluators = {
            key: planned_evaluator(parameters, each, settings, key) for key, each in valid.items()
        }
        self._check = None
        if judged_on and settings.check_learning:
            steering = next(iter(self._evaluators.values()), None)
            self._check = LearningCheck(parameters, judged_on, steering, settings)
        self._fallback: Tree = {}  # the weights of the best epoch, which newbob goes back to
        self._rate = 0.0
        self._clock = 0.0
        self._logged = _Totals()  # at the last log line

    def resume(self, last: Checkpoint) -> None:
        chunks_in_epoch = self.source.count(self.progress.epoch)
        if not 0 <= self.progress.chunk < chunks_in_epoch:
            raise ValueError(f"its epoch has no chunk {self.progress.chunk}")
        self.parameters.write(last.parameters)
        self._step.write_state(last.training)
        self._rate = self.progress.learning_rate(last.config.training, chunks_in_epoch)
        self._fallback = last.training["fallback"]

    def run(self) -> None:
        self._clock = time.perf_counter()
        if self._check and not self.progress.step:
            self.progress.starting_loss = self._check.sample_loss()
            self._tick(training=False)
        with deferred_signals() as received_signal:
            while cause := self._try_to_finish(received_signal):
                self._recover(cause)

    def _try_to_finish(self, received_signal: Callable[[], int]) -> str | None:
        """Returns the cause of a setback, if there is one."""
        try:
            with ReadAhead(self.source, self.progress.position, self.settings.epochs) as chunks:
                if self.progress.at_horizon(self.settings):  # which was lowered, between two validations
                    self._between_steps(self.source.count(self.progress.epoch), received_signal)
                while not self.progress.at_horizon(self.settings):
                    self._run_epoch(chunks, received_signal)
        except _Setback as setback:
            return str(setback)
        return None

    def _recover(self, cause: str) -> None:
        """Go back to the best model, or to the start if that had not learned, with a new optimizer.

        Neither depends on when the run was saved or stopped, so a resumed run recovers in the same way.
        """
        failed = self.progress
        has_good_model = failed.validations > 0 and not failed.best_flaw
        if failed.recoveries >= self.settings.recoveries:
            raise self._failure(cause, has_good_model)
        if has_good_model:
            best = load_checkpoint(self.folder.best)
            weights, progress = best.parameters, TypeAdapter(Progress).validate_python(best.progress)
            progress.validations += 1  # it was saved before its own was counted
        else:
            source = self.config.init_from
            if source and not source.exists():
                raise RunError(f"{cause}; to start again at a lower rate, it needs init_from, {source}")
            weights = dict(starting_values(self.config, self.parameters.graph, load_source(self.config)))
            progress = Progress(starting_loss=failed.starting_loss)
        self.progress = progress = replace(
            progress, digests=failed.digests, seconds=failed.seconds, recoveries=failed.recoveries + 1
        )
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
        self._fallback = weights if self.settings.schedule.type == "newbob" else {}
        self._clear_totals()
        if progress.best is not None and self._ends_round():
            self._judge_epoch(progress.best)
        self._save_last()
        if self.ranks.leads:
            self.folder.write_metrics(progress.validations)

    def _failure(self, cause: str, has_good_model: bool) -> RunError:
        progress = self.progress
        if progress.recoveries:
            cause += f", even at 1/{RECOVERY_RATE**-progress.recoveries:.0f} of the rate"
        if has_good_model:
            cause += f"; {self.folder.best} has the last good weights, of step {progress.best_step}"
        return RunError(f"{cause}. Check the data, the learning rate and the run's length, in a new folder")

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
                    self._log_step()
                self._between_steps(chunks_in_epoch, received_signal)
                if progress.chunk == 0 or progress.at_horizon(self.settings):
                    return

    def _take_step(self, chunks: ReadAhead, chunks_in_epoch: int, count_chunk: Callable[[], object]) -> None:
        """One update, from as many chunks as `accumulate` says and the epoch has left."""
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
        validating = (
            self._ends_round()
            or progress.at_horizon(settings)
            or _due(progress.step, settings.validate_every)
        )
        if validating:
            self._validate(progress.epochs_done(chunks_in_epoch))
        signal = self.ranks.largest(received_signal())
        if validating or signal or _due(progress.step, settings.checkpoint_every):
            self._save_last()
        if signal:
            raise Interrupted(signal, f"saved at step {progress.step}; the same command resumes")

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
        """Since the last validation. Waits for the device, and fails if a step has."""
        status = self.parameters.ops.read(self._step.optimizer.status)
        self._tick(training=True)
        if status[Status.FAILED_AT]:
            step = int(status[Status.FAILED_AT])
            raise _Setback(f"training diverged: the loss or gradient was not finite at step {step}")
        return _Totals(
            status[Status.TOTAL_LOSS], status[Status.TOTAL_COUNT], self.progress.seconds_since_validation
        )

    def _clear_totals(self) -> None:
        self.parameters.ops.clear(self._step.optimizer.status[Status.TOTAL_LOSS : Status.TOTAL_COUNT + 1])
        self.progress.seconds_since_validation = 0.0
        self._logged = _Totals()

    def _log_step(self) -> None:
        totals = self._totals()
        recent = totals.since(self._logged)
        self._logged = totals
        line = f"loss {recent.mean_loss:.5g}, rate {self._rate:.3g}, {recent.speed:,.0f} tokens/s"
        log.info("step %d: %s", self.progress.step, line)

    def _evaluation(self, key: str) -> Evaluation:
        whole = self._evaluators[key].evaluate()
        evaluation = whole.masks.get("valid", whole)
        if evaluation.headline.value is None:
            raise InputError(
                f"the validation data{_which(key)} has no target that counts; check its masks and targets"
            )
        return evaluation

    def _standing(self, validation: Evaluation | None) -> Standing:
        if not self._check:
            return Standing()
        return self._check.judge(validation, self.progress.starting_loss, self._has_clearly_learned())

    def _has_clearly_learned(self) -> bool:
        return self.progress.best_gain >= CLEAR_GAIN

    def _evaluate(self) -> _Validation:
        if not self._evaluators:
            return _Validation(standing=self._standing(None))
        evaluations = {key: self._evaluation(key) for key in self._evaluators}
        for key, each in evaluations.items():
            if not math.isfinite(each.headline.value or 0):
                flaw = f"the validation {each.headline.name}{_which(key)} is {each.headline.value}"
                return _Validation(math.nan, standing=Standing(flaw))
        first = next(iter(evaluations.values()))
        metrics = {f"valid_{name}": value for name, value in _figures(first).items()}
        if "valid" not in evaluations:  # so the sets have names
            metrics["valid"] = {
                key.removeprefix("valid."): _figures(each) for key, each in evaluations.items()
            }
        line = "".join(f"; {key} {each.summary()}" for key, each in evaluations.items())
        texts = (each for each in first.outputs.values() if isinstance(each, TextReport))
        ln_z = next(((each.ln_z_mean, each.ln_z_std) for each in texts), None)
        return _Validation(first.headline.value, metrics, line, ln_z, self._standing(first))

    def _validate(self, epoch: float) -> None:
        progress = self.progress
        totals = self._totals()
        validation = self.ranks.share(self._evaluate())
        figure, standing = validation.figure, validation.standing
        self._tick(training=False)
        if figure is not None and math.isnan(figure):
            raise _Setback(f"training diverged: {standing.flaw} at step {progress.step}")
        metrics = {
            "epoch": round(epoch, 4),
            "step": progress.step,
            "seconds": round(progress.seconds, 3),
            "learning_rate": self._rate,
            "train_loss": totals.mean_loss,
            "tokens_per_second": round(totals.speed, 1),
            **validation.metrics,
        }
        line = f"train loss {totals.mean_loss:.5g}{validation.line}"
        log.info("epoch %g, step %d: %s", round(epoch, 2), progress.step, line)
        if not standing.fits and self._has_clearly_learned():
            raise _Setback(f"training collapsed at step {progress.step}: {standing.flaw}")
        is_over = progress.epoch >= self.settings.epochs
        if standing.blown_up and progress.step >= (SETTLING_STEPS if is_over else FEWEST_STEPS):
            raise _Setback(f"training diverged at step {progress.step}: {standing.flaw}")
        progress.ln_z = validation.ln_z
        if figure is None or progress.best is None or figure < progress.best:
            progress.best = figure
            progress.best_step = progress.step
            progress.best_gain, progress.best_flaw = standing.gain, standing.flaw
            self._save(self.folder.best, training_state={})
        if self.ranks.leads:
            self.folder.write_metrics(progress.validations, metrics)
        progress.validations += 1
        self._clear_totals()
        if figure is not None and self._ends_round():
            self._judge_epoch(figure)
        has_nothing = progress.best_flaw and not standing.fits
        if has_nothing and progress.at_horizon(self.settings) and progress.step >= FEWEST_STEPS:
            raise _Setback(f"training learned nothing in {progress.step} steps: {standing.flaw}")
        self._tick(training=False)

    def _judge_epoch(self, figure: float) -> None:
        go_back = self.progress.judge_epoch(self.settings, figure)
        if self.settings.schedule.type == "newbob" and not self.progress.stale_epochs:
            self._fallback = self.parameters.read()
        if go_back:
            log.info("newbob: back to the weights of the best epoch, at half the rate")
            self.parameters.write(self._fallback)
            self._step.optimizer.reset()
            self.progress.ln_z = None

    def _save(self, path: Path, training_state: Tree) -> None:
        values = self.parameters.read() if self.ranks.leads else {}
        spoiled = next((name for name, value in values.items() if not np.isfinite(value).all()), None)
        if spoiled := self.ranks.share(spoiled):
            raise _Setback(f"training diverged: '{spoiled}' is not finite at step {self.progress.step}")
        if self.ranks.leads:
            progress = asdict(self.progress)
            save_checkpoint(
                Checkpoint(self.config, self.parameters.graph, values, progress, training_state), path
            )

    def _save_last(self) -> None:
        self._totals()  # a diverged run must not replace its last good checkpoint
        state = self._step.read_state()  # every rank takes part in this
        self._save(self.folder.last, {**state, "fallback": self._fallback})
        self.ranks.share(None)  # so that no rank ends, and with it the job, while the leader writes
        self._tick(training=False)
