"""Each epoch as a corpus of its own, in which every utterance gets its own speed and effects."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, final

import numpy as np
from numpy.typing import NDArray

from nnlm.data.augment.channel import Waveform, resampled
from nnlm.data.augment.effects import Effects
from nnlm.data.augment.placement import TAIL, Placer
from nnlm.data.augment.settings import Augment
from nnlm.data.augment.sounds import original_audio
from nnlm.data.batching.aligned import normalize_in_place
from nnlm.data.batching.examples import Examples
from nnlm.data.batching.lanes import Indices
from nnlm.data.batching.mixture import Stretches
from nnlm.data.batching.negatives import Labels, Selection
from nnlm.data.corpus.reader import Waveforms
from nnlm.data.corpus.schema import FEATURES, StreamSpec
from nnlm.data.speech.encoder import without_closing_pause

OWN_SPEED = 100  # speeds are in hundredths, so a hundred new samples take a whole number of old ones
_MARGIN = 4 * OWN_SPEED  # samples beyond a scene, in which the resampler settles
SCENE_FRAMES = 3000  # the most, so that memory does not depend on a recording's length
_SPEEDS, _EFFECTS, _PLACES = 3, 4, 7  # keep these draws apart from the chunker's and the mixture's


def at_speed(count: Any, speed: Any) -> Any:
    """Return what a count of samples or frames becomes at a speed. Both may be arrays."""
    return count * OWN_SPEED // speed


class Scene(NamedTuple):
    """A run of a recording's frames with one draw of the effects. They are counted at its speed."""

    part: int
    recording: int
    speed: int
    frames: range  # those of a placed clip reach beyond its own
    placed: range | None  # the clip's own
    pauses: Indices  # [pauses, 2]: where the runs of unmarked frames start and stop


@final
class Augmenter:
    """It has what all epochs share, and draws their examples. `features` and `labels` are the model's."""

    def __init__(
        self,
        selection: Selection,
        settings: Augment,
        sounds: Mapping[str, Waveforms],
        features: StreamSpec,
        labels: Labels | None,
        seed: int,
        threads: int,
    ) -> None:
        self.parts, self._selection, self.settings, self.labels = selection.parts, selection, settings, labels
        self.features, self.seed, self.threads = features, seed, threads
        self.featurizer, self.audio = original_audio([part.corpus for part in self.parts])
        self._effects, self._placer = Effects(settings, sounds, self.featurizer.rate), None
        if settings.placement and labels:
            self._placer = Placer(settings.placement, labels, self.parts, self.audio, self.featurizer.rate)
        self._slowest, self._fastest = (round(bound * OWN_SPEED) for bound in settings.speed)

    def examples(self, epoch: int) -> Examples:
        uses = self._selection.stretches(epoch)
        margins = np.zeros((len(uses.part), 2), np.int64)
        if self._placer:
            uses, margins = self._placer.arrange(uses, np.random.default_rng([self.seed, epoch, _PLACES]))
        random = np.random.default_rng([self.seed, epoch, _SPEEDS])
        speeds = random.integers(self._slowest, self._fastest, len(uses.part), endpoint=True)
        return _Epoch(self, epoch, uses, speeds, margins)

    def at_longest(self) -> Iterator[Examples]:
        """Yield each whole part at the slowest speed and widest margins that an epoch may give it."""
        bank = self.featurizer
        for uses in map(self._selection.all_of, range(len(self.parts))):
            margins = np.zeros((len(uses.part), 2), np.int64)
            if self._placer:
                margins += self._placer.widest_margins(uses.frames)
            if self._placer or self._selection.has_cuts:  # a stretch's length at a speed depends on its place
                margins[:, 1] += 4 + bank.length // bank.shift
            yield _Epoch(self, 0, uses, np.full_like(uses.part, min(self._slowest, OWN_SPEED)), margins)

    def render(self, scene: Scene, random: np.random.Generator) -> NDArray[np.float32]:
        """Make a scene's features."""
        bank, frames = self.featurizer, scene.frames
        # 1. Take the samples from `begin` on. All of these count them at the new speed.
        first, stop = bank.first_sample(frames.start), bank.first_sample(frames.stop - 1) + bank.length
        if self._placer and (own := scene.placed):
            start, end = own.start * bank.shift, bank.first_sample(own.stop) + bank.length
            signal, begin = self._samples(scene, start, end)
            signal = signal[start - begin : end - begin]
            if bank.frontend.encoder and self.labels and not self.labels.per_frame:
                signal = without_closing_pause(signal)  # other speech may follow a word at once
            clip = slice(start - first, start - first + len(signal))
            after = max(0, stop - first - clip.stop)
            signal, begin = self._placer.surrounded(signal, clip.start, after, random), first
        else:
            (signal, begin), clip = self._samples(scene, first, stop), slice(None)
        # 2. Change them.
        edges = round(bank.middle - bank.shift / 2) + scene.pauses * bank.shift - begin
        edges[scene.pauses <= frames.start], edges[scene.pauses >= frames.stop] = 0, len(signal)
        pauses = [slice(*each) for each in edges.clip(0, len(signal)).tolist()]
        signal = bank.frontend.in_steps(self._effects.apply(signal, random, pauses, clip))
        if dither := bank.frontend.dither:
            signal = signal + dither * random.standard_normal(len(signal), np.float32)
        # 3. Frame them.
        before, after = max(0, begin - first), max(0, stop - begin - len(signal))
        return bank.features(bank.padded(signal, before, after)[first - begin + before :][: stop - first])

    def _samples(self, scene: Scene, first: int, stop: int) -> tuple[Waveform, int]:
        """Read these and a few more, as far as the recording goes. Also return where they begin."""
        waveforms, speed = self.audio[scene.part], scene.speed
        total = at_speed(int(waveforms.lengths[scene.recording]), speed)
        begin, end = max(0, first - _MARGIN) // OWN_SPEED * OWN_SPEED, min(stop + _MARGIN, total)
        signal = waveforms.read(scene.recording, begin * speed // OWN_SPEED, -(-end * speed // OWN_SPEED))
        return resampled(signal, speed, OWN_SPEED)[: end - begin], begin


@final
class _Epoch:
    """Examples whose features are made as they are asked for. Other streams move with the audio.

    `margins` is [sequences, 2]: the model's frames of surroundings before and after each.
    """

    def __init__(
        self, augmenter: Augmenter, number: int, uses: Stretches, speeds: Indices, margins: Indices
    ) -> None:
        self._augmenter, self._number, self._uses, self._margins = augmenter, number, uses, margins
        bank, subsample = augmenter.featurizer, augmenter.features.subsample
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
        firsts, lengths = span(self._speeds)
        self._firsts, self._lengths = firsts - margins[:, 0] * subsample, lengths + margins.sum(1) * subsample
        self.offsets: Indices = np.append(0, np.cumsum(-(-self._lengths // subsample)))
        # A sequence's scenes are about equally long, and a placed clip has only one.
        scenes = np.where(margins.any(1), 1, -(-self._lengths.clip(1) // SCENE_FRAMES))
        self._scene_frames = -(-self._lengths // scenes)
        self._scenes: dict[tuple[int, int], NDArray[np.float32]] = {}  # those that the last call used

    def fetch(self, sequence: Indices, frame: Indices) -> dict[str, NDArray[Any]]:
        return self._other_streams(sequence, frame) | {FEATURES: self._features(sequence, frame)}

    def _other_streams(self, sequence: Indices, frame: Indices) -> dict[str, NDArray[Any]]:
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
        if (labels := self._augmenter.labels) and self._augmenter.settings.placement:
            before, after = self._margins[sequence].T
            end, values = self.offsets[sequence + 1] - self.offsets[sequence] - after, streams[labels.stream]
            if labels.per_frame:
                values[(frame < before) | (frame >= end)] = labels.none
            else:  # a keyword is no target far from its clip
                values[
                    ((frame < before) | (frame >= end + labels.frames(TAIL))) & (values != labels.none)
                ] = -1
        return streams

    def _original(self, sequence: Indices, frame: Indices) -> Indices:
        """The frames that were nearest to these in time before the speed changed."""
        bank, subsample = self._augmenter.featurizer, self._augmenter.features.subsample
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
        scene, within = np.divmod(seen, self._scene_frames[sequence, None])
        most = int(scene.max()) + 1
        keys, which = np.unique((sequence[:, None] * most + scene).ravel(), return_inverse=True)
        wanted = [divmod(key, most) for key in keys.tolist()]
        # Lanes of chunks come back to their scenes, so those are kept from one call to the next.
        self._scenes = {key: self._scenes[key] for key in wanted if key in self._scenes}
        missing = [key for key in wanted if key not in self._scenes]
        with ThreadPoolExecutor(self._augmenter.threads, "nnlm-augment") as pool:
            rendered = pool.map(self._render, missing, map(self._scene, missing))
            self._scenes.update(zip(missing, rendered, strict=True))
        scenes = [self._scenes[key] for key in wanted]
        rows = np.cumsum([0, *map(len, scenes)])[which] + within.ravel()
        return np.asarray(np.concatenate(scenes).take(rows, axis=0)).reshape(-1, spec.input_width)

    def _scene(self, key: tuple[int, int]) -> Scene:
        (sequence, number), uses, augmenter = key, self._uses, self._augmenter
        first, size = int(self._firsts[sequence]), int(self._scene_frames[sequence])
        frames = range(first, first + self._lengths[sequence])[number * size : (number + 1) * size]
        before, after = (self._margins[sequence] * augmenter.features.subsample).tolist()
        placed = frames[before : len(frames) - after] if before + after else None
        labels, pauses = augmenter.labels, np.empty((0, 2), np.int64)
        if labels and labels.per_frame and (augmenter.settings.music or augmenter.settings.tones):
            frame = (np.arange(frames.start, frames.stop) - first) // augmenter.features.subsample
            unmarked = self._other_streams(np.full_like(frame, sequence), frame)[labels.stream] == labels.none
            pauses = frames.start + np.flatnonzero(np.diff(unmarked, prepend=False, append=False)).reshape(
                -1, 2
            )
        part, recording, speed = (int(each[sequence]) for each in (uses.part, uses.sequence, self._speeds))
        return Scene(part, recording, speed, frames, placed, pauses)

    def _render(self, key: tuple[int, int], scene: Scene) -> NDArray[np.float32]:
        """The draws depend on nothing but the scene, so neither on the rank nor on where a run resumed."""
        augmenter = self._augmenter
        features = augmenter.render(
            scene, np.random.default_rng([augmenter.seed, self._number, _EFFECTS, *key])
        )
        normalize_in_place(features, augmenter.features)
        return features
