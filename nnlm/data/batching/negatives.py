"""Sequences that are labelled `<none>` throughout, and the cutting of long ones into clips.

Taken whole, an hour of them would fill the memory, and weigh no more in `maxpool`'s loss than one short clip.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self, TypeAlias, final

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from nnlm.data.batching.aligned import AlignedExamples, Needs
from nnlm.data.batching.chunker import Chunker, ChunkSource, EpochSource
from nnlm.data.batching.examples import Examples
from nnlm.data.batching.lanes import Indices
from nnlm.data.batching.mixture import MixedSource, Stretches
from nnlm.data.corpus.schema import FEATURES, TOKENS, Schema, training_mask
from nnlm.data.speech.frontend import Frontend
from nnlm.formats.labels import NO_LABEL

_LONG = 10.0  # seconds, up to which a negative stays whole
_OVERLAP = 1.5  # seconds, so that evaluation hears every phrase whole
_CLIP_SECONDS = 1.5, 30.0  # the least and the most that training aims at
_FRAMES_AT_ONCE = 1 << 16
_CUTS = 6  # keeps these draws apart from all others

# It draws the lengths that sequences of the given lengths have in their surroundings.
Surroundings: TypeAlias = Callable[[Indices, np.random.Generator], Indices]


class Labels(NamedTuple):
    """A model's stream of targets that marks speech or keywords, and has `<none>` for the rest."""

    stream: str
    none: int
    per_frame: bool
    is_only_target: bool
    frame_seconds: float

    @classmethod
    def among(cls, needs: Needs, schema: Schema) -> Self | None:
        if FEATURES not in needs.inputs or TOKENS in schema:
            return None
        shift = Frontend().shift_seconds
        with suppress(ValidationError):  # only nnlm's own features say how long a frame is
            shift = Frontend.input_shift(schema[FEATURES].frontend, None)
        for name in needs.targets:
            if name not in needs.transcripts and NO_LABEL in (symbols := schema[name].vocabulary or ()):
                per_frame, seconds = not schema[name].per_sequence, shift * schema[FEATURES].subsample
                return cls(name, symbols.index(NO_LABEL), per_frame, len(set(needs.targets)) == 1, seconds)
        return None

    def frames(self, seconds: float) -> int:
        return round(seconds / self.frame_seconds)

    def negatives(self, part: AlignedExamples) -> NDArray[np.bool_]:
        """Say for each sequence whether it has frames, and all of them are `<none>`."""
        read, is_filled = part.readers[self.stream], np.diff(part.offsets) > 0
        if self.per_frame:
            return is_filled & _throughout(part, lambda sequence, frame: read(sequence, frame) == self.none)
        filled = np.flatnonzero(is_filled)
        is_filled[filled] = read(filled, np.zeros_like(filled)) == self.none
        return is_filled


def _throughout(part: Examples, holds: Callable[[Indices, Indices], Any]) -> NDArray[np.bool_]:
    found, total = np.ones(len(part.offsets) - 1, bool), int(part.offsets[-1])
    for start in range(0, total, _FRAMES_AT_ONCE):
        rows = np.arange(start, min(start + _FRAMES_AT_ONCE, total))
        sequence = np.searchsorted(part.offsets, rows, side="right") - 1
        found[sequence[~holds(sequence, rows - part.offsets[sequence])]] = False
    return found


def wholly_trained(part: AlignedExamples) -> NDArray[np.bool_]:
    """Say for each sequence whether the masks hold none of it out."""
    if not part.masks:
        return np.ones(len(part.offsets) - 1, bool)
    return _throughout(
        part, lambda *at: training_mask({name: part.readers[name](*at) for name in part.masks})
    )


def _numbered(counts: Indices) -> tuple[Indices, Indices]:
    """With so many clips of each sequence: each clip's sequence, and its number there."""
    sequence = np.repeat(np.arange(len(counts)), counts)
    return sequence, np.arange(len(sequence)) - (np.cumsum(counts) - counts)[sequence]


def evenly_cut(part: AlignedExamples, labels: Labels) -> Examples:
    """Cut the long negatives for evaluation, in a way that depends on no other sequence."""
    lengths, overlap = np.diff(part.offsets), labels.frames(_OVERLAP)
    longest = max(labels.frames(_LONG), overlap + 1)
    if not (is_cut := (lengths > longest) & labels.negatives(part)).any():
        return part
    counts = np.where(is_cut, -(-(lengths - overlap) // (longest - overlap)), 1)
    sequence, number = _numbered(counts)
    first, following = ((lengths - overlap)[sequence] * at // counts[sequence] for at in (number, number + 1))
    return Stretches([part], np.zeros_like(sequence), sequence, first, following + overlap - first)


@final
class Selection:
    """It says which stretches of the training corpora each epoch has.

    `weights` are those of a mixture. With `labels`, long negatives are cut. Their clips are as long as the
    other sequences in their surroundings, since a batch holds sequences of like length.
    """

    def __init__(
        self,
        parts: Sequence[AlignedExamples],
        weights: Sequence[float] | None,
        chunker: Callable[[Examples], Chunker],
        seed: int,
        labels: Labels | None,
        surrounded: Surroundings,
    ) -> None:
        self.parts, self._weights, self._seed = parts, weights or [1], seed
        self._clips = _drawn_clips(parts, labels, surrounded, seed) if labels else []
        self.has_cuts = bool(self._clips)
        whole = [self.all_of(index) for index in range(len(parts))] if self.has_cuts else parts
        self._mixture = MixedSource(whole, weights, chunker, seed) if weights else None
        self.source: ChunkSource = self._mixture or chunker(whole[0])
        if self.has_cuts:
            self.source = EpochSource(self.stretches, chunker, self.source.frames)

    def all_of(self, part: int, epoch: int = 0) -> Stretches:
        """Each time the epochs have been through a part, its clips' lengths are shuffled, so cuts move."""
        frames = np.diff(self.parts[part].offsets)
        sequence = np.arange(len(frames))
        if self.has_cuts:
            (sequence, frames), turn = self._clips[part], int(epoch * min(1, self._weights[part]))
            order = np.random.default_rng([self._seed, turn, _CUTS, part]).random(len(frames))
            frames = frames[np.lexsort((order, sequence))]
        first = np.cumsum(frames) - frames - self.parts[part].offsets[sequence]
        return Stretches(self.parts, np.full_like(sequence, part), sequence, first, frames)

    def stretches(self, epoch: int) -> Stretches:
        if not self._mixture:
            return self.all_of(0, epoch)
        joined = self._mixture.examples(epoch)
        frames = np.diff(joined.offsets)
        part, sequence, first = joined.origins(np.arange(len(frames)), np.zeros_like(frames))
        for index in range(len(self.parts)) if self.has_cuts else ():
            clips, own = self.all_of(index, epoch), part == index
            at = sequence[own]
            sequence[own], first[own], frames[own] = clips.sequence[at], clips.first[at], clips.frames[at]
        return Stretches(self.parts, part, sequence, first, frames)


def _drawn_clips(
    parts: Sequence[AlignedExamples], labels: Labels, surrounded: Surroundings, seed: int
) -> list[tuple[Indices, Indices]]:
    """Return each part's clips, or nothing if no sequence is to be cut."""
    lengths, longest = [np.diff(part.offsets) for part in parts], labels.frames(_LONG)
    if max(map(np.max, lengths)) <= longest:
        return []
    negatives, random = list(map(labels.negatives, parts)), np.random.default_rng([seed, _CUTS])
    others = np.concatenate(lengths)[~np.concatenate(negatives)]
    aims = surrounded(others[others > 0], random) if others.any() else np.array([longest])
    least, most = (max(1, labels.frames(each)) for each in _CLIP_SECONDS)
    aims = np.clip(aims, np.percentile(aims, 5), np.percentile(aims, 95)).clip(least, most)
    longest = max(longest, int(1.5 * aims.max()))
    is_cut = [is_negative & (own > longest) for own, is_negative in zip(lengths, negatives, strict=True)]
    if not any(map(np.any, is_cut)):
        return []
    return [_cut(own, chosen, aims, random) for own, chosen in zip(lengths, is_cut, strict=True)]


def _cut(
    lengths: Indices, is_cut: NDArray[np.bool_], aims: NDArray[Any], random: np.random.Generator
) -> tuple[Indices, Indices]:
    """Return each clip's sequence and its frames, which are drawn from `aims` and then scaled to fit."""
    counts = np.where(is_cut, np.rint(lengths / aims.mean()).clip(2), 1).astype(np.int64)
    sequence, number = _numbered(counts)
    drawn = random.choice(aims, len(sequence)) * random.uniform(0.85, 1.15, len(sequence))
    drawn *= (lengths / np.bincount(sequence, drawn))[sequence]
    ends = np.rint(np.cumsum(drawn)).astype(np.int64)
    ends[number == counts[sequence] - 1] = np.cumsum(lengths)  # whatever the rounding
    return sequence, np.diff(ends, prepend=0)
