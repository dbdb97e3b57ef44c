"""Where a step's time goes: `train --profile`."""

import time
from collections import Counter
from collections.abc import Iterator

import numpy as np

from nnlm.backend.device import Call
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
    parameters, chunker = Parameters(ops, graph), training_chunker(graph, examples, settings)
    parameters.initialize(settings.seed)
    stepper = TrainingStep(parameters, settings, chunker.frames, longest_transcript(examples))
    return stepper.engine.calls(next(chunker.epoch(0)))


def _table(title: str, seconds: Counter[str], calls: Counter[str]) -> Iterator[str]:
    width = max(map(len, [title, *seconds]))
    yield f"{title:{width}}  {'calls':>6} {'ms':>9} {'share':>7}"
    for name, taken in seconds.most_common():
        yield f"{name:{width}}  {calls[name]:6} {1000 * taken:9.3f} {taken / seconds.total():7.1%}"


def profile(ops: Ops, graph: Graph, examples: Examples, settings: TrainingSettings) -> str:
    """Each call is run and waited for alone, so small ones look slower than they are in a real step."""
    calls = step_calls(ops, graph, examples, settings)
    programs, marker = (
        [*(ops.device.compile([call]) for call in calls), ops.device.compile(calls)],
        ops.zeros(1),
    )
    times = np.zeros((_REPEATS, len(programs)))
    for row in times:
        for index, program in enumerate(programs):
            start = time.perf_counter()
            program()
            ops.read(marker)
            row[index] = time.perf_counter() - start
    *each, whole = np.median(times, axis=0).tolist()
    lines = [f"one step on {ops.device.description}: {1000 * whole:.3f} ms in {len(calls):,} calls"]
    for title, names in (
        ("layer", [call.label for call in calls]),
        ("operation", [call.kernel for call in calls]),
    ):
        seconds: Counter[str] = Counter()
        for name, taken in zip(names, each, strict=True):
            seconds[name] += taken
        lines += ["", *_table(title, seconds, Counter(names))]
    return "\n".join(lines)
