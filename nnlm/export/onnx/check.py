"""Running an exported model in onnxruntime on random data, beside nnlm's own network."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import StreamSpec
from nnlm.errors import RunError, import_extra
from nnlm.export.onnx.translation import Interface
from nnlm.network.graph import Graph
from nnlm.runtime.runtime import Runtime
from nnlm.runtime.sweep import predictions

onnxruntime = import_extra("onnxruntime", "export")

Arrays: TypeAlias = Mapping[str, HostArray]

_TOLERANCE = 2e-4  # of 1 + a frame's largest value, in normalized units
_CHUNKS = (5, 1, 11, 2)  # their lengths, in the network's frames


def _framed(graph: Graph, given: Arrays) -> dict[str, HostArray]:
    """Normalize, splice and subsample a sequence that is given as the ONNX model takes it."""
    interface, framed = Interface(graph), {}
    centres = np.arange(0, len(given[interface.inputs[0]]), interface.subsample)
    for name, spec in interface.streams.items():
        values = spec.spliced(spec.normalized(given[name]), centres)
        framed[name] = values.astype(np.int32) if spec.symbolic else values
    for key, (name, frames, units) in graph.needs.initial.items():
        rows = np.maximum(len(given[name]) + np.arange(-frames, 0), 0)
        framed[key] = np.tile(units.normalized(given[name])[rows].ravel(), (len(centres), 1))
    return framed


@final
class _ArrayExamples:
    def __init__(self, sequences: Sequence[Arrays]) -> None:
        self._streams = {name: np.concatenate([each[name] for each in sequences]) for name in sequences[0]}
        self.offsets = np.cumsum([0, *(len(next(iter(each.values()))) for each in sequences)])

    def fetch(self, sequence: HostArray, frame: HostArray) -> dict[str, HostArray]:
        return {name: values[self.offsets[sequence] + frame] for name, values in self._streams.items()}


def own_outputs(runtime: Runtime, sequences: Sequence[Arrays], name: str) -> list[HostArray]:
    """Return nnlm's own values of an output, for each sequence."""
    examples = _ArrayExamples([_framed(runtime.graph, each) for each in sequences])
    sweep = runtime.sweep(examples, "unordered", len(sequences), frames=32, progress=False)
    groups = itertools.groupby(predictions(sweep, [name]), lambda piece: piece.sequence)
    return [np.concatenate([piece.outputs[name] for piece in group]) for _, group in groups]


def _random(generator: np.random.Generator, spec: StreamSpec, frames: int, gaps: bool = False) -> HostArray:
    if spec.symbolic:
        return generator.integers(spec.width, size=frames)
    values = spec.in_user_units(generator.standard_normal((frames, spec.width))).astype(np.float32)
    return np.where(generator.random(values.shape) < 0.3, np.nan, values) if gaps else values


def _padded(values: HostArray, frames: int) -> HostArray:
    shape, fill = (frames - len(values), *values.shape[1:]), np.nan if values.dtype.kind == "f" else -1
    return np.concatenate([values, np.full(shape, fill, values.dtype)])


def failure(cause: str) -> RunError:
    return RunError(f"the exported model failed its check, so nothing was written: {cause}")


@contextmanager
def open_session(model: bytes) -> Iterator[Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        yield onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's have no base class of their own
        raise failure(f"onnxruntime says: {error}") from None


def run_by_position(session: Any, *inputs: HostArray) -> list[HostArray]:
    """Bind the inputs by their order and not their names, as sherpa-onnx does."""
    names = (each.name for each in session.get_inputs())
    return list(session.run(None, dict(zip(names, inputs, strict=True))))


def numeric_metadata(session: Any) -> dict[str, int]:
    metadata = session.get_modelmeta().custom_metadata_map
    return {key: int(value) for key, value in metadata.items() if value.isdecimal()}


def compare(name: str, found: HostArray, expected: HostArray, spec: StreamSpec) -> float:
    """Return the largest difference, or fail if it is too large. NaN must be in the same places."""
    if found.shape != expected.shape:
        raise failure(f"'{name}' has shape {found.shape}, and nnlm's {expected.shape}")
    difference = np.where(np.isnan(found) & np.isnan(expected), 0, np.abs(found - expected))
    size = 1 + np.nan_to_num(np.abs(spec.normalized(expected))).max(-1, keepdims=True)
    rounding = 1e-6 * np.nan_to_num(np.abs(expected))
    if not (difference <= _TOLERANCE * size * (1 if spec.scale is None else spec.scale) + rounding).all():
        raise failure(f"'{name}' differs from nnlm's own by up to {difference.max():.3g}")
    return float(difference.max())


def _run_in_chunks(model: bytes, interface: Interface, sequences: Sequence[Arrays], frames: int) -> Arrays:
    """Pad the sequences to so many frames, and feed them in chunks of several sizes if the model streams."""
    batch = {n: np.stack([_padded(each[n], frames) for each in sequences]) for n in interface.streams}
    fixed = {name: np.stack([each[name] for each in sequences]) for name in interface.initial}
    sizes = [size * interface.subsample for size in _CHUNKS] if interface.streaming else [frames]
    edges = itertools.accumulate(itertools.cycle(sizes), initial=0)
    found: dict[str, list[HostArray]] = {name: [] for name in interface.outputs}
    with open_session(model) as session:
        states = session.get_inputs()[len(interface.inputs) :]
        state = {each.name: np.zeros((len(sequences), *each.shape[1:]), np.float32) for each in states}
        for start, stop in itertools.pairwise(edges):
            if start >= frames:
                break
            chunk = {name: values[:, start:stop] for name, values in batch.items()}
            results = iter(session.run([*found, *(f"next_{name}" for name in state)], chunk | fixed | state))
            for chunks in found.values():
                chunks.append(next(results))
            state = dict(zip(state, results, strict=True))
    return {name: np.concatenate(chunks, 1) for name, chunks in found.items()}


def rows_to_check(graph: Graph) -> int:
    """Return enough frames to outlast every delay line."""
    history = max(node.layer.history(at) for node in graph.nodes.values() for at in range(len(node.sources)))
    return sum(_CHUNKS) + history + Interface(graph).delay + graph.warmup


def random_sequences(graph: Graph) -> list[dict[str, HostArray]]:
    """Draw inputs, the longest first. They differ in length if the model can tell where each ends."""
    interface, generator = Interface(graph), np.random.default_rng(0)
    rows, every = rows_to_check(graph), interface.subsample
    lengths = [rows * every - every // 2, 7 * every, 1] if interface.marker else [rows, rows]
    return [
        {n: _random(generator, s, length, n not in graph.needs.inputs) for n, s in interface.streams.items()}
        | {name: _random(generator, spec, 2) for name, spec in interface.initial.items()}
        for length in lengths
    ]


def check_onnx(model: bytes, runtime: Runtime) -> float:
    """Run a plain ONNX model as the manual says, and return its largest difference from nnlm."""
    graph, interface, sequences = runtime.graph, Interface(runtime.graph), random_sequences(runtime.graph)
    rows = rows_to_check(graph) + interface.delay
    frames = rows * interface.subsample if interface.streaming else len(sequences[0][interface.inputs[0]])
    found, differences = _run_in_chunks(model, interface, sequences, frames), []
    for name, layer in interface.outputs.items():
        expected = np.full((len(sequences), rows, graph.nodes[layer].width), np.nan, np.float32)
        for lane, own in zip(expected, own_outputs(runtime, sequences, layer), strict=True):
            lane[interface.delay :][: len(own)] = own
        differences.append(compare(name, found[name], expected, graph.target(layer)))
    return max(differences)


def relative_change(before: Runtime, after: Runtime) -> float:
    """Measure how far other weights move the outputs: the RMS change over their standard deviation."""
    sequences, changes = random_sequences(before.graph), []
    for name in before.graph.outputs:
        old, new = (np.concatenate(own_outputs(each, sequences, name)) for each in (before, after))
        variance = np.var(old, axis=0, dtype=float).mean()
        changes.append(math.sqrt(np.square(new - old, dtype=float).mean() / variance) if variance else 0.0)
    return max(changes)
