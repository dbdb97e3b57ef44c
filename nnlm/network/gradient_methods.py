"""The two ways to a gradient: backpropagation through a chunk, and real-time recurrent learning.

RTRL carries exact gradients forward in time.
A lane's state s is the history of its delay lines, and its sensitivity is P = ds/dw. For one frame, a
backward pass from the loss, and one from each new state element, give their derivatives by the old state (J)
and by the weights (D). Then J P + D holds the loss's gradient, and the new rows of P.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, final

import numpy as np

from nnlm.backend.device import Array, Call, Loop, Program
from nnlm.data.batching.chunker import Chunk
from nnlm.errors import InputError
from nnlm.layers.buffers import Span, Value
from nnlm.network.network import Network
from nnlm.network.parameters import Gradients, Parameters
from nnlm.network.storage import Slider

_FRAME = Span(0, 1)
_BYTES_A_CALL = 1000  # on the host, for each recorded operation; a backward pass has about four a layer


@final
class Bptt:
    """`update` asks for an optimizer's step, given [seed, step]. It is recorded into the same program.

    Where each chunk holds `whole` sequences, no history is carried.
    """

    def __init__(
        self, network: Network, status: Array, update: Callable[[Array], None], whole: bool = False
    ) -> None:
        self.network, self._whole = network, whole
        passes = [network.forward, lambda: network.tally(status), network.backward]
        passes += [] if whole else [network.carry]
        self._steps = {False: passes, True: [*passes, lambda: update(network.space.random)]}
        self._programs: dict[tuple[int, ...], Program] = {}
        network.ops.collect(*passes)  # which makes the buffers
        self.slider = Slider(network)
        for place in reversed(self.slider.places):
            network.space.slid = place
            self._program(update=True)

    def _program(self, update: bool) -> Program:
        """Return the step for the lanes in use, at the place where the signals have slid to."""
        network, space = self.network, self.network.space
        key = update, space.lanes, space.first_lane, space.all_lanes, space.slid
        if key not in self._programs:
            self._programs[key] = network.program(*self._steps[update], temporary=network.within_a_step)
        return self._programs[key]

    def run(self, chunk: Chunk, random: tuple[int, int], update: bool) -> None:
        self.network.load(chunk)
        self.network.ops.write(self.network.space.random, random)
        self._program(update)()
        self.slider.move_on(chunk.advance)

    def calls(self, chunk: Chunk) -> list[Call | Loop]:
        """What a step on this chunk consists of."""
        self.network.load(chunk)
        return self.network.ops.plan(*self._steps[True], temporary=self.network.within_a_step)

    def read_state(self) -> Mapping[str, Any]:
        """Return the history. On the leader it is that of all ranks' lanes, as one rank would have it."""
        if self._whole:
            return {}
        space = self.network.space
        own = {
            name: rows.reshape(-1, space.lanes, rows.shape[1])
            for name, rows in self.network.read_state().items()
        }
        parts = space.ops.device.ranks.gather(own)
        return {
            name: np.concatenate([part[name] for part in parts], 1).reshape(-1, own[name].shape[2])
            for name in own
        }

    def write_state(self, state: Mapping[str, Any]) -> None:
        if self._whole:
            return
        space = self.network.space
        own = slice(space.first_lane, space.first_lane + space.lanes)
        self.network.write_state(
            {name: rows.reshape(-1, space.all_lanes, rows.shape[1])[:, own] for name, rows in state.items()}
        )


@final
class _RtrlLane:
    def __init__(self, parameters: Parameters, scratch: Gradients) -> None:
        self.ops, self._scratch = parameters.ops, scratch.flat
        self.network = Network(parameters, 1, 1, scratch, history_errors=True)
        self.network.program(self.network.forward)  # layers make their own delay lines on first use
        self.state = {name: value for name, value in self.network.stateful().items() if value.wants_error}
        self.fresh = sum(value.width for value in self.state.values())
        self.rows = sum((value.history + 1) * value.width for value in self.state.values())

    def record(self, derivatives: Array, gradient: Array, status: Array) -> None:
        """derivatives: [1 + fresh, weights], which all lanes may share. Its first row is the loss's."""
        self._derivatives = derivatives
        zeros, weights = self.ops.zeros, len(self._scratch)
        # Like the signal itself, a sensitivity has the history's frames and then the new one.
        self.sensitivities = {
            name: zeros((v.history + 1) * v.width, weights) for name, v in self.state.items()
        }
        self._jacobians = {name: zeros(1 + self.fresh, v.history * v.width) for name, v in self.state.items()}
        self.frame = partial(self._frame, gradient, status)
        self.step = self.network.program(self.frame)

    def _differentiate(self, row: int, seed: Callable[[], None] | None) -> None:
        self.ops.clear(self._scratch)
        self.network.backward(seed)
        self.ops.total(self._scratch, None, self._derivatives[row : row + 1], add=False)
        for name, value in self.state.items():
            self.ops.total(value.error(value.past), None, self._jacobians[name][row : row + 1], add=False)

    def _seed(self, value: Value, column: int, one: Array) -> None:
        self.ops.total(one, None, value.error(_FRAME).flat[column : column + 1], add=True)

    def _frame(self, gradient: Array, status: Array) -> None:
        ops, one, one_frame = self.ops, self.ops.array([1]), self.ops.array([1], np.int32)
        self.network.forward()
        self.network.tally(status)
        seeds = [
            partial(self._seed, v, column, one) for v in self.state.values() for column in range(v.width)
        ]
        for row, seed in enumerate([None, *seeds]):
            self._differentiate(row, seed)
        for name, jacobian in self._jacobians.items():
            ops.gemm(jacobian, self.sensitivities[name][: jacobian.shape[1]], self._derivatives, add=True)
        ops.total(self._derivatives[:1], None, gradient, add=True)
        row = 1
        for name, value in self.state.items():
            frames = self.sensitivities[name].view(value.history + 1, value.width * len(gradient))
            ops.total(self._derivatives[row : row + value.width], None, frames[value.history :], add=False)
            ops.carry(frames, value.history, one_frame)
            row += value.width
        self.network.carry()


@final
class Rtrl:
    """Has Bptt's interface. Weight gradients sum over lanes, so each lane is a network of its own."""

    def __init__(
        self,
        parameters: Parameters,
        gradients: Gradients,
        lanes: int,
        status: Array,
        update: Callable[[Array], None],
    ) -> None:
        if parameters.graph.trains_on_whole_sequences:
            raise InputError(
                "training.gradient: rtrl needs a causal model, and this one looks ahead or uses ctc "
                "or maxpool; use bptt"
            )
        assert not any(spec.rows for spec in parameters.graph.parameters.values()), "needs a dense Graph"
        self._ops = ops = parameters.ops
        self._all_lanes, self._own = lanes, ops.device.ranks.lanes(lanes)
        scratch, lanes = Gradients(parameters, 1), len(self._own)
        first = _RtrlLane(parameters, scratch)
        _check_memory(parameters, first, lanes)
        self._lanes = [first, *(_RtrlLane(parameters, scratch) for _ in range(lanes - 1))]
        derivatives = ops.zeros(1 + first.fresh, len(scratch.flat))
        for lane in self._lanes:
            lane.record(derivatives, gradients.flat, status)
        self._random = ops.zeros(2, dtype=np.int64)
        self._ask_for_update = partial(update, self._random)
        self._update = ops.record(self._ask_for_update)

    def run(self, chunk: Chunk, random: tuple[int, int], update: bool) -> None:
        for time, index in zip(*chunk.mask.nonzero(), strict=True):
            lane, cell = self._lanes[index], np.s_[time : time + 1, index : index + 1]
            streams = {name: values[cell] for name, values in chunk.streams.items()}
            one_frame = Chunk(chunk.position[cell], chunk.sequence[cell], np.ones(1, np.int32), streams)
            lane.network.load(one_frame)
            frame = int(time * self._all_lanes + self._own[index])  # each has its own random numbers
            self._ops.write(lane.network.space.random, (random[0], random[1] + (frame << 32)))
            lane.step()
        if update:
            self._ops.write(self._random, random)
            self._update()

    def calls(self, chunk: Chunk) -> list[Call | Loop]:
        """One frame of one lane, and an update."""
        self.run(chunk, (0, 0), update=False)
        return self._ops.plan(self._lanes[0].frame, self._ask_for_update)

    def read_state(self) -> Mapping[str, Any]:
        own = {
            f"lane{index}": {
                "history": lane.network.read_state(),
                "sensitivities": {name: self._ops.read(array) for name, array in lane.sensitivities.items()},
            }
            for index, lane in zip(self._own, self._lanes, strict=True)
        }
        return {name: state for part in self._ops.device.ranks.gather(own) for name, state in part.items()}

    def write_state(self, state: Mapping[str, Any]) -> None:
        for index, lane in zip(self._own, self._lanes, strict=True):
            lane.network.write_state(state[f"lane{index}"]["history"])
            for name, array in lane.sensitivities.items():
                self._ops.write(array, state[f"lane{index}"]["sensitivities"][name])


def _check_memory(parameters: Parameters, lane: _RtrlLane, lanes: int) -> None:
    weights, ops = parameters.flat.size, parameters.ops
    arrays = (lanes * lane.rows + lane.fresh + 1) * weights * ops.real.itemsize
    programs = lanes * (lane.fresh + 1) * 4 * len(parameters.graph.nodes) * _BYTES_A_CALL
    needed, available = 2 * arrays + programs, ops.device.memory_bytes()  # saving takes a copy
    if needed > available:
        raise InputError(
            f"training.gradient: rtrl needs {needed / 1e9:,.1f} GB for {lanes:,} lanes x "
            f"{lane.rows:,} state values x {parameters.graph.parameter_count:,} weights, "
            f"and {ops.device.description} has {available / 1e9:,.1f}; "
            "lower batch_size or the model's size, or use bptt"
        )
