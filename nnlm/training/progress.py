"""How far a run has come, and what that means for the learning rate and for stopping."""

import math
from dataclasses import dataclass, field
from typing import final

from nnlm.config.run import FEWEST_STEPS, Decay, Newbob, TrainingSettings

_WARMUP_STEPS = 100
RECOVERY_RATE = 0.25  # what each recovery multiplies the rate by


def _decay(schedule: Decay, share_done: float) -> float:
    left = min(1.0, (1 - share_done) / schedule.decay_fraction)
    height = left if schedule.type == "linear" else (1 - math.cos(math.pi * left)) / 2
    return schedule.final_scale + (1 - schedule.final_scale) * height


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
    validation_seconds: float | None = None  # that the latest one took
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

    def epochs_done(self, chunks_in_epoch: int) -> float:
        return self.epoch + self.chunk / chunks_in_epoch if self.chunk else self.epoch

    def at_horizon(self, settings: TrainingSettings) -> bool:
        return (
            bool(self.stopped)
            or self.epoch >= settings.epochs
            or self.step >= (settings.max_steps or math.inf)
        )

    def has_not_learned(self, settings: TrainingSettings) -> bool:
        """Whether a run that ends here has failed. A short one is only a trial."""
        return bool(self.best_flaw and settings.check_learning and self.step >= FEWEST_STEPS)

    def learning_rate(self, settings: TrainingSettings, chunks_in_epoch: int) -> float:
        """Return the rate of the next step."""
        schedule, max_steps = settings.schedule, settings.max_steps or math.inf
        rate = settings.optimizer.learning_rate * 0.5**self.halvings
        if isinstance(schedule, Decay):
            share_done = max(self.step / max_steps, self.epochs_done(chunks_in_epoch) / settings.epochs)
            rate *= _decay(schedule, share_done)
        warmup: float | None = schedule.warmup_steps
        if warmup is None:
            steps_an_epoch = math.ceil(chunks_in_epoch / settings.chunks_a_step(chunks_in_epoch))
            warmup = min(_WARMUP_STEPS, max_steps / 10, settings.epochs * steps_an_epoch / 10)
        rate *= min(1.0, (self.step + 1) / max(warmup, 1))
        return RECOVERY_RATE**self.recoveries * rate

    def judge_epoch(self, settings: TrainingSettings, figure: float) -> bool:
        """Note an epoch's validation figure, and return whether to go back to the best weights."""
        best_before = self.best_epoch_figure
        if best_before is None or figure < best_before:
            self.best_epoch_figure = figure
            self.stale_epochs = 0
        else:
            self.stale_epochs += 1
        if settings.patience and self.stale_epochs >= settings.patience:
            self.stopped = f"validation has not improved for {self.stale_epochs} epochs"
        if not isinstance(schedule := settings.schedule, Newbob) or best_before is None:
            return False
        # Newbob halves the rate after the first epoch that gains too little, and after every later one.
        if self.halvings == schedule.halvings:
            self.stopped = f"newbob has halved the rate {self.halvings} times"
            return False
        if not self.halvings and figure < best_before * (1 - schedule.min_improvement):
            return False
        self.halvings += 1
        return self.halvings == 1 or figure >= best_before
