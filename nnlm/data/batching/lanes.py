"""Which frame of which sequence each lane reads at each time, worked out from the offsets alone."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnlm.compiler.library import bind

# A shuffled window is up to 4M frames from 128 places, so reading it takes few seeks.
BLOCK_FRAMES = 1 << 15
WINDOW_BLOCKS = 128

Indices = NDArray[np.int64]


class Plan(NamedTuple):
    """Each is [time, lanes]. In holes, `sequence` and `position` are -1."""

    sequence: Indices
    frame: Indices  # within the sequence
    position: Indices  # since the last reset


def plan_streamed(
    offsets: Indices, lanes: int, times: int, *, skip: int, turn: int, rotation: int
) -> Iterator[Plan]:
    """Plans of `times` rows, from time `skip` on. The frames are cut into one even share a lane.

    After `turn` epochs without a reset, each lane has moved on by that many shares.
    """
    total = int(offsets[-1])
    origin = np.arange(lanes) * total // lanes
    bounds = np.arange(turn, turn + lanes + 1) * total // lanes
    starts, lengths = bounds[:-1], np.diff(bounds)
    for first in range(skip, int(lengths.max()), times):
        sequence, frame = np.full((2, times, lanes), -1, np.int64)
        index = (starts + rotation + first) % total
        current = np.searchsorted(offsets, index, side="right") - 1
        _run_compiled(_walk_lanes, offsets, index, current, lengths - first, sequence, frame)
        position = np.arange(first, first + times)[:, None] + (starts - origin)
        position[sequence < 0] = -1
        yield Plan(sequence, frame, position)


def plan_passages(
    offsets: Indices, lanes: int, times: int, *, skip: int, share: float, random: np.random.Generator
) -> Iterator[Plan]:
    """As `plan_streamed`, after the corpus is cut into passages at a `share` of its sequences' starts.

    The passages are shuffled, and the state is reset at each.
    """
    cuts = offsets[:-1][random.random(len(offsets) - 1) < share]
    bounds = np.unique(np.concatenate([[0], cuts, offsets[-1:]]))
    shuffled = np.concatenate(list(_windows(bounds, random)))
    # They are dealt like cards, so that all lanes read from about the same window at a time.
    order = np.concatenate([shuffled[lane::lanes] for lane in range(lanes)])
    starts, laid_out = bounds[order], np.append(0, np.cumsum(np.diff(bounds)[order]))
    rotation = int(random.integers(offsets[-1] // lanes + 1))  # or one long sequence is always cut alike
    for plan in plan_streamed(laid_out, lanes, times, skip=skip, turn=0, rotation=rotation):
        index = starts[plan.sequence] + plan.frame
        sequence = np.searchsorted(offsets, index.T, side="right").T - 1  # fastest lane by lane
        holes = plan.sequence < 0
        frame = np.where(holes, -1, index - offsets[sequence])
        yield Plan(np.where(holes, -1, sequence), frame, np.minimum(plan.position, plan.frame))


def plan_unordered(
    offsets: Indices, lanes: int, times: int, *, skip: int, random: np.random.Generator | None
) -> Iterator[Plan]:
    """Plans of `times` rows, from time `skip` on. A lane that ends a sequence takes the next one."""
    windows = _windows(offsets, random)
    queue = np.empty(0, np.int64)
    state = np.zeros((lanes, 3), np.int64)
    while True:
        rows = min(skip, times) or times
        # Every frame may start a sequence, so the queue must be as long as the plan, or hold all the rest.
        while len(queue) < rows * lanes and (window := next(windows, None)) is not None:
            queue = np.append(queue, window)
        sequence, frame = np.full((2, rows, lanes), -1, np.int64)
        taken = np.zeros(1, np.int64)
        _run_compiled(_fill_lanes, offsets, queue, taken, state, sequence, frame)
        queue = queue[taken[0] :]
        if sequence[0].max() < 0:
            return
        if skip:
            skip -= rows
        else:
            yield Plan(sequence, frame, frame)


def padded_length(frames: int, sizes: int = 16) -> int:
    """Round up to one of so many sizes for each doubling. A step is recorded once for each size."""
    unit = 1 << max(0, frames.bit_length() - sizes.bit_length())
    return -(-frames // unit) * unit


def plan_whole(
    offsets: Indices, lanes: int, *, skip: int, random: np.random.Generator | None, limit: int | None = None
) -> Iterator[Plan]:
    """A plan for each batch of whole sequences of about one length, less the first `skip`.

    With a `limit` on its frames, holes included, a plan has only as many lanes as it has sequences.
    """
    for window in _windows(offsets, random):
        if lanes > 1:
            window = window[np.argsort(offsets[window + 1] - offsets[window], kind="stable")]
        if limit:
            batches = _cut_by_frames(offsets, window, lanes, limit)
        else:  # pad the shortest
            batches = list(np.append(np.full(-len(window) % lanes, -1), window).reshape(-1, lanes))
        order = random.permutation(len(batches)) if random else np.arange(len(batches))
        for batch in (batches[index] for index in order[skip:]):
            lengths = np.where(batch < 0, 0, offsets[batch + 1] - offsets[batch])
            time = np.arange(padded_length(int(lengths.max())))[:, None]
            frame = np.where(time < lengths, time, -1)
            yield Plan(np.where(frame < 0, -1, batch), frame, frame)
        skip = max(0, skip - len(batches))


def _cut_by_frames(offsets: Indices, rising: Indices, lanes: int, limit: int) -> list[Indices]:
    """From the longest down, so that a padded length sets the lanes, and few shapes need recording."""
    batches = []
    while len(rising):
        length = padded_length(int(offsets[rising[-1] + 1] - offsets[rising[-1]]))
        count = max(1, min(lanes, limit // length))
        batches.append(rising[-count:])
        rising = rising[:-count]
    return batches[::-1]


def part_of(own: range, lanes: int, used: int) -> range:
    """Whoever has `own` of all `lanes` takes this part, which may be empty, of a plan with fewer."""
    return range(own.start * used // lanes, own.stop * used // lanes)


def most_rows(frames: int, lanes: int, limit: int | None, own: int) -> int:
    """The most frames, holes included, in the part of a plan that goes with `own` of its `lanes`."""
    if not limit:
        return frames * own
    whole = max(limit, frames)
    return min(frames * own, whole, whole * own // lanes + frames)  # a part is rounded up to whole lanes


def _windows(offsets: Indices, random: np.random.Generator | None) -> Iterator[Indices]:
    """The sequences that have frames, in the order of use: shuffled by block, then within each window."""
    firsts = np.searchsorted(offsets, np.arange(0, offsets[-1], BLOCK_FRAMES))
    bounds = np.unique(np.append(firsts, len(offsets) - 1))
    count = len(bounds) - 1
    blocks = random.permutation(count) if random else np.arange(count)
    for window in np.array_split(blocks, -(-count // WINDOW_BLOCKS)) if count else ():
        sequences = np.concatenate([np.arange(bounds[block], bounds[block + 1]) for block in window])
        sequences = sequences[offsets[sequences + 1] > offsets[sequences]]
        yield random.permutation(sequences) if random else sequences


def _walk_lanes(
    offsets: Indices, index: Indices, current: Indices, left: Indices, sequence: Indices, frame: Indices
) -> None:
    """Each lane reads on, wrapping at the corpus's end, while it has frames `left`.

    `index` has each lane's next frame, counted in the corpus, and `current` that frame's sequence.
    """
    for time in range(sequence.shape[0]):
        for lane in range(sequence.shape[1]):
            if time >= left[lane]:
                continue
            if index[lane] == offsets[-1]:
                index[lane] = 0
                current[lane] = 0
            while index[lane] == offsets[current[lane] + 1]:
                current[lane] += 1
            sequence[time, lane] = current[lane]
            frame[time, lane] = index[lane] - offsets[current[lane]]
            index[lane] += 1


def _fill_lanes(
    offsets: Indices, queue: Indices, taken: Indices, state: Indices, sequence: Indices, frame: Indices
) -> None:
    """taken[0] counts the sequences taken. A row of `state` is a lane's sequence, next frame and length."""
    for time in range(sequence.shape[0]):
        for lane in range(sequence.shape[1]):
            if state[lane, 1] == state[lane, 2]:
                if taken[0] == len(queue):
                    continue
                state[lane, 0] = chosen = queue[taken[0]]
                state[lane, 1] = 0
                state[lane, 2] = offsets[chosen + 1] - offsets[chosen]
                taken[0] += 1
            sequence[time, lane] = state[lane, 0]
            frame[time, lane] = state[lane, 1]
            state[lane, 1] += 1


def _run_compiled(function: Callable[..., None], *arrays: Indices) -> None:
    """It releases the interpreter's lock, which the training step needs meanwhile."""
    bind(__name__, function.__name__, *map(np.ascontiguousarray, arrays))()
