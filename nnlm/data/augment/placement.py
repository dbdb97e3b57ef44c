"""Short clips in surroundings. On bare clips, a detector learns to fire where a sequence starts or ends."""

from collections.abc import Sequence
from typing import final

import numpy as np

from nnlm.data.augment.channel import Waveform
from nnlm.data.augment.effects import USUAL_SPEECH, amplitude, at_rms, rms, stretch_of
from nnlm.data.augment.settings import Placement
from nnlm.data.batching.aligned import AlignedExamples
from nnlm.data.batching.lanes import Indices
from nnlm.data.batching.mixture import Stretches
from nnlm.data.batching.negatives import Labels, wholly_trained
from nnlm.data.corpus.reader import Waveforms

TAIL = 0.3  # seconds after its clip in which a keyword may still be found
_LONGEST_GAP = 0.3  # seconds between a clip and other speech
_FADE = 0.005  # seconds
_SPEECH_DECIBELS = (-10.0, 3.0)  # of other speech, against the clip


def drawn_margins(
    settings: Placement, labels: Labels, frames: Indices, random: np.random.Generator
) -> Indices:
    """[clips, 2]: the frames before and after clips of these lengths. Long ones get none."""
    least, most = np.transpose([list(map(labels.frames, each)) for each in (settings.before, settings.after)])
    is_short = (frames > 0) & (frames <= labels.frames(settings.longest))
    return np.asarray(random.integers(least, most, (len(frames), 2), endpoint=True) * is_short[:, None])


@final
class Placer:
    """It takes the other speech from the training corpora's negatives. Each second of those is as likely."""

    def __init__(
        self,
        settings: Placement,
        labels: Labels,
        parts: Sequence[AlignedExamples],
        audio: Sequence[Waveforms],
        rate: int,
    ) -> None:
        self._settings, self._labels, self._audio, self._rate = settings, labels, audio, rate
        self._firsts = np.cumsum([0, *(len(each.lengths) for each in audio)])  # of each part's recordings
        self._frames = np.concatenate([np.diff(part.offsets) for part in parts])
        self._is_negative = np.concatenate([labels.negatives(part) for part in parts])
        usable = self._is_negative & np.concatenate([wholly_trained(part) for part in parts])
        self._ends = np.cumsum(np.concatenate([each.lengths for each in audio]) * usable)

    def arrange(self, uses: Stretches, random: np.random.Generator) -> tuple[Stretches, Indices]:
        """Return an epoch's sequences, and their margins.

        If few short clips are negatives, bits of long ones are added, or a join would tell of a keyword.
        """
        recording = self._firsts[uses.part] + uses.sequence
        is_negative, frames = self._is_negative[recording], uses.frames
        is_short = self._frames[recording] <= self._labels.frames(self._settings.longest)
        marked, long = frames[is_short & ~is_negative], np.flatnonzero(~is_short & is_negative)
        count = max(0, len(marked) - int(np.sum(is_short & is_negative))) if frames[long].any() else 0
        placed = frames * (is_short & (frames == self._frames[recording]))
        if count:
            origin = random.choice(long, count, p=frames[long] / frames[long].sum())
            bits = np.minimum(random.choice(marked, count), frames[origin])
            first = uses.first[origin] + random.integers(frames[origin] - bits + 1)
            rows = np.append(np.arange(len(frames)), origin)
            columns = (
                uses.part[rows],
                uses.sequence[rows],
                np.append(uses.first, first),
                np.append(frames, bits),
            )
            # Batches are made of neighbours, so each bit goes beside a marked clip.
            beside = random.choice(np.flatnonzero(is_short & ~is_negative), count, replace=False)
            order = np.argsort(np.append(np.arange(len(frames)), beside), kind="stable")
            uses = Stretches(uses.parts, *(each[order] for each in columns))
            placed = np.append(placed, bits)[order]
        return uses, drawn_margins(self._settings, self._labels, placed, random)

    def widest_margins(self, frames: Indices) -> Indices:
        settings, labels = self._settings, self._labels
        most = [labels.frames(settings.before[1]), labels.frames(settings.after[1])]
        return np.outer(frames <= labels.frames(settings.longest), most)

    def surrounded(self, clip: Waveform, before: int, after: int, random: np.random.Generator) -> Waveform:
        """Add so many samples of a pause or of other speech at each side."""
        level, sides = rms(clip) or USUAL_SPEECH, []
        for samples in before, after:
            gap = min(samples, int(random.uniform(0, _LONGEST_GAP) * self._rate))
            if gap < samples and self._ends[-1] and random.random() < self._settings.speech:
                speech = self._faded(self._other_speech(samples - gap, random))
                speech = at_rms(speech, level * amplitude(random.uniform(*_SPEECH_DECIBELS)))
            else:
                speech = np.zeros(samples - gap, np.float32)
            sides += [speech, np.zeros(gap, np.float32)]
        return np.concatenate([*sides[:2], self._faded(clip), *sides[:1:-1]])

    def _other_speech(self, samples: int, random: np.random.Generator) -> Waveform:
        recording = int(np.searchsorted(self._ends, random.integers(self._ends[-1]), side="right"))
        part = int(np.searchsorted(self._firsts, recording, side="right")) - 1
        return stretch_of(self._audio[part], recording - int(self._firsts[part]), samples, random)

    def _faded(self, signal: Waveform) -> Waveform:
        """Fade both ends in place, so that they do not click."""
        ramp = np.linspace(0, 1, min(len(signal), round(_FADE * self._rate)), dtype=np.float32)
        signal[: len(ramp)] *= ramp
        signal[len(signal) - len(ramp) :] *= ramp[::-1]
        return signal
