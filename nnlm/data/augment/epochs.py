"""Each epoch as a corpus of its own, in which every utterance gets its own speed and effects."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self, final

import numpy as np
from numpy.typing import NDArray

from nnlm.data.augment.effects import Effects
from nnlm.data.augment.settings import Augment
from nnlm.data.augment.sounds import original_audio
from nnlm.data.batching.aligned import AlignedExamples, Needs, normalize_in_place
from nnlm.data.batching.examples import Examples
from nnlm.data.batching.lanes import Indices
from nnlm.data.batching.mixture import MixedSource
from nnlm.data.corpus.reader import Waveforms
from nnlm.data.corpus.schema import FEATURES, Schema, StreamSpec
from nnlm.errors import import_extra
from nnlm.formats.labels import NO_LABEL

OWN_SPEED = 100  # speeds are in hundredths, so a hundred new samples take a whole number of old ones
_MARGIN = 4 * OWN_SPEED  # samples beyond a scene, in which the resampler settles
SCENE_FRAMES = 3000  # the most, so that memory does not depend on a recording's length
_SPEEDS, _EFFECTS = 3, 4  # keep these draws apart from the chunker's and the mixture's


def at_speed(count: Any, speed: Any) -> Any:
    """Return what a count of samples or frames becomes at a speed. Both may be arrays."""
    return count * OWN_SPEED // speed


class Labels(NamedTuple):
    """A stream of targets that marks speech or keywords, and leaves the rest unmarked."""

    stream: str
    none: int
    per_frame: bool

    @classmethod
    def among(cls, needs: Needs, schema: Schema) -> Self | None:
        for name in needs.targets:
            if name not in needs.transcripts and NO_LABEL in (symbols := schema[name].vocabulary or ()):
                return cls(name, symbols.index(NO_LABEL), not schema[name].per_sequence)
        return None


class _Uses(NamedTuple):
    """The sequences of an epoch, as their corpora have them. Each is [sequences], in the model's frames."""

    part: Indices
    sequence: Indices
    first: Indices  # not 0 only where a streamed mixture has cut a sequence
    frames: Indices


@final
class Augmenter:
    """It has what all epochs share, and draws each epoch's examples.

    `features` is the model's, and `labels` names its stream that has `<none>`, if it has one.
    If there are several parts, their `mixture` chooses each epoch's sequences.
    """

    def __init__(
        self,
        parts: Sequence[AlignedExamples],
        mixture: MixedSource | None,
        settings: Augment,
        sounds: Mapping[str, Waveforms],
        features: StreamSpec,
        labels: Labels | None,
        seed: int,
        threads: int,
    ) -> None:
        self.parts, self._mixture, self.settings, self.labels = parts, mixture, settings, labels
        self.features, self.seed, self.threads = features, seed, threads
        self.filterbank, self.audio = original_audio([part.corpus for part in parts])
        self._effects = Effects(settings, sounds, self.filterbank.rate)
        self._soxr = import_extra("soxr", "speech")
        self._slowest, self._fastest = (round(bound * OWN_SPEED) for bound in settings.speed)

    def examples(self, epoch: int) -> Examples:
        if self._mixture:
            joined = self._mixture.examples(epoch)
            frames = np.diff(joined.offsets)
            uses = _Uses(*joined.origins(np.arange(len(frames)), np.zeros_like(frames)), frames)
        else:
            uses = self._all_of(0)
        random = np.random.default_rng([self.seed, epoch, _SPEEDS])
        speeds = random.integers(self._slowest, self._fastest, len(uses.part), endpoint=True)
        return _Epoch(self, epoch, uses, speeds)

    def at_longest(self) -> Iterator[Examples]:
        """Yield each whole part at the slowest speed that an epoch may give it."""
        for uses in map(self._all_of, range(len(self.parts))):
            yield _Epoch(self, 0, uses, np.full_like(uses.part, min(self._slowest, OWN_SPEED)))

    def _all_of(self, part: int) -> _Uses:
        frames = np.diff(self.parts[part].offsets)
        return _Uses(np.full_like(frames, part), np.arange(len(frames)), np.zeros_like(frames), frames)

    def render(
        self,
        part: int,
        recording: int,
        speed: int,
        frames: range,
        pauses: Indices,
        random: np.random.Generator,
    ) -> NDArray[np.float32]:
        """Make the features of a scene: a run of a recording's frames with one draw of the effects.

        `pauses` is [pauses, 2]: the frames at which each starts and stops.
        """
        bank, waveforms = self.filterbank, self.audio[part]
        # These count the samples at the new speed.
        first, stop = bank.first_sample(frames.start), bank.first_sample(frames.stop - 1) + bank.length
        total = at_speed(int(waveforms.lengths[recording]), speed)
        begin, end = max(0, first - _MARGIN) // OWN_SPEED * OWN_SPEED, min(stop + _MARGIN, total)
        signal = waveforms.read(recording, begin * speed // OWN_SPEED, -(-end * speed // OWN_SPEED))
        if speed != OWN_SPEED:
            signal = self._soxr.resample(signal, speed, OWN_SPEED)
        signal = signal[: end - begin]
        edges = bank.first_sample(0) + (bank.length - bank.shift) // 2 + pauses * bank.shift - begin
        edges[pauses <= frames.start], edges[pauses >= frames.stop] = 0, len(signal)
        unmarked = [slice(*each) for each in edges.clip(0, len(signal)).tolist()]
        signal = bank.frontend.in_steps(self._effects.apply(signal, random, unmarked))
        if dither := bank.frontend.dither:
            signal = signal + dither * random.standard_normal(len(signal), np.float32)
        if first < 0 or stop > total:
            before = max(0, -first)
            signal, begin = bank.padded(signal, before, max(0, stop - total)), begin - before
        return bank.features(signal[first - begin : stop - begin])


@final
class _Epoch:
    """Examples whose features are made as they are asked for. Other streams move with the audio."""

    def __init__(self, augmenter: Augmenter, number: int, uses: _Uses, speeds: Indices) -> None:
        self._augmenter, self._number, self._uses = augmenter, number, uses
        bank, subsample = augmenter.filterbank, augmenter.features.subsample
        samples, whole, fewest = np.ones((3, len(speeds)), np.int64)
        for index, (examples, waveforms) in enumerate(zip(augmenter.parts, augmenter.audio, strict=True)):
            own = np.flatnonzero(uses.part == index)
            sequence = uses.sequence[own]
            samples[own], whole[own] = waveforms.lengths[sequence], np.diff(examples.offsets)[sequence]
            for transcripts in examples.transcripts.values():
                fewest[own] = np.maximum(fewest[own], transcripts.frames_needed[sequence])

        def span(speeds: Indices) -> tuple[Indices, Indices]:
            """The first frame of features, and their number."""
            total, stop = bank.frames_in(at_speed(samples, speeds)), uses.first + uses.frames
            first = at_speed(uses.first, speeds) * subsample
            cut = np.minimum(at_speed(stop, speeds) * subsample, total)
            return first, np.where(stop < whole, cut, total) - first

        # What would become too short for a frame, or for its transcript, keeps its own speed.
        self._speeds = np.where(-(-span(speeds)[1] // subsample) < fewest, OWN_SPEED, speeds)
        self._firsts, self._lengths = span(self._speeds)
        self.offsets: Indices = np.append(0, np.cumsum(-(-self._lengths // subsample)))
        self._scenes: dict[tuple[int, int], NDArray[np.float32]] = {}  # those that the last call used

    def fetch(self, sequence: Indices, frame: Indices) -> dict[str, NDArray[Any]]:
        uses, streams = self._uses, {}
        moved = self._original(sequence, frame)
        for index, examples in enumerate(self._augmenter.parts):
            own = np.flatnonzero(uses.part[sequence] == index)
            for name, read in examples.readers.items():
                if name != FEATURES:
                    at = frame if name in examples.transcripts else moved  # a transcript has no times
                    values = read(uses.sequence[sequence[own]], at[own])
                    if name not in streams:
                        streams[name] = np.empty((len(frame), *values.shape[1:]), values.dtype)
                    streams[name][own] = values
        return streams | {FEATURES: self._features(sequence, frame)}

    def _original(self, sequence: Indices, frame: Indices) -> Indices:
        """The frames that were nearest to these in time before the speed changed."""
        bank, subsample = self._augmenter.filterbank, self._augmenter.features.subsample
        middle = bank.middle / (bank.shift * subsample)  # of frame 0
        time = self._firsts[sequence] // subsample + frame + middle
        nearest = np.rint(time * self._speeds[sequence] / OWN_SPEED - middle).astype(np.int64)
        return np.asarray(nearest.clip(0, self._uses.first[sequence] + self._uses.frames[sequence] - 1))

    def _features(self, sequence: Indices, frame: Indices) -> NDArray[np.float32]:
        spec = self._augmenter.features
        if not len(frame):
            return np.empty((0, spec.input_width), np.float32)
        lengths = self._lengths[sequence]
        seen = spec.spliced_frames(frame * spec.subsample, lengths)  # [n, spliced]
        scene, within = np.divmod(seen, _scene_frames(lengths)[:, None])
        most = int(scene.max()) + 1
        keys, which = np.unique((sequence[:, None] * most + scene).ravel(), return_inverse=True)
        wanted = [divmod(key, most) for key in keys.tolist()]
        # Lanes of chunks come back to their scenes, so those are kept from one call to the next.
        self._scenes = {key: self._scenes[key] for key in wanted if key in self._scenes}
        missing = [key for key in wanted if key not in self._scenes]
        with ThreadPoolExecutor(self._augmenter.threads, "nnlm-augment") as pool:
            rendered = pool.map(self._render, missing, map(self._pauses, missing))
            self._scenes.update(zip(missing, rendered, strict=True))
        scenes = [self._scenes[key] for key in wanted]
        rows = np.cumsum([0, *map(len, scenes)])[which] + within.ravel()
        return np.asarray(np.concatenate(scenes).take(rows, axis=0)).reshape(-1, spec.input_width)

    def _frames(self, sequence: int, scene: int) -> range:
        first, length = int(self._firsts[sequence]), int(self._lengths[sequence])
        size = _scene_frames(length)
        return range(first, first + length)[scene * size : (scene + 1) * size]

    def _pauses(self, key: tuple[int, int]) -> Indices:
        """[pauses, 2]: where a scene's runs of unmarked frames start and stop. Only music and tones ask."""
        sequence, augmenter, uses = key[0], self._augmenter, self._uses
        labels, settings, frames = augmenter.labels, augmenter.settings, self._frames(*key)
        if not (labels and labels.per_frame and (settings.music or settings.tones)):
            return np.empty((0, 2), np.int64)
        frame = (
            np.arange(frames.start, frames.stop) - self._firsts[sequence]
        ) // augmenter.features.subsample
        same = np.full_like(frame, sequence)
        read = augmenter.parts[uses.part[sequence]].readers[labels.stream]
        unmarked = read(uses.sequence[same], self._original(same, frame)) == labels.none
        return frames.start + np.flatnonzero(np.diff(unmarked, prepend=False, append=False)).reshape(-1, 2)

    def _render(self, key: tuple[int, int], pauses: Indices) -> NDArray[np.float32]:
        """The draws depend on nothing but the scene, so neither on the rank nor on where a run resumed."""
        (sequence, scene), augmenter, uses = key, self._augmenter, self._uses
        random = np.random.default_rng([augmenter.seed, self._number, _EFFECTS, sequence, scene])
        part, recording = int(uses.part[sequence]), int(uses.sequence[sequence])
        speed = int(self._speeds[sequence])
        features = augmenter.render(part, recording, speed, self._frames(*key), pauses, random)
        normalize_in_place(features, augmenter.features)
        return features


def _scene_frames(lengths: Any) -> Any:
    """A sequence's scenes are about equally long."""
    return -(-lengths // -(-lengths // SCENE_FRAMES))
