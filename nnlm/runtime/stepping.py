"""Running a model on one sequence as it arrives, with the state in the caller's hands."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.batching.chunker import MAX_POSITION, Chunk
from nnlm.data.corpus.schema import FEATURES, StreamSpec
from nnlm.errors import InputError
from nnlm.formats.text import UNKNOWN
from nnlm.layers.buffers import Purpose, Span
from nnlm.network.network import Network
from nnlm.network.parameters import Parameters
from nnlm.runtime.runner import wired_for_inference

_FRAMES_AT_ONCE = 64


@final
@dataclass(frozen=True)
class State:
    """What a model remembers of a sequence. It is never changed, so it can be continued in several ways."""

    received: int = 0  # input frames
    answered: int = 0  # output frames
    history: Mapping[str, HostArray] = field(default_factory=dict)
    pending: Mapping[str, HostArray] = field(default_factory=dict)  # the last inputs, which are still needed


@final
class Stepping:
    def __init__(self, parameters: Parameters) -> None:
        self.graph = graph = wired_for_inference(parameters.graph)
        if graph.latency is None or graph.needs.initial:
            raise InputError(
                "a bidirectional model, or one with initial streams, takes whole sequences; use predict"
            )
        frames = _FRAMES_AT_ONCE + graph.lookahead
        self._network = network = Network(parameters.shared_with(graph), frames, 1, Purpose.PREDICT)
        self._run = network.program(network.forward, network.carry)
        self._start = network.read_state()
        self._ids = {n: {w: i for i, w in enumerate(graph.schema[n].vocabulary or ())} for n in self.streams}
        self._framing = graph.schema[FEATURES] if FEATURES in graph.needs.inputs else StreamSpec(0)

    @property
    def streams(self) -> list[str]:
        return list(self._network.space.streams)

    def step(
        self, inputs: Mapping[str, HostArray], state: State, final: bool
    ) -> tuple[dict[str, HostArray], State]:
        """`inputs` are ids or normalized values. Returns the outputs of the frames that are now certain."""
        graph, network, every = self.graph, self._network, self._framing.subsample
        held = {name: np.concatenate([state.pending.get(name, new[:0]), new]) for name, new in inputs.items()}
        received = state.received + len(next(iter(inputs.values())))
        origin = received - len(next(iter(held.values())))
        complete = max(0, -(-(received - (0 if final else self._framing.splice_right)) // every))
        answered = complete if final else max(state.answered, complete - graph.lookahead)

        pieces = {name: [np.empty((0, graph.nodes[name].width), network.ops.real)] for name in graph.outputs}
        network.write_state(state.history or self._start)
        for first in range(state.answered, answered, _FRAMES_AT_ONCE):
            count = min(_FRAMES_AT_ONCE, answered - first)
            frames = np.arange(first, min(complete, first + count + graph.lookahead))[:, None]
            streams = {}
            for name, values in held.items():
                spec = graph.schema[name]
                rows = np.clip(
                    frames * every + np.arange(-spec.splice_left, spec.splice_right + 1), 0, received - 1
                )
                streams[name] = values[rows - origin].reshape(len(frames), 1, *[-1] * (values.ndim - 1))
            position = np.minimum(frames, MAX_POSITION).astype(np.int32)
            network.load(Chunk(position, np.zeros_like(frames), np.array([count], np.int32), streams))
            self._run()
            for name, output in graph.outputs.items():
                pieces[name] += output.measure(network.ios[name], Span(0, count)).values()

        needed = max(0, answered * every - self._framing.splice_left - origin)
        pending = {name: values[needed:] for name, values in held.items()}
        outputs = {
            name: graph.schema[output.stream].in_user_units(np.concatenate(pieces[name]))
            for name, output in graph.outputs.items()
        }
        return outputs, State(received, answered, network.read_state(), pending)

    def encode(self, given: Mapping[str, object]) -> dict[str, HostArray]:
        """From the user's symbols and units. Past targets that are not given are unknown."""
        encoded = {name: self._encode(name, given[name]) for name in self.streams if name in given}
        lengths = set(map(len, encoded.values()))
        if len(lengths) != 1 or not set(self.graph.needs.inputs) <= given.keys() <= set(self.streams):
            raise InputError(
                f"give equally many frames of each of the model's inputs: {', '.join(self.streams)}"
            )
        absent = [name for name in self.streams if name not in given]
        return encoded | {name: np.full((*lengths, self.graph.schema[name].width), np.nan) for name in absent}

    def _encode(self, name: str, given: object) -> HostArray:
        spec, values = self.graph.schema[name], np.asarray(given)
        if not values.size:  # as when a stream ends, and only the held-back outputs are wanted
            return np.empty(0, np.int32) if spec.symbolic else np.empty((0, spec.width))
        if spec.symbolic:
            if values.dtype.kind == "U" and values.ndim == 1:
                known = self._ids[name]
                values = np.array([known.get(word, known.get(UNKNOWN, -1)) for word in values.tolist()])
            if (
                values.ndim != 1
                or values.dtype.kind not in "iu"
                or values.min() < 0
                or values.max() >= spec.width
            ):
                raise InputError(
                    f"'{name}' takes a list of the model's symbols, or of ids below {spec.width}"
                )
            return values.astype(np.int32)
        values = values[:, None] if values.ndim == 1 and spec.width == 1 else values
        if values.dtype.kind not in "iuf" or values.shape[1:] != (spec.width,):
            raise InputError(
                f"'{name}' takes numbers [frames, {spec.width}], not {values.dtype} {values.shape}"
            )
        if np.isinf(values).any() or (name in self.graph.needs.inputs and np.isnan(values).any()):
            raise InputError(f"'{name}' must be finite")
        return spec.normalized(values.astype(np.float64))
