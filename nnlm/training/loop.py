"""The training loop: steps, log lines, validation and checkpoints."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import final

import numpy as np
from tqdm import tqdm

from nnlm.backend.codes import Status
from nnlm.backend.device import HostArray
from nnlm.config.run import Config
from nnlm.data.batching.aligned import AlignedExamples, longest_transcript
from nnlm.errors import InputError, Interrupted, RunError
from nnlm.metrics.evaluate import Evaluator
from nnlm.metrics.figures import headline, summary
from nnlm.network.checkpoint import Checkpoint, Tree, save_checkpoint
from nnlm.network.parameters import Parameters
from nnlm.training.folder import RunFolder
from nnlm.training.progress import Progress
from nnlm.training.signals import deferred_signals
from nnlm.training.step import TrainingStep, training_chunker

log = logging.getLogger(__name__)


def _due(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0


@final
class Trainer:
    def __init__(
        self,
        config: Config,
        parameters: Parameters,
        examples: Mapping[str, AlignedExamples],
        progress: Progress,
    ) -> None:
        self.config, self.parameters, self.progress = config, parameters, progress
        self.settings = settings = config.training
        self.ranks = parameters.ops.device.ranks
        self.folder = RunFolder(config.output)
        self.chunker = training_chunker(
            parameters.graph, examples["train"], settings, self.ranks.lanes(settings.batch_size)
        )
        self.stepper = TrainingStep(
            parameters, settings, self.chunker.frames, longest_transcript(examples["train"])
        )
        self._valid = examples.get("valid")
        self._evaluator = (
            Evaluator(parameters, settings.mode, min(16, self._valid.corpus.sequences))
            if self._valid
            else None
        )
        self._fallback: Tree = {}  # the weights of the best epoch, which newbob goes back to
        self._rate = 0.0
        self._clock = 0.0
        self._logged = np.zeros(3)  # loss, count and seconds since the last validation, at the last log line

    def resume(self, last: Checkpoint) -> None:
        if not 0 <= self.progress.chunk < self.chunker.count(self.progress.epoch):
            raise ValueError(f"its epoch has no chunk {self.progress.chunk}")
        self.parameters.write(last.parameters)
        self.stepper.write_state(last.training)
        self._fallback = last.training["fallback"]

    def run(self) -> None:
        self._clock = time.perf_counter()
        with deferred_signals() as received:
            while not self.progress.at_horizon(self.settings):
                self._run_epoch(received)

    def _run_epoch(self, received: Callable[[], int]) -> None:
        progress, settings = self.progress, self.settings
        chunks, label = self.chunker.count(progress.epoch), f"epoch {progress.epoch + 1}"
        chunks_a_step = settings.chunks_a_step(chunks)
        with tqdm(
            desc=label,
            total=chunks,
            initial=progress.chunk,
            unit="chunk",
            disable=None if self.ranks.leads else True,
            leave=False,
        ) as bar:
            for chunk in self.chunker.epoch(progress.epoch, progress.chunk):
                if progress.chunk % chunks_a_step == 0:
                    self._rate = progress.learning_rate(settings, chunks)
                progress.chunk += 1
                bar.update()
                if progress.chunk % chunks_a_step and progress.chunk < chunks:
                    self.stepper.accumulate(chunk, progress.step)
                    continue
                self.stepper.step(chunk, progress.step, self._rate)
                progress.step += 1
                if progress.chunk == chunks:
                    progress.epoch, progress.chunk = progress.epoch + 1, 0
                if _due(progress.step, settings.log_every):
                    self._log_step()
                validating = self._ends_round() or progress.at_horizon(settings)
                validating |= _due(progress.step, settings.validate_every)
                if validating:
                    self._validate(
                        progress.epoch + progress.chunk / chunks if progress.chunk else progress.epoch
                    )
                signal = self.ranks.largest(received())
                if validating or signal or _due(progress.step, settings.checkpoint_every):
                    self._save_last()
                if signal:
                    raise Interrupted(signal, f"saved at step {progress.step}; the same command resumes")
                if progress.at_horizon(settings):
                    return

    def _ends_round(self) -> bool:
        """Whether this is a validation that newbob and patience go by."""
        return not self.progress.chunk and _due(self.progress.epoch, self.settings.validate_epochs)

    def _tick(self, training: bool) -> None:
        now = time.perf_counter()
        self.progress.seconds += now - self._clock
        self.progress.seconds_since_validation += (now - self._clock) * training
        self._clock = now

    def _diverged(self, cause: str) -> RunError:
        kept = (
            f"{self.folder.last} is the last good checkpoint"
            if self.folder.last.exists()
            else "nothing was saved"
        )
        return RunError(
            f"training diverged: {cause}; {kept}. Lower the learning rate or clip harder, in a new folder"
        )

    def _totals(self) -> HostArray:
        """Wait for the device. Returns the loss, targets and seconds since the last validation."""
        status = self.parameters.ops.read(self.stepper.optimizer.status)
        self._tick(training=True)
        if status[Status.FAILED_AT]:
            raise self._diverged(
                f"the loss or gradient was not finite at step {int(status[Status.FAILED_AT])}"
            )
        return np.array(
            [status[Status.TOTAL_LOSS], status[Status.TOTAL_COUNT], self.progress.seconds_since_validation]
        )

    def _log_step(self) -> None:
        totals = self._totals()
        loss, count, seconds = totals - self._logged
        self._logged = totals
        line = f"loss {loss / max(count, 1):.5g}, rate {self._rate:.3g}, {count / seconds:,.0f} tokens/s"
        log.info("step %d: %s", self.progress.step, line)

    def _validate(self, epoch: float) -> None:
        progress = self.progress
        loss, count, seconds = self._totals()
        figures, figure, line = {}, None, ""
        if self._evaluator and self._valid:
            report = self._evaluator.evaluate(self._valid)
            report = report.get("valid", report)
            figure, line = report[headline(report)], f"; valid {summary(report)}"
            if figure is None:
                raise InputError("the validation data has no target that counts; check its masks and targets")
            if not math.isfinite(figure):
                raise self._diverged(f"the validation {headline(report)} is {figure} at step {progress.step}")
            figures = {
                f"valid_{name}": value for name, value in report.items() if isinstance(value, float | dict)
            }
        figure = self.ranks.share(figure)
        self._tick(training=False)
        metrics = {
            "epoch": round(epoch, 4),
            "step": progress.step,
            "seconds": round(progress.seconds, 3),
            "learning_rate": self._rate,
            "train_loss": loss / max(count, 1),
            "tokens_per_second": round(count / seconds, 1),
        }
        log.info(
            "epoch %g, step %d: train loss %.5g%s",
            round(epoch, 2),
            progress.step,
            metrics["train_loss"],
            line,
        )
        if figure is None or progress.best is None or figure < progress.best:
            progress.best, progress.best_step = figure, progress.step
            self._save(self.folder.best)
        if self.ranks.leads:
            self.folder.write_metrics(progress.validations, metrics | figures)
        progress.validations += 1
        progress.seconds_since_validation, self._logged = 0.0, np.zeros(3)
        self.parameters.ops.clear(self.stepper.optimizer.status[Status.TOTAL_LOSS : Status.TOTAL_COUNT + 1])
        if figure is not None and self._ends_round():
            self._judge_epoch(figure)
        self._tick(training=False)

    def _judge_epoch(self, figure: float) -> None:
        go_back = self.progress.judge_epoch(self.settings, figure)
        if self.settings.schedule.type == "newbob" and not self.progress.stale_epochs:
            self._fallback = self.parameters.read()
        if go_back:
            log.info("newbob: back to the weights of the best epoch, at half the rate")
            self.parameters.write(self._fallback)
            self.stepper.optimizer.reset()

    def _save(self, path: Path, training: bool = False) -> None:
        state = (
            {**self.stepper.read_state(), "fallback": self._fallback} if training else {}
        )  # from all ranks
        if not self.ranks.leads:
            return
        values = self.parameters.read()
        for name, value in values.items():
            if not np.isfinite(value).all():
                raise self._diverged(f"'{name}' is not finite at step {self.progress.step}")
        save_checkpoint(
            Checkpoint(self.config, self.parameters.graph, values, asdict(self.progress), state), path
        )

    def _save_last(self) -> None:
        self._totals()
        self._save(self.folder.last, training=True)
        self.ranks.share(None)  # so that no rank ends, and with it the job, while the leader writes
        self._tick(training=False)
