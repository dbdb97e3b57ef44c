"""Running a model over a corpus, without training it."""

from collections.abc import Iterator
from typing import Literal, TypeAlias

from tqdm import tqdm

from nnlm.backend.device import HostArray
from nnlm.data.chunker import Chunk, Chunker
from nnlm.data.examples import Examples
from nnlm.layers.buffers import Purpose
from nnlm.network.graph import Graph
from nnlm.network.network import Network
from nnlm.network.parameters import Parameters
from nnlm.network.wire import ALL_FRAMES

Mode: TypeAlias = Literal["unordered", "streamed"]
Findings: TypeAlias = dict[str, dict[str, HostArray]]  # by output; each has a row a frame, time-major

_LANES, _FRAMES = 16, 32


def wired_for_inference(graph: Graph, known: int | None = None) -> Graph:
    """A model that reads past targets gets the true ones, or only the first `known` of each sequence.

    Where it has none, it reads its own predictions.
    """
    if graph.target_lag or known is not None:
        return Graph(graph.model, graph.schema, ALL_FRAMES if known is None else known)
    return graph


class Runner:
    """Streamed data is read on one lane, so that nothing depends on where lanes would start."""

    purpose = Purpose.EVALUATE

    def __init__(
        self,
        parameters: Parameters,
        mode: Mode,
        lanes: int | None = None,
        frames: int | None = None,
        known: int | None = None,
    ) -> None:
        graph = wired_for_inference(parameters.graph, known)
        self.graph, self.mode = graph, mode
        lanes = 1 if mode == "streamed" else lanes or _LANES
        frames = frames or max(_FRAMES, _LANES * _FRAMES // lanes)
        self.network = Network(parameters.shared_with(graph), frames, lanes, self.purpose)
        self._step = self.network.program(self.network.forward, self.network.carry)

    def chunks(self, examples: Examples) -> Iterator[tuple[Chunk, Findings]]:
        network, space, total = self.network, self.network.space, int(examples.offsets[-1])
        chunker = Chunker(examples, lanes=space.lanes, frames=space.frames, mode=self.mode, seed=None)
        outputs = self.graph.outputs.items()
        with tqdm(total=total, unit="frame", unit_scale=True, disable=None, leave=False) as bar:
            for chunk in chunker.epoch(0):
                network.load(chunk)
                self._step()
                yield (
                    chunk,
                    {name: layer.measure(network.wirings[name], network.span) for name, layer in outputs},
                )
                bar.update(int(chunk.advance.sum()))
