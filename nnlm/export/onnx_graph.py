"""From a graph's stages to ONNX nodes."""

from collections.abc import Mapping
from typing import final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.export.onnx_layers import FormContext, form_of, runs_by_frame
from nnlm.export.onnx_scope import Main, Operand, Scan, Scope
from nnlm.export.onnx_streams import Interface, Signal, Streams
from nnlm.network.graph import Graph
from nnlm.network.nodes import Node, Stage, model_error


@final
class Translation:
    """Adds a whole network to `main`. `given` is as for Streams."""

    def __init__(
        self, main: Main, graph: Graph, parameters: Mapping[str, HostArray], given: Mapping[str, str]
    ) -> None:
        self._main, self._graph, self._parameters = main, graph, parameters
        self._interface = Interface(graph)
        self._streams = Streams(main, graph, self._interface, given)
        self._signals: dict[str, Signal] = {}
        for stage in graph.stages:
            self._add_stage(stage)

    def output(self, name: str, no_frame: Operand = np.nan) -> str:
        """Batch first, and in the user's units. `no_frame` fills the rows that stand for none."""
        main, delay = self._main, self._interface.delay
        spec = self._graph.schema[self._graph.outputs[name].stream]
        x = self._streams.aligned(self._signals[name], delay)
        if spec.shift is not None and spec.scale is not None:
            x = main.op("Add", main.op("Mul", x, spec.scale.astype(float)), spec.shift.astype(float))
        if self._interface.marker:
            x = main.op("Where", self._streams.is_frame(delay), x, no_frame)
        return main.swapped(x)

    def _add_stage(self, stage: Stage) -> None:
        nodes, streams = [self._graph.nodes[name] for name in stage.names], self._streams
        outside = {
            (s.name, s.stream): (streams.signals if s.stream else self._signals)[s.name]
            for node in nodes
            for s in node.sources
            if s.stream or s.name not in stage.names
        }
        delay = max((signal.delay for signal in outside.values()), default=0)
        scope = Scan(self._main) if stage.loop or runs_by_frame(nodes[0].layer, delay) else self._main
        values = {key: scope.bring(streams.aligned(s, delay), s.width) for key, s in outside.items()}
        if isinstance(scope, Scan) and not outside:
            scope.bring(streams.age(0), 1)  # something must tell it the number of frames

        lagged = sorted((s for node in nodes for s in node.sources if s.lag), key=lambda s: s.lag)
        reach = {s.name: s.lag for s in lagged}  # the longest lag of each
        # A loop's own signals are read from their delay lines before this frame's values exist.
        lines = {
            name: scope.state(frames, self._graph.nodes[name].width)
            if name in stage.names
            else scope.cut(scope.window(values[name, False], self._graph.nodes[name].width, frames), 0, -1)
            for name, frames in reach.items()
        }
        for node in nodes:
            inputs = [
                scope.cut(lines[s.name], reach[s.name] - s.lag, 1 - s.lag)
                if s.lag
                else values[s.name, s.stream]
                for s in node.sources
            ]
            values[node.name, False] = self._add_node(scope, node, inputs, delay)
        for name in (name for name in stage.names if name in lines):
            scope.keep(lines[name], scope.cut(scope.joined([lines[name], values[name, False]], axis=0), 1))

        results = [values[node.name, False] for node in nodes]
        if isinstance(scope, Scan):
            results = scope.finish([(x, node.width) for x, node in zip(results, nodes, strict=True)])
        for x, node in zip(results, nodes, strict=True):
            self._signals[node.name] = Signal(x, node.width, delay + node.layer.future() * streams.streaming)

    def _add_node(self, scope: Scope, node: Node, inputs: list[str], delay: int) -> str:
        if not (form := form_of(type(node.layer))):
            raise model_error(node.name, f"'{node.layer.type}' has no ONNX form; export safetensors")
        weights = {role: self._parameters[name] for role, name in node.parameters.items()}
        return form(node.layer, FormContext(scope, self._streams, inputs, node.width, weights, delay))
