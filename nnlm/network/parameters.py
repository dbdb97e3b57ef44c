"""All parameters as one flat vector, and their gradients as another."""

import copy
import zlib
from collections.abc import Iterator, Mapping
from typing import final

import numpy as np

from nnlm.backend.device import Array, HostArray, Precision
from nnlm.backend.ops import Ops
from nnlm.layers.buffers import DeviceParameter
from nnlm.network.graph import Graph

_ALIGNMENT = 16  # elements; products are faster on aligned matrices


def _lay_out(sizes: Mapping[str, int]) -> tuple[dict[str, slice], int]:
    places, end = {}, 0
    for name, size in sizes.items():
        places[name] = slice(end, end + size)
        end += size + -size % _ALIGNMENT
    return places, end


def initial_values(graph: Graph, seed: int) -> Iterator[tuple[str, HostArray]]:
    """Each parameter depends on the seed and its name alone, so changing one layer leaves the others."""
    for name, spec in graph.parameters.items():
        yield name, spec.initialize(np.random.default_rng([seed, zlib.crc32(name.encode())]), spec.shape)


@final
class Parameters:
    """Tables with row updates come last, so that the other parameters lie where their gradients do."""

    def __init__(self, ops: Ops, graph: Graph) -> None:
        self.ops = ops
        self.graph = graph
        specs = sorted(graph.parameters.items(), key=lambda item: item[1].rows is not None)
        self.places, size = _lay_out({name: spec.size for name, spec in specs})
        self.flat = ops.zeros(size)
        self.ln_z: tuple[float, float] | None = None  # a language model's mean and deviation, once known

    def shared_with(self, graph: Graph, ops: Ops | None = None) -> "Parameters":
        """Return the same memory, for another wiring of the same model or for other operations."""
        other = copy.copy(self)
        other.graph, other.ops = graph, ops or self.ops
        return other

    def at_precision(self, precision: Precision) -> "Parameters":
        """Return the same memory, for passes whose products are rounded so. Evaluation stays exact."""
        available = precision if self.ops.device.has(precision) else "float32"
        return self.shared_with(self.graph, Ops(self.ops.device, self.ops.real, available))

    def view(self, name: str, flat: Array | None = None) -> Array:
        """Return a parameter, or its part of another vector with the same layout."""
        vector = self.flat if flat is None else flat
        return vector[self.places[name]].view(*self.graph.parameters[name].shape)

    def read(self, flat: Array | None = None) -> dict[str, HostArray]:
        return {name: self.ops.read(self.view(name, flat)) for name in self.graph.parameters}

    def write(self, values: Mapping[str, HostArray], flat: Array | None = None) -> None:
        self.ln_z = None
        for name in self.graph.parameters:
            self.ops.write(self.view(name, flat), values[name])

    def initialize(self, seed: int) -> None:
        for name, values in initial_values(self.graph, seed):
            self.ops.write(self.view(name), values)


@final
class Gradients:
    """Sums over the targets of up to `chunks` chunks, each of `frames` frames in all its lanes."""

    def __init__(self, parameters: Parameters, frames: int, chunks: int = 1) -> None:
        self.ops = ops = parameters.ops
        specs = {name: parameters.graph.parameters[name] for name in parameters.places}
        self._specs, self._chunks = specs, chunks
        rows = {name: self.capacity(name, frames) for name in specs}
        sizes = {name: rows[name] * spec.size // spec.shape[0] for name, spec in specs.items()}
        self.places, size = _lay_out(sizes)
        self.flat = ops.zeros(size)
        self.of: dict[str, DeviceParameter] = {}
        for name, spec in specs.items():
            gradient = self.flat[self.places[name]].view(rows[name], *spec.shape[1:])
            self.of[name] = DeviceParameter(parameters.view(name), gradient)
            if spec.rows:
                slot_of = ops.array(np.full(spec.shape[0], -1), np.int32)
                row_of, in_use = ops.zeros(rows[name], dtype=np.int32), ops.zeros(1, dtype=np.int32)
                self.of[name].slots = slot_of, row_of, in_use

    def capacity(self, name: str, frames: int) -> int:
        """The most rows of a parameter that can get a gradient."""
        spec = self._specs[name]
        used = self._chunks * (frames * spec.rows.a_frame + spec.rows.a_chunk) if spec.rows else spec.shape[0]
        return min(used, spec.shape[0])

    def take(self) -> dict[str, HostArray]:
        """Each gradient in its parameter's shape. They are cleared, as an update would clear them."""
        taken = {}
        for name, parameter in self.of.items():
            taken[name] = self.ops.read(parameter.gradient)
            if parameter.slots:
                slot_of, _, count = parameter.slots
                slots = self.ops.read(slot_of)
                taken[name] = np.where(slots[:, None] >= 0, taken[name][slots], 0)
                self.ops.write(slot_of, np.full(len(slots), -1))
                self.ops.clear(count)
        self.ops.clear(self.flat)
        return taken
