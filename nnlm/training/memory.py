"""Refusing a run that cannot fit in memory, before any of it is used."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from nnlm.backend.device import Device
from nnlm.backend.ops import Ops
from nnlm.config.run import TrainingSettings
from nnlm.data.batching.aligned import AlignedExamples
from nnlm.errors import InputError
from nnlm.machine import usable_memory
from nnlm.metrics.evaluate import Evaluator, evaluation_lanes
from nnlm.network.graph import Graph
from nnlm.network.parameters import Parameters
from nnlm.runtime.runtime import Runtime
from nnlm.runtime.sweep import default_mode


def _copies(settings: TrainingSettings) -> tuple[int, int]:
    """Count the arrays of the weights' size: on the device, and on a rank's host to save or resume."""
    optimizer, moments = settings.optimizer, 2
    if optimizer.type == "sgd":
        moments = 1 if optimizer.momentum else 0
    for_saving = 1 + moments + (settings.schedule.type == "newbob")  # which keeps weights to go back to
    return 1 + moments, for_saving


def check_weights_fit(graph: Graph, settings: TrainingSettings, device: Device) -> None:
    specs, neighbours = graph.parameters, device.ranks.size_on_node
    on_device, on_host = (4 * copies * graph.parameter_count for copies in _copies(settings))
    on_device += 4 * sum(spec.size for spec in specs.values() if not spec.rows)  # dense gradients
    needs = [(on_device + on_host * device.uses_host_memory, device.memory_bytes(), _room(device))]
    if not device.uses_host_memory:
        host = usable_memory(neighbours)
        needs.append((on_host, host, _has("host, which saves them,", host, neighbours)))
    for needed, available, room in needs:
        if needed > available:
            largest = max(specs, key=lambda name: specs[name].size)
            raise InputError(
                f"model: its {graph.parameter_count:,} parameters need {needed / 1e9:,.1f} GB of memory, "
                f"and {room}; lower the layers' sizes or the vocabulary. "
                f"The largest is '{largest}', of {' x '.join(map(str, specs[largest].shape))}"
            )


def check_room_to_save(graph: Graph, settings: TrainingSettings, device: Device) -> None:
    """Raise MemoryError unless a checkpoint fits beside all that is planned."""
    if device.uses_host_memory:
        Ops(device).zeros(_copies(settings)[1] * graph.parameter_count)


def planned_evaluator(
    parameters: Parameters, examples: AlignedExamples, settings: TrainingSettings, split: str
) -> Evaluator:
    """Make an evaluator with all its buffers. It holds no more whole sequences at once than a step does."""
    runtime = Runtime(parameters)
    mode = default_mode(settings.mode, runtime.graph, examples.corpus)
    lanes = evaluation_lanes(runtime.graph, examples)
    if runtime.graph.trains_on_whole_sequences:
        lanes = min(lanes, settings.batch_size)
    try:
        evaluator = Evaluator(runtime, examples, mode, lanes)
        evaluator.reserve()
    except MemoryError:
        fix = "lower batch_size, or the model's sizes"
        if runtime.graph.trains_on_whole_sequences:
            lengths = np.diff(examples.offsets)
            longest = examples.corpus.name_of(int(lengths.argmax()))
            fix = f"shorten or leave out its longest, {longest}, of {lengths.max():,} frames, or {fix}"
        raise InputError(
            f"data.{split}: evaluating it needs too much memory, as {_room(parameters.ops.device)}; {fix}"
        ) from None
    return evaluator


@contextmanager
def refusing_large_chunks(settings: TrainingSettings, device: Device) -> Iterator[None]:
    """Explain a MemoryError from planning a step's buffers, whose pages are not yet in use."""
    try:
        yield
    except MemoryError:
        raise InputError(
            f"training: a step on {settings.batch_size:,} lanes needs too much memory, as {_room(device)}; "
            "lower batch_size, chunk_size or a layer's size, order or noise; "
            "for whole sequences, lower their length or batch_frames"
        ) from None


def _room(device: Device) -> str:
    sharing = device.ranks.size_on_node if device.uses_host_memory else 1
    return _has(device.description.partition(",")[0], device.memory_bytes(), sharing)


def _has(owner: str, nbytes: int, ranks: int) -> str:
    sharing = f" for each of this machine's {ranks} ranks" if ranks > 1 else ""
    return f"the {owner} has {nbytes / 1e9:,.1f} GB{sharing}"
