"""Running a model over a corpus, without training it."""

from collections.abc import Iterator
from typing import Literal, TypeAlias

import numpy as np
from tqdm import tqdm

from nnlm.backend.device import HostArray
from nnlm.data.batching.aligned import longest_transcript
from nnlm.data.batching.chunker import Chunk, Chunker
from nnlm.data.batching.examples import Examples
from nnlm.errors import InputError
from nnlm.layers.base import UNBOUNDED
from nnlm.layers.buffers import Purpose, Span
from nnlm.network.graph import Graph
from nnlm.network.network import Network
from nnlm.network.nodes import ALL_FRAMES
from nnlm.network.parameters import Parameters
from nnlm.runtime.overlap import with_lookahead

Mode: TypeAlias = Literal["unordered", "streamed"]
Findings: TypeAlias = dict[str, dict[str, HostArray]]  # by output; each has a row a frame, time-major

_LANES, _FRAMES = 16, 32
_SLAB_BYTES = 1 << 20


def wired_for_inference(graph: Graph, known: int | None = None) -> Graph:
    """A model that reads past targets gets the true ones, or only the first `known` of each sequence.

    Where it has none, it reads its own predictions.
    """
    if graph.target_lag or known is not None:
        return Graph(graph.model, graph.schema, ALL_FRAMES if known is None else known)
    return graph


class Runner:
    """Streamed data is read on one lane, so that nothing depends on where lanes would start.

    Only a bidirectional model, and CTC's loss, need whole sequences. All else runs in chunks.
    """

    purpose = Purpose.EVALUATE
    shows_progress = True
    chunk_frames = _LANES * _FRAMES  # in all lanes together

    def __init__(
        self,
        parameters: Parameters,
        mode: Mode,
        lanes: int | None = None,
        frames: int | None = None,
        known: int | None = None,
    ) -> None:
        self.graph = graph = wired_for_inference(parameters.graph, known)
        self.mode, self._parameters = mode, parameters.shared_with(graph)
        self._lanes = 1 if mode == "streamed" else lanes or _LANES
        self._frames: int | None = frames or max(
            _FRAMES, self.chunk_frames // self._lanes, 4 * graph.lookahead
        )
        self._planned: tuple[int, int | None] | None = None
        if graph.lookahead >= UNBOUNDED or (graph.needs.transcripts and self.purpose is Purpose.EVALUATE):
            if mode == "streamed":
                raise InputError("this model needs whole sequences, so it cannot run in mode 'streamed'")
            self._frames = None

    def _plan(self, frames: int, labels: int | None) -> None:
        if self._planned != (frames, labels):
            self._planned = frames, labels
            self.network = Network(self._parameters, frames, self._lanes, self.purpose, labels=labels)
            self._step = self.network.program(self.network.forward, self.network.carry)

    def chunks(self, examples: Examples) -> Iterator[tuple[Chunk, Findings]]:
        frames = self._frames and min(self._frames, max(_FRAMES, int(examples.offsets[-1])))
        chunker = Chunker(
            examples, lanes=self._lanes, frames=frames, mode=self.mode, seed=None, slab_bytes=_SLAB_BYTES
        )
        lookahead = self.graph.lookahead if frames else 0
        self._plan(chunker.frames + lookahead, longest_transcript(examples))
        ios, outputs = self.network.ios, self.graph.outputs.items()
        with tqdm(
            total=int(examples.offsets[-1]),
            unit="frame",
            unit_scale=True,
            disable=None if self.shows_progress else True,
            leave=False,
        ) as bar:
            for chunk, longer in with_lookahead(chunker.epoch(0), lookahead):
                self.network.load(longer)
                self._step()
                span = Span(0, len(chunk.position))
                yield chunk, {name: layer.measure(ios[name], span) for name, layer in outputs}
                bar.update(int(np.sum(chunk.advance)))
