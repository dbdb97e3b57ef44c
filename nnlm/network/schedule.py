"""The order in which layers run, and which of them form feedback loops."""

import graphlib
from collections.abc import Mapping
from typing import NamedTuple, final

from nnlm.network.flatten import model_error
from nnlm.network.nodes import Node


@final
class Stage(NamedTuple):
    """One layer that sees the whole chunk at once, or the layers of a loop, which run frame by frame."""

    names: list[str]
    loop: bool


def ancestors(nodes: Mapping[str, Node], name: str) -> set[str]:
    """The layers that a layer's output depends on, at any delay."""
    found, pending = set[str](), [name]
    while pending:
        fresh = {source.name for source in nodes[pending.pop()].sources if not source.stream} - found
        found |= fresh
        pending += fresh
    return found


def schedule(nodes: Mapping[str, Node]) -> list[Stage]:
    immediate = {
        name: [source.name for source in node.sources if not source.stream and not source.lag]
        for name, node in nodes.items()
    }
    try:
        order = list(graphlib.TopologicalSorter(immediate).static_order())
    except graphlib.CycleError as error:
        cycle = [name for name in error.args[1][:-1] if not nodes[name].implied_by]
        cause = f"the loop {' -> '.join([*cycle, cycle[0]])} has no delay; read one of them as name@-1"
        raise model_error(cycle[0], cause) from None

    upstream = {name: ancestors(nodes, name) for name in order}
    stages: dict[frozenset[str], Stage] = {}
    for name in order:
        # The layers of a loop, and no others, share this set; it grows from each stage to those that read it.
        reach = frozenset(upstream[name] | {name})
        stages.setdefault(reach, Stage([], loop=name in upstream[name])).names.append(name)
    return [stages[key] for key in sorted(stages, key=len)]
