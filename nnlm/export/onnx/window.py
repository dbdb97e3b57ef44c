"""A network without feedback as a function of its last input frames, with fixed shapes and no state.

Every frame in the window exists, so nothing is padded or masked. Each layer makes only the frames that later
ones read.
"""

from collections.abc import Mapping
from typing import NamedTuple, final

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import FEATURES
from nnlm.export.onnx.scopes import Main
from nnlm.export.onnx.translation import Interface, Streams, normalized
from nnlm.layers.buffers import OnnxIO
from nnlm.network.graph import Graph
from nnlm.network.nodes import Node, blame, model_error


@final
class _Frames(NamedTuple):
    """A range of frames, both ends included, counted from the output's own."""

    first: int
    last: int


@final
class _WindowScope(Main):
    def window(self, x: str, width: int, frames: int) -> str:
        return x  # the earlier frames are in it already

    def state(self, frames: int, width: int) -> str:
        raise ValueError("it keeps a state, and this format has none")


@final
class _WindowIO(OnnxIO):
    def masked(self, x: str, first: int = 0) -> str:
        return x

    def age(self) -> str:
        raise ValueError("it needs to know where the recording starts, which this format does not tell")


@final
class Window:
    """What one output reads of the features, which must be the model's only input and not subsampled."""

    def __init__(self, graph: Graph, output: str) -> None:
        self._graph, self._output = graph, output
        # A signal is known by its name, and by whether it is a stream.
        self._needed = dict.fromkeys([(output, False), (FEATURES, True)], _Frames(0, 0))
        self._nodes: list[Node] = []
        for nodes, loop in reversed(graph.stages):
            for node in (node for node in nodes if (node.name, False) in self._needed):
                if loop or node.layer.own_history:
                    cause = "it is recurrent, and this format has no state; use fsmn or dfsmn layers"
                    raise model_error(node.owner, cause)
                self._nodes.insert(0, node)
                for source in range(len(node.sources)):
                    key, read = self._read_by(node, source)
                    known = self._needed.get(key, read)
                    self._needed[key] = _Frames(min(known.first, read.first), max(known.last, read.last))
        spec, (first, last) = graph.framing, self._needed[FEATURES, True]
        self.past = spec.splice_left - first  # input frames before the output's own
        self.frames = self.past + 1 + last + spec.splice_right

    def translate(self, parameters: Mapping[str, HostArray]) -> tuple[Main, str]:
        """Start a model whose input is [1, frames, width]. Also returns the output, [1, 1, width]."""
        graph, main, spec = self._graph, _WindowScope(stateful=False), self._graph.framing
        x = main.swapped(normalized(main, main.input(FEATURES, [1, self.frames, spec.width]), spec))
        left, right = spec.splice_left, spec.splice_right
        if left or right:
            x = main.joined([main.cut(x, offset + left, offset - right) for offset in spec.splice_offsets])
        signals = {(FEATURES, True): x}

        def cut_for(node: Node, source: int) -> str:
            key, read = self._read_by(node, source)
            early, late = read.first - self._needed[key].first, self._needed[key].last - read.last
            return main.cut(signals[key], early, -late) if early or late else signals[key]

        # The layers ask these only about the model as a whole, so their operators can go elsewhere.
        streams = Streams(Main(stateful=True), graph, Interface(graph), {FEATURES: FEATURES})
        for node in self._nodes:
            inputs = [cut_for(node, source) for source in range(len(node.sources))]
            weights = {role: parameters[name] for role, name in node.parameters.items()}
            io = _WindowIO(main, streams, inputs, node.width, weights, delay=0)
            with blame(node):
                signals[node.name, False] = node.layer.onnx(io)
        return main, signals[self._output, False]

    def _read_by(self, node: Node, source: int) -> tuple[tuple[str, bool], _Frames]:
        """Return one of a node's sources, and the frames of it from which the node makes those needed."""
        (name, lag, stream), (first, last) = node.sources[source], self._needed[node.name, False]
        return (name, stream), _Frames(first - node.layer.history(source), last + node.layer.future() - lag)
