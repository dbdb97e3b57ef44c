"""Reading a network's outputs. Nothing is computed until it is asked for."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar, cast, final

import numpy as np

from nnlm.backend.codes import Summary
from nnlm.backend.device import Array, HostArray, Program
from nnlm.layers.buffers import LayerIO, Span, Value
from nnlm.network.network import Network

T = TypeVar("T")

_FEWEST_PAIRS, _MOST_PAIRS = 64, 1 << 16  # scores are fetched in blocks of a power of two


@final
class OutputReader:
    """The recorded programs that read one output of one network."""

    def __init__(self, network: Network, name: str) -> None:
        self.network, self.output, self.io = network, network.graph.outputs[name], network.ios[name]
        self._programs: dict[Callable[..., Any], Program] = {}
        self._results: dict[Callable[..., Any], Any] = {}
        self._choosers: dict[int, tuple[Array, Array, Program]] = {}

    def record(self, method: Callable[[LayerIO, Span], T]) -> Program:
        """Return the operations that a method of the output asks for. The first call makes their buffers."""

        def ask() -> None:
            self._results[method] = method(self.io, self.network.span)

        if method not in self._programs:
            self._programs[method] = self.network.program(ask)
        return self._programs[method]

    def run(self, method: Callable[[LayerIO, Span], T]) -> T:
        """Run those operations on the last chunk, and return where their result is."""
        self.record(method)()
        return cast(T, self._results[method])

    def chosen_scores(self, rows: HostArray, symbols: HostArray) -> HostArray:
        ops, count = self.network.ops, len(rows)
        size = max(_FEWEST_PAIRS, 1 << (count - 1).bit_length())
        if size not in self._choosers:
            pairs, scores = ops.zeros(size, 2, dtype=np.int32), ops.zeros(size)
            output, io, all_frames = self.output, self.io, Span(0, self.network.space.frames)
            program = ops.record(lambda: output.chosen_scores(io, all_frames, pairs, scores))
            self._choosers[size] = pairs, scores, program
        pairs, scores, program = self._choosers[size]
        wanted = np.full((size, 2), -1, np.int32)
        wanted[:count, 0], wanted[:count, 1] = rows, symbols
        ops.write(pairs, wanted)
        program()
        return ops.read(scores[:count])


@final
class Outputs:
    """What one output makes of the first `rows` of a chunk. It is valid until the network runs again.

    Rows are time-major: row `t * lanes + lane`. A score is a log-probability plus its row's `ln_z`. Both are
    given less the ln Z that training assumed, so that an NCE output's scores are near its log-probabilities.
    """

    def __init__(self, reader: OutputReader, rows: int) -> None:
        self._reader, self._output, self._rows = reader, reader.output, rows

    def _read(self, value: Value) -> HostArray:
        network = self._reader.network
        return network.ops.read(value[network.span][: self._rows])

    @cached_property
    def predictions(self) -> HostArray:
        """[rows, width]: log-probabilities, or values in normalized units."""
        return self._read(self._reader.run(self._output.predict))

    @cached_property
    def hidden(self) -> HostArray:
        """[rows, width]: the output's own input."""
        return self._read(self._reader.io.input)

    @cached_property
    def ln_z(self) -> HostArray:
        summary = self._read(self._reader.run(self._output.summarize)).astype(np.float64)
        ln_z = summary[:, Summary.MAXIMUM] + np.log(summary[:, Summary.EXP_SUM])
        return np.asarray(ln_z - self._output.assumed_ln_z())

    def all_scores(self) -> HostArray:
        scores = self._read(self._reader.run(self._output.all_scores))
        scores -= self._output.assumed_ln_z()
        return scores

    def log_probs(self, rows: HostArray, symbols: HostArray, normalized: bool = True) -> HostArray:
        """Return that of symbols[i] at rows[i]. Unless `normalized`, no other symbol is looked at."""
        scores = np.empty(len(rows))
        for start in range(0, len(rows), _MOST_PAIRS):
            block = slice(start, start + _MOST_PAIRS)
            scores[block] = self._reader.chosen_scores(rows[block], symbols[block])
        scores -= self._output.assumed_ln_z()
        return scores - self.ln_z[rows] if normalized else scores

    def transcript_losses(self, targets: HostArray) -> tuple[HostArray, HostArray]:
        """Return each row's share of its utterance's loss, and whether that counts."""
        reader, network = self._reader, self._reader.network
        _ = self.predictions  # the losses are worked out from them, on the device
        network.ops.write(reader.io.signal("transcripts", dtype=np.int32)[network.span], targets)
        losses, marks = reader.run(self._output.transcript_losses)
        return self._read(losses), self._read(marks) == 0
