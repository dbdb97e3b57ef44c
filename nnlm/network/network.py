"""A graph with buffers for one chunk shape, and the passes over it."""

import zlib
from collections.abc import Iterator, Mapping
from typing import final

import numpy as np

from nnlm.backend.device import Array, HostArray
from nnlm.data.chunker import Chunk
from nnlm.layers.base import Layer
from nnlm.layers.buffers import Parameter, Purpose, Span, Value, Wiring, Workspace
from nnlm.network.parameters import Gradients, Parameters
from nnlm.network.schedule import Stage


@final
class Network:
    """forward, tally, backward and carry only ask for operations: record them once, with Ops.record."""

    def __init__(
        self,
        parameters: Parameters,
        frames: int,
        lanes: int,
        purpose: Purpose,
        gradients: Gradients | None = None,
    ) -> None:
        self.ops = parameters.ops
        self.graph = graph = parameters.graph
        self.space = Workspace(self.ops, graph.schema, frames, lanes, purpose)
        self.span = Span(0, frames)
        self._advance = self.ops.zeros(lanes, dtype=np.int32)
        self._plan_values()
        nothing = self.ops.zeros(0)
        views = (
            gradients.of
            if gradients
            else {n: Parameter(parameters.view(n), nothing) for n in graph.parameters}
        )
        self.wirings = {
            name: Wiring(
                name,
                zlib.crc32(name.encode()),
                self.space,
                [self.space.symbols(s.name) if s.stream else self.space.values[s.name] for s in node.sources],
                {role: views[full_name] for role, full_name in node.parameters.items()},
            )
            for name, node in graph.nodes.items()
        }

    def _plan_values(self) -> None:
        nodes = self.graph.nodes
        history = {name: node.layer.own_history for name, node in nodes.items()}
        piecewise = {name for stage in self.graph.stages if stage.loop for name in stage.names}
        for node in [nodes[name] for name in piecewise]:
            piecewise.update(source.name for source in node.sources)
        for node in nodes.values():
            for index, source in enumerate(node.sources):
                if not source.stream:
                    history[source.name] = max(history[source.name], node.layer.history(index))
        for name, node in nodes.items():
            if name not in self.graph.outputs:
                learns = any(nodes[other].parameters for other in self.graph.upstream(name) | {name})
                self.space.values[name] = self.space.new_value(
                    node.width, history=history[name], error=learns, cleared=name in piecewise
                )

    def _layers(self, stage: Stage) -> list[tuple[Layer, Wiring]]:
        return [(self.graph.nodes[name].layer, self.wirings[name]) for name in stage.names]

    def _spans(self, stage: Stage) -> list[Span]:
        return self.span.frames() if stage.loop else [self.span]

    def load(self, chunk: Chunk) -> None:
        self.ops.write(self.space.position.data, chunk.position)
        self.ops.write(self._advance, chunk.advance)
        for name, value in self.space.streams.items():
            self.ops.write(value.data, chunk.streams[name])

    def forward(self) -> None:
        for stage in self.graph.stages:
            for span in self._spans(stage):
                for layer, io in self._layers(stage):
                    layer.forward(io, span)

    def tally(self, status: Array) -> None:
        for name, output in self.graph.outputs.items():
            output.tally(self.wirings[name], self.span, status)

    def backward(self) -> None:
        """Truncated BPTT: add the gradient of the summed loss, with the carried history as a constant."""
        for value in self.space.values.values():
            value.written = False
            if value.errors and value.cleared:
                self.ops.clear(value.errors)
        for stage in reversed(self.graph.stages):
            layers = [
                (layer, io)
                for layer, io in reversed(self._layers(stage))
                if io.name in self.graph.outputs or io.output.wants_error
            ]
            for span in reversed(self._spans(stage)):
                for layer, io in layers:
                    layer.backward(io, span)
            for layer, io in layers:
                layer.gradients(io, self.span)

    def carry(self) -> None:
        """Make each lane's last real frames the history of the next chunk."""
        for _, value in self._stateful():
            self.ops.carry(value.data, value.history, self._advance)

    def _stateful(self) -> Iterator[tuple[str, Value]]:
        return ((name, value) for name, value in self.space.values.items() if value.history)

    def read_state(self) -> dict[str, HostArray]:
        """The carried history of each signal that has one: [frames * lanes, width]."""
        return {name: self.ops.read(value[Span(-value.history, 0)]) for name, value in self._stateful()}

    def write_state(self, state: Mapping[str, HostArray]) -> None:
        for name, value in self._stateful():
            self.ops.write(value[Span(-value.history, 0)], state[name])
