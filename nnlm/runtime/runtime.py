"""A trained model on a device. Evaluating, predicting, scoring and searching are functions over it."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.batching.lanes import padded_length
from nnlm.data.corpus.schema import TOKENS
from nnlm.data.speech.frontend import Featurizer
from nnlm.errors import InputError, option
from nnlm.formats.text import UNKNOWN
from nnlm.layers.output import Task
from nnlm.network.graph import Graph
from nnlm.network.network import Network
from nnlm.network.parameters import Parameters
from nnlm.runtime.live import LiveNetwork
from nnlm.runtime.sweep import Sweep
from nnlm.runtime.tree import ROOT, Brancher, Chains, Extension, PrefixTree, history_shapes

_WIDEST_LN_Z = 1.0  # its deviation is under 0.4 after NCE, and about 1.5 after a softmax
_SAMPLED_SENTENCES, _SAMPLED_FRAMES = 32, 24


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
        """Return ids and normalized values. Past targets that are not given are unknown."""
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

    def cleaned(self, symbol: str) -> Sequence[str]:
        """The symbols of a text model that stand for this one."""
        return [symbol] if symbol in self._ids[TOKENS] else self._schema[TOKENS].units.clean_symbol(symbol)

    def _symbols(self, name: str, values: HostArray) -> HostArray:
        ids, width = self._ids[name], self._schema[name].width
        if values.dtype.kind == "U" and values.ndim == 1:
            unknown = ids.get(self._schema[name].units.unknown if name == TOKENS else UNKNOWN, -1)
            symbols = values.tolist()
            if name == TOKENS:
                symbols = [each for symbol in symbols for each in self.cleaned(symbol)]
            values = np.array([ids.get(symbol, unknown) for symbol in symbols], np.int64)
            if not symbols:
                return values.astype(np.int32)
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


@final
class Runtime:
    """`sweep` runs the model over a corpus, and `extend` on hypotheses. Both give `Outputs`.
    `live` is for recordings whose samples are still arriving.

    It uses the parameters' own memory, so it follows when they change. With `closed_after`, a model that
    reads past targets gets its own predictions after so many frames.
    """

    def __init__(self, parameters: Parameters, closed_after: int | None = None) -> None:
        self.graph = parameters.graph.for_inference(closed_after)
        self.ops = parameters.ops
        self._weights = parameters
        self._parameters = parameters.shared_with(self.graph)
        self._branchers: dict[tuple[int, int], Brancher] = {}
        self._live: dict[str, LiveNetwork] = {}
        self.sweep = partial(Sweep, self._parameters)

    @cached_property
    def inputs(self) -> InputEncoder:
        return InputEncoder(self.graph)

    @cached_property
    def tree(self) -> PrefixTree:
        return PrefixTree(self.ops, history_shapes(Network(self._parameters, 1, 1)))

    def extend(self, chains: Chains, most_frames: int = 1, also_held: HostArray | None = None) -> Extension:
        """Run each chain's frames, and add them to the tree. Buffers are planned for `most_frames`."""
        shape = most_frames, padded_length(len(chains.parents), sizes=2)  # so under a third of the lanes idle
        if shape not in self._branchers:
            self._branchers[shape] = Brancher(Network(self._parameters, *shape), self.tree)
        return self._branchers[shape].extend(chains, also_held)

    def live(self, output: str, featurizer: Featurizer) -> LiveNetwork:
        with self.ops.lock:
            if output not in self._live:
                self._live[output] = LiveNetwork(self._parameters, output, featurizer)
            return self._live[output]

    def language_output(self, normalized: bool = True) -> str:
        """Return the output that predicts the next token, if the model can do that from text alone."""
        graph = self.graph
        names = [name for name in graph.outputs if graph.task(name) is Task.TEXT]
        if not names or graph.needs.inputs != [TOKENS] or graph.needs.initial or graph.taught:
            raise InputError(
                "this needs a language model, which reads and predicts 'tokens' alone; use `nnlm predict`"
            )
        if not normalized and not graph.outputs[names[0]].self_normalizing:
            raise InputError(f"only an NCE model normalizes itself; leave out {option('normalized', False)}")
        if not normalized and (deviation := self._ln_z(names[0])[1]) > _WIDEST_LN_Z:
            raise InputError(
                f"this model does not normalize itself: its ln Z has a deviation of {deviation:.2f}, "
                f"and the limit is {_WIDEST_LN_Z:g}; leave out {option('normalized', False)}"
            )
        return names[0]

    def score_offset(self, normalized: bool) -> float:
        """What to take off each score. For unnormalized ones, the mean ln Z stands in for their own."""
        return 0.0 if normalized else self._ln_z(self.language_output(normalized))[0]

    def _ln_z(self, output: str) -> tuple[float, float]:
        with self.ops.lock:
            # On a tree of its own, so that no search loses its nodes.
            self._weights.ln_z = self._weights.ln_z or Runtime(self._weights)._sampled_ln_z(output)
            return self._weights.ln_z

    def _sampled_ln_z(self, output: str) -> tuple[float, float]:
        """Measure ln Z's mean and deviation on sentences that the model draws, the same at every call."""
        end, random = self.graph.schema[TOKENS].text_vocabulary.end, np.random.default_rng(0)
        symbols, found = np.full(_SAMPLED_SENTENCES, end, np.int32), []
        parents, frames = np.zeros((2, _SAMPLED_SENTENCES), np.int32)
        for _ in range(_SAMPLED_FRAMES):
            parents, frames = np.where(symbols == end, ROOT, parents), np.where(symbols == end, 0, frames + 1)
            chains = Chains(parents, frames, np.ones_like(frames), {TOKENS: symbols[None]})
            nodes, _, outputs = self.extend(chains)
            found.append(outputs[output].ln_z)
            totals = np.exp(outputs[output].predictions).cumsum(1)
            parents, symbols = nodes[0], (totals < random.random((len(totals), 1)) * totals[:, -1:]).sum(1)
        return float(np.mean(found)), float(np.std(found))

    def refuse_backward(self, use: str) -> None:
        """Refuse a backward model, since `use` needs each word's probability given those before it."""
        if TOKENS in self.graph.schema and self.graph.schema[TOKENS].backward:
            raise InputError(
                f"{use} reads from left to right, and this model was trained with data.reverse; "
                "give a forward model, and use this one in `nnlm rescore --also` on n-best lists"
            )
