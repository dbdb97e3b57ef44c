"""Refusing a run that cannot fit in memory, before any of it is used."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from nnlm.backend.device import Device
from nnlm.backend.ops import Ops
from nnlm.config.run import TrainingSettings
from nnlm.data.batching.aligned import AlignedExamples
from nnlm.errors import InputError
from nnlm.metrics.evaluate import Evaluator, evaluation_lanes
from nnlm.network.graph import Graph
from nnlm.network.parameters import Parameters
from nnlm.runtime.runtime import Runtime


def _copies(settings: TrainingSettings, device: Device) -> tuple[int, int]:
    """Of the weights' size: the weights and moments, and the host's copies where they share that memory."""
    optimizer, moments = settings.optimizer, 2
    if optimizer.type == "sgd":
        moments = 1 if optimizer.momentum else 0
    for_saving = 1 + moments + (settings.schedule.type == "newbob")  # which keeps weights to go back to
    return 1 + moments, for_saving if device.uses_host_memory else 0


def check_weights_fit(graph: Graph, settings: TrainingSettings, device: Device) -> None:
    specs, copies = graph.parameters, sum(_copies(settings, device))
    dense_gradients = sum(spec.size for spec in specs.values() if not spec.rows)
    needed = 4 * (copies * graph.parameter_count + dense_gradients)
    if needed > device.memory_bytes():
        largest = max(specs, key=lambda name: specs[name].size)
        raise InputError(
            f"model: its {graph.parameter_count:,} parameters need {needed / 1e9:,.1f} GB of memory, "
            f"and {_room(device)}; lower the layers' sizes or the vocabulary. "
            f"The largest is '{largest}', of {' x '.join(map(str, specs[largest].shape))}"
        )


def check_room_to_save(graph: Graph, settings: TrainingSettings, device: Device) -> None:
    """Beside all that is planned, or MemoryError."""
    if copies := _copies(settings, device)[1]:
        Ops(device).zeros(copies * graph.parameter_count)


def planned_evaluator(
    parameters: Parameters, examples: AlignedExamples, settings: TrainingSettings, split: str
) -> Evaluator:
    """With all its buffers. It holds no more whole sequences at once than a step does."""
    runtime = Runtime(parameters)
    lanes = evaluation_lanes(runtime.graph, examples)
    if runtime.graph.trains_on_whole_sequences:
        lanes = min(lanes, settings.batch_size)
    try:
        evaluator = Evaluator(runtime, examples, settings.mode, lanes)
        evaluator.reserve()
    except MemoryError:
        mend = "lower batch_size, or the model's sizes"
        if runtime.graph.trains_on_whole_sequences:
            lengths = np.diff(examples.offsets)
            longest = examples.corpus.name_of(int(lengths.argmax()))
            mend = f"shorten or leave out its longest, {longest}, of {lengths.max():,} frames, or {mend}"
        raise InputError(
            f"data.{split}: evaluating it needs too much memory, as {_room(parameters.ops.device)}; {mend}"
        ) from None
    return evaluator


@contextmanager
def refusing_large_chunks(settings: TrainingSettings, device: Device) -> Iterator[None]:
    """Around the planning of a step's buffers, whose pages are not yet in use."""
    try:
        yield
    except MemoryError:
        raise InputError(
            f"training: a step on {settings.batch_size:,} lanes needs too much memory, as {_room(device)}; "
            "lower batch_size, chunk_size or a layer's size, order or noise; "
            "for whole sequences, lower their length or batch_frames"
        ) from None


def _room(device: Device) -> str:
    return f"the {device.description.partition(',')[0]} has {device.memory_bytes() / 1e9:,.1f} GB"
