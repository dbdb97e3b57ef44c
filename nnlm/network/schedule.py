"""The order in which layers run, and which of them form feedback loops."""

import graphlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple, final

from nnlm.network.flatten import Source, model_error


@final
class Stage(NamedTuple):
    """One layer that sees the whole chunk at once, or the layers of a loop, which run frame by frame."""

    names: list[str]
    loop: bool


def ancestors(sources: Mapping[str, Sequence[Source]], name: str) -> set[str]:
    """The layers that a layer's output depends on, at any delay."""
    found, pending = set[str](), [name]
    while pending:
        fresh = {source.name for source in sources[pending.pop()] if not source.stream} - found
        found |= fresh
        pending += fresh
    return found


def schedule(sources: Mapping[str, Sequence[Source]]) -> list[Stage]:
    immediate = {
        name: [source.name for source in inputs if not source.stream and not source.lag]
        for name, inputs in sources.items()
    }
    try:
        order = list(graphlib.TopologicalSorter(immediate).static_order())
    except graphlib.CycleError as error:
        cycle = [name for name in error.args[1][:-1] if ":" not in name]
        cause = f"the loop {' -> '.join([*cycle, cycle[0]])} has no delay; read one of them as name@-1"
        raise model_error(cycle[0], cause) from None

    upstream = {name: ancestors(sources, name) for name in order}
    stages: dict[frozenset[str], Stage] = {}
    for name in order:
        # The layers of a loop, and no others, share this set; it grows from each stage to those that read it.
        stages.setdefault(frozenset(upstream[name] | {name}), Stage([], name in upstream[name])).names.append(
            name
        )
    return [stages[key] for key in sorted(stages, key=len)]
