"""A graph with buffers for chunks up to one shape, and the passes over it."""

import copy
import zlib
from collections.abc import Callable, Iterator, Mapping, Set
from functools import lru_cache, partial
from typing import final

import numpy as np

from nnlm.backend.device import Array, HostArray, Program
from nnlm.backend.ops import Temporaries
from nnlm.data.batching.chunker import Chunk
from nnlm.data.corpus.schema import training_mask
from nnlm.layers.buffers import DeviceParameter, LayerIO, Span, Value, Workspace
from nnlm.network.nodes import Connection, Node
from nnlm.network.parameters import Gradients, Parameters

_LENGTHS_KEPT = 64  # `padded_length` gives 16 for each doubling


@final
class Network:
    """A graph's buffers on a device. With `gradients`, it is for training.

    forward, tally, backward and carry only ask for operations: record them once, with `program`.
    `input_errors` and `history_errors` also work out the error of the real-valued inputs, and of the state
    carried in. `labels` is the most in a CTC transcript. With fewer `rows` than frames * lanes, the longest
    chunks have fewer lanes. `skip_frozen` leaves out the gradients of frozen layers. `narrow` names the
    signals to store in bfloat16. With `slides`, large histories slide, and `carry` leaves them to a `Slider`.

    If `staggered`, each layer runs late by its lookahead, so that a chunk needs no frames after its own. The
    positions then start `graph.lookahead` frames before the chunk.
    """

    def __init__(
        self,
        parameters: Parameters,
        frames: int,
        lanes: int,
        gradients: Gradients | None = None,
        *,
        rows: int | None = None,
        labels: int | None = None,
        error_clip: float | None = None,
        input_errors: bool = False,
        history_errors: bool = False,
        skip_frozen: bool = False,
        staggered: bool = False,
        narrow: Set[str] = frozenset(),
        slides: bool = False,
    ) -> None:
        self.ops = parameters.ops
        self.graph = graph = parameters.graph
        rows = rows or frames * lanes
        training = gradients is not None
        self.space = space = Workspace(
            self.ops, graph.schema, frames, lanes, training, error_clip, history_errors, rows, narrow, slides
        )
        self.span = Span(0, frames)
        space.use_lanes(rows // frames)
        space.labels = frames if labels is None else labels
        self._input_errors = input_errors
        self._delays = graph.lookaheads if staggered else dict.fromkeys(graph.nodes, 0)
        if staggered:
            space.position = space.new_value("position", lags=[graph.lookahead], dtype=np.int32)
        frozen = {name for name, owner in graph.owners.items() if owner.layer.overrides().get("frozen")}
        self._skipped = {
            name
            for name, node in graph.nodes.items()
            if skip_frozen and node.parameters and frozen.issuperset(node.parameters.values())
        }
        self._plan_values()
        for key, constant in graph.initial_states.items():
            space.constants[key] = self.ops.array(constant)
        for key, initial in graph.needs.initial.items():
            space.stream(key, initial.frames * initial.units.width)
        nothing = self.ops.zeros(0)
        if gradients:
            views = gradients.of
        else:
            views = {name: DeviceParameter(parameters.view(name), nothing) for name in graph.parameters}
        self.ios: dict[str, LayerIO] = {}
        for name, node in graph.nodes.items():
            own = {role: views[full_name] for role, full_name in node.parameters.items()}
            inputs = list(map(self._value, node.sources))
            self.ios[name] = LayerIO(name, zlib.crc32(name.encode()), space, inputs, own)
            if self._delays[name]:
                self._stagger(node)

    def _wait(self, node: Node, source: Connection) -> int:
        """How many frames later than its source a layer runs."""
        return 0 if source.stream else self._delays[node.name] - self._delays[source.name]

    def _stagger(self, node: Node) -> None:
        """Show a layer its inputs and positions as they were that much earlier."""
        io = self.ios[node.name]
        io.inputs = [self._value(source).delayed(self._wait(node, source)) for source in node.sources]
        io.space, io.frames_ahead = copy.copy(self.space), node.layer.future()
        io.space.position = self.space.position.delayed(self._delays[node.name])

    def _plan_values(self) -> None:
        graph, nodes = self.graph, self.graph.nodes
        lags = {name: set(range(node.layer.own_history + 1)) for name, node in nodes.items()}
        looped = [node for stage in graph.stages if stage.loop for node in stage.nodes]
        piecewise = {node.name for node in looped} | {s.name for node in looped for s in node.sources}
        for node in nodes.values():
            for index, source in enumerate(node.sources):
                if not source.stream:
                    wait = self._wait(node, source)
                    lags[source.name].update(wait + lag for lag in node.layer.input_lags(index))
        for name, node in nodes.items():
            if name not in graph.losses or graph.losses[name].readable:
                learns = self._input_errors or any(nodes[n].parameters for n in graph.upstream(name) | {name})
                cleared = name in piecewise or self.space.history_errors
                dtype = self.space.storage(name)
                self.space.values[name] = self.space.new_value(
                    node.owner, node.width, lags=lags[name], error=learns, cleared=cleared, dtype=dtype
                )

    def _value(self, source: Connection) -> Value:
        if not source.stream:
            return self.space.values[source.name]
        spec = self.graph.schema[source.name]
        return self.space.stream(source.name, None if spec.symbolic else spec.input_width, self._input_errors)

    def _io(self, node: Node) -> LayerIO:
        """Return a layer's buffers. A profile counts the operations that follow with this layer."""
        self.ops.label = node.owner
        return self.ios[node.name]

    def program(self, *steps: Callable[[], None], temporary: Temporaries = tuple) -> Program:
        """Runs the steps on the chunk last loaded, whatever its length.

        Loops over frames are not unrolled, so a length costs a few kilobytes, and only the latest are kept.
        """

        @lru_cache(_LENGTHS_KEPT)
        def recorded(span: Span) -> Program:
            return self.ops.record(*steps, temporary=temporary)

        recorded(self.span)
        return lambda: recorded(self.span)()

    def load(self, chunk: Chunk) -> None:
        self.span = span = Span(0, len(chunk.position))
        if chunk.place:
            self.space.use_lanes(len(chunk.advance))
            self.space.first_lane, self.space.all_lanes = chunk.place
        self.ops.write(self.space.position[span], chunk.position)
        self.ops.write(self.space.advance, chunk.advance)
        for name, value in self.space.streams.items():
            self.ops.write(value[span], chunk.streams[name])
        scored = chunk.position >= self.graph.warmup
        if self.space.training and (mask := training_mask(chunk.streams)) is not None:
            scored &= mask
        for name, value in self.space.targets.items():
            targets = chunk.streams[name]
            if targets.ndim == 2:
                self.ops.write(value[span], np.where(scored, targets, -1))
            else:
                self.ops.write(value[span], np.where(scored[..., None], targets, np.nan))

    def forward(self) -> None:
        for nodes, loop in self.graph.stages:
            if loop:
                self.space.each_frame(self.span, partial(self._pass_forward, nodes))
            else:
                self._pass_forward(nodes, self.span)

    def _pass_forward(self, nodes: list[Node], span: Span) -> None:
        for node in nodes:
            io = self._io(node)
            node.layer.forward(io, Span(span.start, span.stop + io.frames_ahead))

    def tally(self, status: Array) -> None:
        for name, output in self.graph.outputs.items():
            output.tally(self._io(self.graph.nodes[name]), self.span, status)

    def backward(self, seed: Callable[[], None] | None = None) -> None:
        """Truncated BPTT: add the gradient of the summed loss, with the carried history as a constant.

        With `seed`, the errors that it adds are passed back in place of the losses'.
        """
        for value in (*self.space.streams.values(), *self.space.values.values()):
            if value.cleared:
                self.ops.label = value.owner
                read_back = value.history if self.space.history_errors else 0  # else nothing reads those
                self.ops.clear(value.error(self.span.with_history(read_back)))
        if seed:
            seed()
        else:
            for name, output in self.graph.losses.items():
                output.inject(self._io(self.graph.nodes[name]), self.span)
        values = self.space.values
        for stage in reversed(self.graph.stages):
            nodes = [
                node
                for node in reversed(stage.nodes)
                if (values[node.name].wants_error if node.name in values else not seed)
            ]
            if stage.loop:
                self.space.each_frame_backward(self.span, partial(self._pass_back, nodes))
            else:
                self._pass_back(nodes, self.span)
            for node in nodes:
                if node.name not in self._skipped:
                    node.layer.gradients(self._io(node), self.span)
                if node.name in values:
                    values[node.name].release()

    def _pass_back(self, nodes: list[Node], span: Span) -> None:
        for node in nodes:
            io = self._io(node)
            # Implied nodes only pass errors on, and layers with a history clip frame by frame.
            if node.name in self.space.values and not node.implied_by and not node.layer.own_history:
                io.clip_error(io.output, span)
            node.layer.backward(io, span)

    def carry(self) -> None:
        """Make each lane's last real frames the history of the next chunk."""
        for value in self.stateful().values():
            if not value.slides:
                self.ops.label = value.owner
                self.ops.carry(value.data, value.history, self.space.advance)

    def stateful(self) -> dict[str, Value]:
        return {name: value for name, value in self.space.values.items() if value.history}

    def within_a_step(self) -> Iterator[Array]:
        """The buffers that a training step fills for its own use."""
        yield from (value.data for value in self.space.values.values() if not value.history)
        yield from (errors for spares in self.space.spare_errors.values() for errors in spares)

    def read_state(self) -> dict[str, HostArray]:
        """Return the carried history of each signal that has one: [frames * lanes, width]."""
        return {name: self.ops.read(value[value.past]) for name, value in self.stateful().items()}

    def write_state(self, state: Mapping[str, HostArray]) -> None:
        for name, value in self.stateful().items():
            self.ops.write(value[value.past], state[name])
