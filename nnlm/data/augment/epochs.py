"""Each epoch as a corpus of its own, with a speed and effects drawn for every utterance."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, final

import numpy as np
from numpy.typing import NDArray

from nnlm.data.augment.rendering import OWN_SPEED, Playback, Renderer, at_speed
from nnlm.data.batching.aligned import AlignedExamples, normalize_in_place
from nnlm.data.batching.chunker import Chunker
from nnlm.data.batching.examples import Examples
from nnlm.data.batching.lanes import Indices
from nnlm.data.batching.mixture import Mixture
from nnlm.data.batching.source import EpochSource
from nnlm.data.corpus.schema import FEATURES, StreamSpec
from nnlm.data.corpus.waveforms import Waveforms

SCENE_FRAMES = 3000  # the most, so that memory does not depend on a recording's length
_SPEEDS, _EFFECTS = 3, 4  # keep these draws apart from the chunker's and the mixture's


class AudioCorpus(NamedTuple):
    """A training corpus."""

    examples: AlignedExamples
    waveforms: Waveforms


class _Uses(NamedTuple):
    """The sequences of an epoch, as their corpora have them. Each is [sequences], in the model's frames."""

    part: Indices
    sequence: Indices
    first: Indices  # not 0 only where a streamed mixture has cut a sequence
    frames: Indices


class Recipe(NamedTuple):
    """What all epochs share."""

    parts: Sequence[AudioCorpus]
    renderer: Renderer
    features: StreamSpec  # the model's
    seed: int
    threads: int


@final
class _Epoch:
    """Examples whose features are made as they are asked for. Other streams move with the audio."""

    def __init__(self, recipe: Recipe, number: int, uses: _Uses, speeds: Indices) -> None:
        self._recipe, self._number, self._uses = recipe, number, uses
        bank, subsample = recipe.renderer.filterbank, recipe.features.subsample
        samples, whole, fewest = np.ones((3, len(speeds)), np.int64)
        for index, (examples, waveforms) in enumerate(recipe.parts):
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
        for index, (examples, _) in enumerate(self._recipe.parts):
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
        bank, subsample = self._recipe.renderer.filterbank, self._recipe.features.subsample
        middle = (bank.first_sample(0) + bank.length / 2) / (bank.shift * subsample)  # of frame 0
        time = self._firsts[sequence] // subsample + frame + middle
        nearest = np.rint(time * self._speeds[sequence] / OWN_SPEED - middle).astype(np.int64)
        return np.asarray(nearest.clip(0, self._uses.first[sequence] + self._uses.frames[sequence] - 1))

    def _features(self, sequence: Indices, frame: Indices) -> NDArray[np.float32]:
        spec = self._recipe.features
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
        with ThreadPoolExecutor(self._recipe.threads, "nnlm-augment") as pool:
            self._scenes.update(zip(missing, pool.map(self._render, missing), strict=True))
        scenes = [self._scenes[key] for key in wanted]
        rows = np.cumsum([0, *map(len, scenes)])[which] + within.ravel()
        return np.asarray(np.concatenate(scenes).take(rows, axis=0)).reshape(-1, spec.input_width)

    def _render(self, key: tuple[int, int]) -> NDArray[np.float32]:
        """The draws depend on nothing but the scene, so neither on the rank nor on where a run resumed."""
        (sequence, scene), recipe, uses = key, self._recipe, self._uses
        waveforms = recipe.parts[uses.part[sequence]].waveforms
        clip = Playback(waveforms, int(uses.sequence[sequence]), int(self._speeds[sequence]))
        first, length = int(self._firsts[sequence]), int(self._lengths[sequence])
        size = _scene_frames(length)
        frames = range(first, first + length)[scene * size : (scene + 1) * size]
        random = np.random.default_rng([recipe.seed, self._number, _EFFECTS, sequence, scene])
        features = recipe.renderer.render(clip, frames, random)
        normalize_in_place(features, recipe.features)
        return features


def _scene_frames(lengths: Any) -> Any:
    """A sequence's scenes are about equally long."""
    return -(-lengths // -(-lengths // SCENE_FRAMES))


@final
class AugmentedSource(EpochSource):
    """If there are several parts, their `mixture` chooses each epoch's sequences."""

    def __init__(
        self,
        recipe: Recipe,
        speed: tuple[float, float],
        mixture: Mixture | None,
        chunker: Callable[[Examples], Chunker],
    ) -> None:
        self._recipe, self._mixture = recipe, mixture
        self._slowest, self._fastest = (round(bound * OWN_SPEED) for bound in speed)
        self.frames = max(chunker(self._at_longest(index)).frames for index in range(len(recipe.parts)))
        super().__init__(lambda epoch: chunker(self.examples(epoch)))

    def examples(self, epoch: int) -> Examples:
        uses = self._mixed(self._mixture, epoch) if self._mixture else self._all_of(0)
        random = np.random.default_rng([self._recipe.seed, epoch, _SPEEDS])
        speeds = random.integers(self._slowest, self._fastest, len(uses.part), endpoint=True)
        return _Epoch(self._recipe, epoch, uses, speeds)

    def _at_longest(self, part: int) -> Examples:
        uses = self._all_of(part)
        return _Epoch(self._recipe, 0, uses, np.full_like(uses.part, min(self._slowest, OWN_SPEED)))

    def _all_of(self, part: int) -> _Uses:
        frames = np.diff(self._recipe.parts[part].examples.offsets)
        return _Uses(np.full_like(frames, part), np.arange(len(frames)), np.zeros_like(frames), frames)

    @staticmethod
    def _mixed(mixture: Mixture, epoch: int) -> _Uses:
        joined = mixture.examples(epoch)
        frames = np.diff(joined.offsets)
        return _Uses(*joined.origins(np.arange(len(frames)), np.zeros_like(frames)), frames)
