"""From a caller's symbols and numbers to what a network reads."""

from collections.abc import Mapping
from typing import final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import TOKENS
from nnlm.errors import InputError
from nnlm.formats.text import UNKNOWN
from nnlm.network.graph import Graph


def are_ids(values: HostArray, count: int) -> bool:
    return not values.size or (values.dtype.kind in "iu" and values.min() >= 0 and values.max() < count)


@final
class InputEncoder:
    def __init__(self, graph: Graph) -> None:
        self._schema, self._required = graph.schema, graph.needs.inputs
        self.streams = list(dict.fromkeys([*graph.needs.inputs, *graph.taught]))
        self._ids = {
            name: {word: index for index, word in enumerate(graph.schema[name].vocabulary or ())}
            for name in self.streams
        }

    def encode(self, given: Mapping[str, object]) -> dict[str, HostArray]:
        """Ids, and normalized values. Past targets that are not given are unknown."""
        encoded = {name: self._stream(name, given[name]) for name in self.streams if name in given}
        lengths = set(map(len, encoded.values()))
        if len(lengths) != 1 or not set(self._required) <= given.keys() <= set(self.streams):
            raise InputError(
                f"give equally many frames of each of the model's inputs: {', '.join(self.streams)}"
            )
        absent = [name for name in self.streams if name not in given]
        return encoded | {name: np.full((*lengths, self._schema[name].width), np.nan) for name in absent}

    def _stream(self, name: str, given: object) -> HostArray:
        spec, values = self._schema[name], np.asarray(given)
        if not values.size:  # as when a stream ends, and only the held-back outputs are wanted
            return np.empty(0, np.int32) if spec.symbolic else np.empty((0, spec.width))
        return self._symbols(name, values) if spec.symbolic else self._numbers(name, values)

    def _symbols(self, name: str, values: HostArray) -> HostArray:
        ids, width = self._ids[name], self._schema[name].width
        if values.dtype.kind == "U" and values.ndim == 1:
            unknown = ids.get(self._schema[name].units.unknown if name == TOKENS else UNKNOWN, -1)
            values = np.array([ids.get(word, unknown) for word in values.tolist()])
        if values.ndim != 1 or not are_ids(values, width):
            raise InputError(f"'{name}' takes a list of the model's symbols, or of ids below {width}")
        return values.astype(np.int32)

    def _numbers(self, name: str, values: HostArray) -> HostArray:
        spec = self._schema[name]
        if values.ndim == 1 and spec.width == 1:
            values = values[:, None]
        if values.dtype.kind not in "iuf" or values.shape[1:] != (spec.width,):
            raise InputError(
                f"'{name}' takes numbers [frames, {spec.width}], not {values.dtype} {values.shape}"
            )
        if np.isinf(values).any() or (name in self._required and np.isnan(values).any()):
            raise InputError(f"'{name}' must be finite")
        return spec.normalized(values.astype(np.float64))
