"""How far a run has come, and what that means for the learning rate and for stopping."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, final

from nnlm.config.run import Decay, Newbob, TrainingSettings
from nnlm.data.batching.source import Position

_WARMUP_STEPS = 100
RECOVERY_RATE = 0.25  # what each recovery multiplies the rate by


def scheduled_rate(
    settings: TrainingSettings, *, step: int, epochs_done: float, steps_an_epoch: int, halvings: int
) -> float:
    """The rate of the step that follows `step` finished ones."""
    schedule = settings.schedule
    rate = settings.optimizer.learning_rate * 0.5**halvings
    max_steps = settings.max_steps or math.inf
    if isinstance(schedule, Decay):
        rate *= _decay(schedule, share_done=max(step / max_steps, epochs_done / settings.epochs))
    warmup: float | None = schedule.warmup_steps
    if warmup is None:
        warmup = min(_WARMUP_STEPS, max_steps / 10, settings.epochs * steps_an_epoch / 10)
    return rate * min(1.0, (step + 1) / max(warmup, 1))


def _decay(schedule: Decay, share_done: float) -> float:
    left = min(1.0, (1 - share_done) / schedule.decay_fraction)
    height = left if schedule.type == "linear" else (1 - math.cos(math.pi * left)) / 2
    return schedule.final_scale + (1 - schedule.final_scale) * height


class Verdict(NamedTuple):
    """What newbob makes of an epoch."""

    stop: bool = False
    halve: bool = False
    go_back: bool = False  # to the weights of the best epoch


def newbob_verdict(schedule: Newbob, halvings: int, best_before: float, figure: float) -> Verdict:
    """The rate is halved after the first epoch that gains too little, and after every later one."""
    if halvings == schedule.halvings:
        return Verdict(stop=True)
    if not halvings and figure < best_before * (1 - schedule.min_improvement):
        return Verdict()
    return Verdict(halve=True, go_back=not halvings or figure >= best_before)


@final
@dataclass
class Progress:
    """A checkpoint saves these fields by name."""

    digests: dict[str, str] = field(default_factory=dict)  # of each corpus's content
    step: int = 0
    epoch: int = 0  # finished ones
    chunk: int = 0  # read in this epoch
    seconds: float = 0.0
    validations: int = 0  # the lines of metrics.jsonl
    seconds_since_validation: float = 0.0  # of training alone
    best: float | None = None
    best_step: int = 0
    # These go by whole epochs only, so that stopping at max_steps and going on does not disturb them.
    best_epoch_figure: float | None = None
    stale_epochs: int = 0
    halvings: int = 0
    stopped: str = ""  # why the run ended before its horizon
    recoveries: int = 0
    starting_loss: float | None = None  # on the sample of `LearningCheck`
    best_gain: float = 0.0  # over the priors
    best_flaw: str = ""  # why the best model is not a result
    unlearned_loss: float | None = None  # on the sample, at the end of an attempt that learned nothing
    advice: str = ""  # if the run has ended without fitting its training data
    has_interim: bool = False  # whether there has been a scheduled save since the last validation
    ln_z: tuple[float, float] | None = None  # mean and deviation, if these very weights were validated

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.chunk)

    def epochs_done(self, chunks_in_epoch: int) -> float:
        return self.epoch + self.chunk / chunks_in_epoch if self.chunk else self.epoch

    def at_horizon(self, settings: TrainingSettings) -> bool:
        return (
            bool(self.stopped)
            or self.epoch >= settings.epochs
            or self.step >= (settings.max_steps or math.inf)
        )

    def learning_rate(self, settings: TrainingSettings, chunks_in_epoch: int) -> float:
        """The rate of the next step."""
        return RECOVERY_RATE**self.recoveries * scheduled_rate(
            settings,
            step=self.step,
            epochs_done=self.epochs_done(chunks_in_epoch),
            steps_an_epoch=math.ceil(chunks_in_epoch / settings.chunks_a_step(chunks_in_epoch)),
            halvings=self.halvings,
        )

    def judge_epoch(self, settings: TrainingSettings, figure: float) -> bool:
        """Note an epoch's validation figure. Returns whether to go back to the best weights."""
        best_before = self.best_epoch_figure
        if best_before is None or figure < best_before:
            self.best_epoch_figure = figure
            self.stale_epochs = 0
        else:
            self.stale_epochs += 1
        if settings.patience and self.stale_epochs >= settings.patience:
            self.stopped = f"validation has not improved for {self.stale_epochs} epochs"
        if not isinstance(settings.schedule, Newbob) or best_before is None:
            return False
        verdict = newbob_verdict(settings.schedule, self.halvings, best_before, figure)
        if verdict.stop:
            self.stopped = f"newbob has halved the rate {self.halvings} times"
        if verdict.halve:
            self.halvings += 1
        return verdict.go_back
