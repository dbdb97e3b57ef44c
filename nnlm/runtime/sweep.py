"""Running a network over a corpus. No sequence forks, so each lane's history is simply carried on."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.batching.aligned import longest_transcript
from nnlm.data.batching.chunker import Chunk, Chunker
from nnlm.data.batching.examples import Examples
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import FEATURES, TOKENS
from nnlm.errors import InputError
from nnlm.network.graph import Graph
from nnlm.network.network import Network
from nnlm.network.parameters import Parameters
from nnlm.progress import ProgressBar
from nnlm.runtime.outputs import OutputReader, Outputs

Mode: TypeAlias = Literal["unordered", "streamed"]

_LANES, _FEWEST_FRAMES = 16, 32
_SLAB_BYTES = 1 << 20


def default_mode(trained: Mode, graph: Graph, corpus: Corpus) -> Mode:
    """Text and time series go on as in training. Utterances are independent, however they were batched."""
    return "unordered" if trained == "unordered" or _is_speech(graph, corpus) else "streamed"


def _is_speech(graph: Graph, corpus: Corpus) -> bool:
    features = corpus.streams.get(FEATURES)
    if features is None or FEATURES not in graph.needs.inputs or TOKENS in graph.schema:
        return False
    if features.frontend or graph.schema[FEATURES].frontend:
        return True
    # No attribute marks what `prepare kaldi` writes. A table's features, unlike those, are float64.
    classifies = all(graph.target(name).symbolic for name in graph.outputs)
    return classifies and features.dtype == np.float32 and not features.columns and bool(corpus.keys())


def _joined(parts: Sequence[HostArray], frames: int) -> HostArray:
    """Concatenate so many frames, with holes past the end of the data."""
    joined = np.concatenate(parts)[:frames]
    holes = [(0, frames - len(joined))] + [(0, 0)] * (joined.ndim - 1)
    return np.pad(joined, holes, constant_values=-1 if joined.dtype.kind == "i" else 0)


def _with_lookahead(chunks: Iterable[Chunk], lookahead: int) -> Iterator[tuple[Chunk, Chunk]]:
    """Yield each chunk, and the same followed by the next `lookahead` frames.

    The longer one keeps the shorter's `advance`, so the state is carried from where the next chunk starts.
    """
    source, queue = iter(chunks), list[Chunk]()
    while True:
        while sum(len(chunk.position) for chunk in queue[1:]) < lookahead or not queue:
            if (chunk := next(source, None)) is None:
                break
            queue.append(chunk)
        if not queue:
            return
        first = longer = queue[0]
        if lookahead:
            frames = len(first.position) + lookahead
            position = _joined([one.position for one in queue], frames)
            sequence = _joined([one.sequence for one in queue], frames)
            streams = {name: _joined([one.streams[name] for one in queue], frames) for name in first.streams}
            longer = Chunk(position, sequence, first.advance, streams)
        yield queue.pop(0), longer


@final
class Sweep:
    """Gives each chunk with the network's outputs. It is planned once, and can be iterated many times.

    Streamed data is read on one lane, so that nothing depends on where lanes would start. Without `frames`,
    a chunk has about `rows` in all its lanes. With `whole`, or a bidirectional model, it has whole sequences.
    """

    def __init__(
        self,
        parameters: Parameters,
        examples: Examples,
        mode: Mode,
        lanes: int | None = None,
        frames: int | None = None,
        *,
        rows: int = 512,
        whole: bool = False,
        progress: bool = True,
    ) -> None:
        self.graph, self.examples, self.mode = parameters.graph, examples, mode
        self._progress, self._total = progress, int(examples.offsets[-1])
        lanes = 1 if mode == "streamed" else lanes or _LANES
        if whole or self.graph.latency is None:
            if mode == "streamed":
                raise InputError("this model needs whole sequences, so it cannot run in mode 'streamed'")
            frames, self._lookahead = None, 0
        else:
            self._lookahead = self.graph.lookahead
            frames = frames or max(1, min(rows, _FEWEST_FRAMES), rows // lanes, 4 * self._lookahead)
            frames = min(frames, max(_FEWEST_FRAMES, self._total))
        self._chunker = Chunker(
            examples, lanes=lanes, frames=frames, mode=mode, seed=None, slab_bytes=_SLAB_BYTES
        )
        frames = self._chunker.frames + self._lookahead
        self.network = network = Network(parameters, frames, lanes, labels=longest_transcript(examples))
        self._step = network.program(network.forward, network.carry)
        self.readers = {name: OutputReader(network, name) for name in self.graph.outputs}

    def chunks(self) -> Iterator[Chunk]:
        return self._chunker.epoch(0)

    def __iter__(self) -> Iterator[tuple[Chunk, Mapping[str, Outputs]]]:
        hidden = None if self._progress else True  # None shows the bar on a terminal only
        bar = ProgressBar(total=self._total, unit="frame", unit_scale=True, disable=hidden, leave=False)
        with bar:
            for chunk, longer in _with_lookahead(self.chunks(), self._lookahead):
                self.network.load(longer)
                self._step()
                rows = chunk.position.size
                yield chunk, {name: Outputs(reader, rows) for name, reader in self.readers.items()}
                bar.update(int(chunk.advance.sum()))


class Prediction(NamedTuple):
    """Some frames of a sequence: regression outputs in the user's units, and log-probabilities of classes."""

    sequence: int
    outputs: dict[str, HostArray]  # [frames, width]
    last: bool
    length: int  # of the whole sequence


def at_input_rate(pieces: Iterable[Prediction], every: int, lengths: HostArray) -> Iterator[Prediction]:
    """Repeat a subsampling model's frames `every` times, up to its sequence's length before subsampling."""
    done = 0
    for piece in pieces:
        length = int(lengths[piece.sequence])
        outputs = {name: rows.repeat(every, 0)[: length - done] for name, rows in piece.outputs.items()}
        done = 0 if piece.last else done + len(next(iter(outputs.values())))
        yield piece._replace(outputs=outputs, length=length)


def predictions(sweep: Sweep, names: Sequence[str]) -> Iterator[Prediction]:
    """Yield these outputs for every sequence, even an empty one. Frames that come too early wait."""
    graph, lengths = sweep.graph, np.diff(sweep.examples.offsets)
    left = lengths.copy()
    waiting: dict[int, list[dict[str, HostArray]]] = defaultdict(list)
    for sequence in np.flatnonzero(left == 0).tolist():
        waiting[sequence].append({name: np.empty((0, graph.nodes[name].width), np.float32) for name in names})
    turn = 0
    for chunk, found in sweep:
        outputs = {name: graph.target(name).in_user_units(found[name].predictions) for name in names}
        sequences = chunk.sequence.ravel()
        for sequence in np.unique(sequences[sequences >= 0]).tolist():
            waiting[sequence].append({name: rows[sequences == sequence] for name, rows in outputs.items()})
        while turn in waiting:
            for frames in waiting.pop(turn):
                left[turn] -= len(frames[names[0]])
                yield Prediction(turn, frames, not left[turn], int(lengths[turn]))
            if left[turn]:
                break
            turn += 1
