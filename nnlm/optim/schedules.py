"""How the learning rate changes over a run."""

import math
from typing import NamedTuple

from nnlm.config.run import Decay, Newbob, TrainingSettings

_WARMUP_STEPS = 100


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
