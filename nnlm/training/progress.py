"""How far a run has come, and what that means for the learning rate and for stopping."""

import math
from dataclasses import dataclass, field
from typing import final

from nnlm.config.run import Decay, Newbob, TrainingSettings


@final
@dataclass
class Progress:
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

    def at_horizon(self, settings: TrainingSettings) -> bool:
        return (
            bool(self.stopped)
            or self.epoch >= settings.epochs
            or self.step >= (settings.max_steps or math.inf)
        )

    def learning_rate(self, settings: TrainingSettings, chunks_in_epoch: int) -> float:
        """The rate of the next step."""
        schedule, horizon = settings.schedule, settings.max_steps or math.inf
        rate, warmup = (
            settings.optimizer.learning_rate * 0.5**self.halvings,
            float(schedule.warmup_steps or 0),
        )
        if isinstance(schedule, Decay):
            if schedule.warmup_steps is None:
                per_step = settings.chunks_a_step(chunks_in_epoch)
                warmup = min(100, horizon / 10, settings.epochs * math.ceil(chunks_in_epoch / per_step) / 10)
            done = max(self.step / horizon, (self.epoch + self.chunk / chunks_in_epoch) / settings.epochs)
            left = min(1.0, (1 - done) / schedule.decay_fraction)
            height = left if schedule.type == "linear" else (1 - math.cos(math.pi * left)) / 2
            rate *= schedule.final_scale + (1 - schedule.final_scale) * height
        return rate * min(1.0, (self.step + 1) / max(warmup, 1))

    def judge_epoch(self, settings: TrainingSettings, figure: float) -> bool:
        """Note an epoch's validation figure. Returns whether to go back to the best weights."""
        previous, schedule = self.best_epoch_figure, settings.schedule
        improved = previous is None or figure < previous
        self.stale_epochs = 0 if improved else self.stale_epochs + 1
        self.best_epoch_figure = figure if improved else previous
        if settings.patience and self.stale_epochs >= settings.patience:
            self.stopped = f"validation has not improved for {self.stale_epochs} epochs"
        if not isinstance(schedule, Newbob) or previous is None:
            return False
        if self.halvings == schedule.halvings:
            self.stopped = f"newbob has halved the rate {self.halvings} times"
        elif self.halvings or figure >= previous * (1 - schedule.min_improvement):
            self.halvings += 1
            return self.halvings == 1 or not improved
        return False
