"""From a corpus's samples to augmented features, a scene at a time."""

from collections.abc import Mapping
from typing import Any, NamedTuple, final

import numpy as np
from numpy.typing import NDArray

from nnlm.data.augment.effects import Effects, Signal
from nnlm.data.augment.settings import Augment
from nnlm.data.corpus.waveforms import Waveforms
from nnlm.data.speech.frontend import Filterbank
from nnlm.errors import import_extra

OWN_SPEED = 100  # speeds are in hundredths, so a hundred new samples take a whole number of old ones
_MARGIN = 4 * OWN_SPEED  # samples beyond a scene, in which the resampler settles


class Playback(NamedTuple):
    """A recording, and the speed at which it is played."""

    waveforms: Waveforms
    recording: int
    speed: int


def at_speed(count: Any, speed: Any) -> Any:
    """How many samples or frames so many become. Of numbers or arrays."""
    return count * OWN_SPEED // speed


@final
class Renderer:
    """A scene is a run of a clip's frames with one room, one noise and one gain."""

    def __init__(self, settings: Augment, sounds: Mapping[str, Waveforms], filterbank: Filterbank) -> None:
        self.filterbank = filterbank
        self._effects = Effects(settings, sounds, filterbank.rate)
        self._soxr = import_extra("soxr", "speech")

    def render(self, clip: Playback, frames: range, random: np.random.Generator) -> NDArray[np.float32]:
        bank = self.filterbank
        first, stop = bank.first_sample(frames.start), bank.first_sample(frames.stop - 1) + bank.length
        total = at_speed(int(clip.waveforms.lengths[clip.recording]), clip.speed)
        begin, end = max(0, first - _MARGIN) // OWN_SPEED * OWN_SPEED, min(stop + _MARGIN, total)
        signal = bank.frontend.in_steps(self._effects.apply(self._played(clip, begin, end), random))
        if dither := bank.frontend.dither:
            signal = signal + dither * random.standard_normal(len(signal), np.float32)
        if first < 0 or stop > total:  # without snip_edges
            before = max(0, -first)
            signal, begin = np.pad(signal, (before, max(0, stop - total)), "symmetric"), begin - before
        return bank.features(signal[first - begin : stop - begin])

    def _played(self, clip: Playback, begin: int, end: int) -> Signal:
        """`begin` and `end` count the samples at the clip's speed."""
        first, stop = begin * clip.speed // OWN_SPEED, -(-end * clip.speed // OWN_SPEED)
        signal = clip.waveforms.read(clip.recording, first, stop)
        if clip.speed != OWN_SPEED:
            signal = self._soxr.resample(signal, clip.speed, OWN_SPEED)
        return signal[: end - begin]
