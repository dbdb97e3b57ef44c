"""How many steps and how much time a run has left."""

import math
from typing import final

from nnlm.config.run import TrainingSettings
from nnlm.training.progress import Progress

_MEMORY_SECONDS = 60.0  # in which the weight of an earlier speed falls to 1/e


def duration(seconds: float) -> str:
    """As in 1:05:09, or 5:09 under an hour."""
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


def _epoch_ends(progress: Progress, settings: TrainingSettings, chunks_in_epoch: int) -> range:
    """The steps that will end epochs, if the later ones have as many chunks as this one."""
    chunks_a_step = settings.chunks_a_step(chunks_in_epoch)
    length = math.ceil(chunks_in_epoch / chunks_a_step)
    first = progress.step + math.ceil((chunks_in_epoch - progress.chunk) / chunks_a_step)
    return range(first, first + (settings.epochs - progress.epoch) * length, length)


def last_step(progress: Progress, settings: TrainingSettings, chunks_in_epoch: int) -> int:
    if progress.at_horizon(settings):
        return progress.step
    end = _epoch_ends(progress, settings, chunks_in_epoch)[-1]
    return min(end, settings.max_steps or end)


def validations_left(progress: Progress, settings: TrainingSettings, chunks_in_epoch: int) -> int:
    """Count those after this step: at the last step, at the ends of epochs, and by `validate_every`."""
    last, every = last_step(progress, settings, chunks_in_epoch), settings.validate_every
    first = -(progress.epoch + 1) % settings.validate_epochs
    ends = _epoch_ends(progress, settings, chunks_in_epoch)[first :: settings.validate_epochs]
    ends = range(ends.start, last, ends.step)
    if not every:
        return 1 + len(ends)
    period = every // math.gcd(every, ends.step)  # after so many ends, the two kinds coincide again
    coinciding = sum(len(ends[at::period]) for at, step in enumerate(ends[:period]) if step % every == 0)
    return 1 + len(ends) + (last - 1) // every - progress.step // every - coinciding


def _may_stop_early(settings: TrainingSettings) -> bool:
    return bool(settings.patience) or settings.schedule.type == "newbob"


def _steps(count: int) -> str:
    return f"{count:,} step{'s' * (count != 1)}"


def plan_summary(progress: Progress, settings: TrainingSettings, chunks_in_epoch: int) -> str:
    """The log's line on the length of the whole run."""
    last = last_step(progress, settings, chunks_in_epoch)
    is_exact = last in (settings.max_steps, progress.step) or progress.epoch + 1 == settings.epochs
    bound = "at most " if _may_stop_early(settings) else "" if is_exact else "about "
    per_epoch = _epoch_ends(progress, settings, chunks_in_epoch).step
    return f"{bound}{_steps(last)} in all, at {per_epoch:,} an epoch"


@final
class Forecast:
    """It times the steps of this process, with the saves between them, and favors the recent ones."""

    def __init__(self, settings: TrainingSettings) -> None:
        self._settings = settings
        self._steps = self._seconds = 0.0  # fading sums
        self.step, self._clock = 0, 0.0  # up to which the run has been timed

    def skip_to(self, progress: Progress) -> None:
        """Leave out the time since the last call, which was not spent on steps."""
        self.step, self._clock = progress.step, progress.seconds

    def add_steps(self, progress: Progress) -> None:
        seconds = progress.seconds - self._clock
        fading = math.exp(-seconds / _MEMORY_SECONDS)
        self._steps = fading * self._steps + progress.step - self.step
        self._seconds = fading * self._seconds + seconds
        self.skip_to(progress)

    def add_validation(self, progress: Progress) -> None:
        progress.validation_seconds = progress.seconds - self._clock
        self.skip_to(progress)

    def clause(self, progress: Progress, chunks_in_epoch: int, validates_now: bool = False) -> str:
        """The end of a log line, which is empty at the end of the run."""
        settings = self._settings
        if not (steps := last_step(progress, settings, chunks_in_epoch) - progress.step):
            return ""
        validations = validates_now + validations_left(progress, settings, chunks_in_epoch)
        seconds = steps * self._seconds / self._steps + validations * (progress.validation_seconds or 0)
        bound = "at most " * _may_stop_early(settings)
        untimed = ", plus validation" * (progress.validation_seconds is None)
        return f"; {bound}{_steps(steps)} and {duration(seconds)} left{untimed}"
