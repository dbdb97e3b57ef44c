"""Where a step's time goes: `train --profile`."""

from collections import Counter
from time import perf_counter

import numpy as np

from nnlm.backend.device import Call, Program, unrolled
from nnlm.backend.fusion import bytes_moved
from nnlm.backend.ops import Ops
from nnlm.config.run import TrainingSettings
from nnlm.data.batching.aligned import longest_transcript
from nnlm.data.batching.examples import Examples
from nnlm.network.graph import Graph
from nnlm.network.parameters import Parameters
from nnlm.training.step import TrainingStep, training_chunker

_REPEATS = 15


def step_calls(ops: Ops, graph: Graph, examples: Examples, settings: TrainingSettings) -> list[Call]:
    """The calls of one step, on weights and buffers of their own, with the first chunk loaded."""
    parameters = Parameters(ops, graph)
    parameters.initialize(settings.seed)
    chunker = training_chunker(graph, examples, settings)
    step = TrainingStep(parameters, settings, chunker.frames, longest_transcript(examples))
    return step.engine.calls(next(chunker.epoch(0)))


def _median_seconds(ops: Ops, programs: list[Program]) -> list[float]:
    """They take turns, so that each finds the caches as the one before it leaves them."""
    marker = ops.zeros(1)
    seconds = np.zeros((_REPEATS, len(programs)))
    for repeat in range(_REPEATS):
        for index, program in enumerate(programs):
            start = perf_counter()
            program()
            ops.read(marker)  # waits for the device
            seconds[repeat, index] = perf_counter() - start
    return list(np.median(seconds, axis=0))


def _table(title: str, names: list[str], seconds: list[float]) -> str:
    """The calls' seconds, summed by name, the slowest first."""
    calls = Counter(names)
    totals = dict.fromkeys(names, 0.0)
    for name, taken in zip(names, seconds, strict=True):
        totals[name] += taken
    width = max(map(len, [title, *names]))
    lines = [f"{title:{width}}  {'calls':>6} {'ms':>9} {'share':>7}"]
    for name, taken in sorted(totals.items(), key=lambda item: -item[1]):
        lines.append(f"{name:{width}}  {calls[name]:6} {1000 * taken:9.3f} {taken / sum(seconds):7.1%}")
    return "\n".join(lines)


def _operation(call: Call) -> str:
    """A fused call goes by its first member, and counts for that one's layer."""
    return f"{call.members[0].kernel}+" if call.members else call.kernel


def profile(ops: Ops, graph: Graph, examples: Examples, settings: TrainingSettings) -> str:
    """Each call is run and waited for alone, so small ones look slower than they are in a real step."""
    calls = step_calls(ops, graph, examples, settings)
    alone = [ops.device.compile([call]) for call in calls]
    *seconds, whole = _median_seconds(ops, [*alone, ops.device.compile(calls)])
    launches = list(unrolled(ops.device.launches(calls)))
    heading = (
        f"one step on {ops.device.description}: {1000 * whole:.3f} ms in {len(calls):,} calls\n"
        f"{len(launches):,} launches move {sum(map(bytes_moved, launches)) / 1e6:,.1f} MB"
    )
    by_layer = _table("layer", [call.label for call in calls], seconds)
    by_operation = _table("operation", list(map(_operation, calls)), seconds)
    return "\n\n".join([heading, by_layer, by_operation])
