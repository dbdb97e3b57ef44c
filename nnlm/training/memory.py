"""Refusing a run that cannot fit in memory, before any of it is used."""

from collections.abc import Iterator
from contextlib import contextmanager

from nnlm.backend.device import Device
from nnlm.config.run import TrainingSettings
from nnlm.errors import InputError
from nnlm.network.graph import Graph


def check_weights_fit(graph: Graph, settings: TrainingSettings, device: Device) -> None:
    """Counts the weights, gradients and moments, and on the CPU the copy that saving makes."""
    optimizer, specs = settings.optimizer, graph.parameters
    moments = 2
    if optimizer.type == "sgd":
        moments = 1 if optimizer.momentum else 0
    copies = 1 + moments
    if device.uses_host_memory:
        copies *= 2
        if settings.schedule.type == "newbob":
            copies += 1  # the weights that it goes back to
    dense_gradients = sum(spec.size for spec in specs.values() if not spec.rows)
    needed = 4 * (copies * graph.parameter_count + dense_gradients)
    if needed > device.memory_bytes():
        largest = max(specs, key=lambda name: specs[name].size)
        raise InputError(
            f"model: its {graph.parameter_count:,} parameters need {needed / 1e9:,.1f} GB of memory, "
            f"and {_room(device)}; lower the layers' sizes or the vocabulary. "
            f"The largest is '{largest}', of {' x '.join(map(str, specs[largest].shape))}"
        )


@contextmanager
def refusing_large_chunks(settings: TrainingSettings, device: Device) -> Iterator[None]:
    """Around the planning of a step's buffers, whose pages are not yet in use."""
    try:
        yield
    except MemoryError:
        raise InputError(
            f"training: a step on {settings.batch_size:,} lanes needs too much memory, as {_room(device)}; "
            "lower batch_size, chunk_size, the length of whole sequences, or a layer's size, order or noise"
        ) from None


def _room(device: Device) -> str:
    return f"the {device.description.partition(',')[0]} has {device.memory_bytes() / 1e9:,.1f} GB"
