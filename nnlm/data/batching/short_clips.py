"""Surroundings for clips that are cut close to their keywords.

On the bare clips, a spotter learns to fire where a sequence starts or ends, and in a stream it never fires.
These are made of features, so they need no audio. `data.augment.placement` makes better ones of samples.
"""

from typing import Any, NamedTuple, final

import numpy as np
from numpy.typing import NDArray

from nnlm.data.batching.examples import Examples
from nnlm.data.batching.lanes import Indices, padded_length
from nnlm.data.corpus.schema import FEATURES, StreamSpec

_DRAWS = 5  # keeps them apart from the chunker's, the mixture's and the augmentation's
_QUIET_FRAMES = 3  # of a clip, from which a pause is made
_MOST_DAMPING = 6.0  # of a pause, in natural logarithms of power: 26 dB


class ShortClips(NamedTuple):
    target: str  # the stream of labels
    none: int  # the label of a clip without a keyword
    lengths: Indices  # of the keywords' clips, in the model's frames
    earliest: int
    features: StreamSpec
    is_encoded: bool = False  # an encoder's frames have no level, and cannot be played backward

    @property
    def typical(self) -> int:
        return int(np.median(self.lengths))

    @property
    def longest(self) -> int:
        """Longer clips stay as they are."""
        return 2 * self.typical

    @property
    def margins(self) -> tuple[int, int]:
        """The most frames before a clip, and after it."""
        return max(self.earliest, 3 * self.typical), 3 * self.typical

    def drawn_lengths(self, lengths: Indices, random: np.random.Generator) -> Indices:
        """Draw lengths like those of surrounded clips, but too great to be surrounded themselves."""
        return random.integers(self.longest * 5 // 4, 5 * self.typical, len(lengths), endpoint=True)

    @property
    def longest_surrounded(self) -> int:
        return padded_length(self.longest + sum(self.margins))


@final
class Surrounded:
    """Examples in which each short clip has a pause, or itself in reverse, before and after it.

    With a `seed`, as in training, either side may also be missing. Pieces of long clips are then added and
    treated alike, so that neither the length of a sequence nor a cut in it tells of a keyword.
    """

    def __init__(self, source: Examples, clips: ShortClips, seed: tuple[int, int] | None) -> None:
        self._source, self._clips, self._seed = source, clips, [*(seed or (0, 0)), _DRAWS]
        random, lengths = np.random.default_rng(self._seed), np.diff(source.offsets)
        is_long, self._whole_clips = lengths > clips.longest, len(lengths)
        self._is_training = seed is not None
        self._origins, self._firsts = np.arange(len(lengths)), np.zeros_like(lengths)
        if seed and is_long.any():
            shares = lengths * is_long / lengths[is_long].sum()
            origins = random.choice(len(lengths), np.count_nonzero(~is_long), p=shares)
            pieces = np.minimum(random.choice(clips.lengths, len(origins)), clips.longest)
            self._origins = np.append(self._origins, origins)
            self._firsts = np.append(self._firsts, random.integers(lengths[origins] - pieces + 1))
            lengths = np.append(lengths, pieces)
        self._lengths, self._is_short = lengths, (lengths > 0) & (lengths <= clips.longest)
        margins = np.tile(clips.margins, (len(lengths), 1))
        if seed:
            margins = random.integers(margins + 1) * (random.random(margins.shape) > 1 / 3)
        self._margins = margins * self._is_short[:, None]
        self.offsets: Indices = np.append(0, np.cumsum(lengths + self._margins.sum(axis=1)))

    def fetch(self, sequence: Indices, frame: Indices) -> dict[str, NDArray[Any]]:
        # 1. Read the frames of long clips, and after them each short clip whole.
        is_short = self._is_short[sequence]
        short, which = np.unique(sequence[is_short], return_inverse=True)
        lengths, long_rows = self._lengths[short], np.count_nonzero(~is_short)
        starts = np.cumsum(lengths) - lengths
        within = np.arange(lengths.sum()) + np.repeat(self._firsts[short] - starts, lengths)
        read = self._source.fetch(
            self._origins[np.append(sequence[~is_short], np.repeat(short, lengths))],
            np.append(frame[~is_short], within),
        )
        # 2. Choose a row of those for each frame.
        rows, damping = np.empty_like(frame), np.zeros(len(frame))
        rows[~is_short] = np.arange(long_rows)
        if len(short):
            levels = np.split(read[FEATURES][long_rows:].mean(axis=1), starts[1:])
            chosen, damped = zip(*map(self._scene, short.tolist(), levels), strict=True)
            at = np.cumsum([0, *map(len, chosen)])[which] + frame[is_short]
            rows[is_short] = long_rows + starts[which] + np.concatenate(chosen)[at]
            damping[is_short] = np.concatenate(damped)[at]
        streams = {name: values[rows] for name, values in read.items()}
        spec, labels = self._clips.features, streams[self._clips.target]
        scale = 1 if spec.scale is None else np.tile(spec.scale, spec.input_width // spec.width)
        streams[FEATURES] -= damping[:, None] / scale
        if self._is_training:
            # A keyword is a target only in its own clip: not around it, nor in a piece that may lack it.
            own = frame - self._margins[sequence, 0]
            is_in_clip = (own >= 0) & (own < self._lengths[sequence]) & (sequence < self._whole_clips)
            labels[~is_in_clip & (labels != self._clips.none)] = -1
        return streams

    def _scene(self, sequence: int, levels: NDArray[Any]) -> tuple[Indices, NDArray[np.float64]]:
        """For each frame of a surrounded clip: which of the clip's it is, and how far it is damped."""
        random, length = np.random.default_rng([*self._seed, sequence]), len(levels)

        def side(count: int) -> tuple[Indices, NDArray[np.float64]]:
            if random.random() < 0.5:
                return (random.integers(length) - np.arange(count)) % length, np.zeros(count)
            quiet = random.choice(np.argsort(levels)[:_QUIET_FRAMES], count)
            return quiet, np.full(count, random.uniform(0, _MOST_DAMPING))

        margins = self._margins[sequence].tolist()
        if self._clips.is_encoded:  # its outer frames are held
            held = np.pad(np.arange(length), margins, "edge")
            return held, np.zeros(len(held))
        before, after = map(side, margins)
        frames, damping = zip(before, (np.arange(length), np.zeros(length)), after, strict=True)
        return np.concatenate(frames), np.concatenate(damping)
