"""Stepping through sequences, with the states in the caller's hands."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import final

import numpy as np
from numpy.typing import ArrayLike

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import TOKENS
from nnlm.errors import InputError
from nnlm.runtime.runtime import Runtime, are_ids
from nnlm.runtime.tree import ROOT, Chains, Prefix

_FRAMES_AT_ONCE = 64
_HYPOTHESES_AT_ONCE = 256


@final
@dataclass(frozen=True, slots=True)
class State:
    """What a model remembers of a sequence. It is never changed, so it can be continued in several ways."""

    received: int = 0  # input frames
    answered: int = 0  # output frames
    history: Mapping[str, HostArray] = field(default_factory=dict)  # a node of the model's tree, or a copy
    pending: Mapping[str, HostArray] = field(default_factory=dict)  # the last inputs, which are still needed


_START = State()


def last_node(runtime: Runtime, state: State) -> Prefix | None:
    if not isinstance(state, State):
        raise InputError(f"a state is None or what an earlier step returned, not {type(state).__name__}")
    return runtime.tree.adopt(state.history) if state.answered else None


def _continued(
    runtime: Runtime, inputs: Mapping[str, HostArray], state: State, output: str, final: bool
) -> tuple[HostArray, State]:
    """Hold the inputs back until their lookahead has arrived.

    The tree keeps all signals of one frame together, so each chunk runs on into its lookahead.
    """
    graph, framing, prefix = runtime.graph, runtime.graph.framing, last_node(runtime, state)
    every, lookahead = framing.subsample, graph.lookahead
    held = {name: np.concatenate([state.pending.get(name, new[:0]), new]) for name, new in inputs.items()}
    received = state.received + len(next(iter(inputs.values())))
    first_held = received - len(next(iter(held.values())))
    # Of the network's frames, so many have their whole splice, and so many their lookahead too.
    spliced = -(-(received if final else received - framing.splice_right) // every)
    ready = max(state.answered, spliced if final else spliced - lookahead)

    found = [np.empty((0, graph.nodes[output].width), runtime.ops.real)]
    for first in range(state.answered, ready, _FRAMES_AT_ONCE):
        count = min(_FRAMES_AT_ONCE, ready - first)
        stop = min(spliced, first + count + lookahead)
        centres = np.arange(first, stop) * every - first_held
        lane = {name: graph.schema[name].spliced(values, centres)[:, None] for name, values in held.items()}
        parents = np.array([ROOT if prefix is None else prefix.node], np.int32)
        chain = Chains(parents, np.array([first]), np.array([count]), lane, stop - first - count)
        nodes, _, outputs = runtime.extend(chain, _FRAMES_AT_ONCE + lookahead)
        prefix = Prefix(runtime.tree, int(nodes[-1, 0]))
        found.append(outputs[output].predictions)

    first_needed = max(0, ready * every - framing.splice_left - first_held)
    pending = {name: values[first_needed:].copy() for name, values in held.items()}
    return np.concatenate(found), State(received, ready, {} if prefix is None else prefix, pending)


def step(
    runtime: Runtime, inputs: Mapping[str, object], state: State, output: str, final: bool = False
) -> tuple[HostArray, State]:
    """Feed one sequence its next frames. Returns the output at those frames that are now certain."""
    graph = runtime.graph
    if graph.latency is None or graph.needs.initial:
        raise InputError(
            "a bidirectional model, or one with initial streams, takes whole sequences; use predict"
        )
    outputs, state = _continued(runtime, runtime.inputs.encode(inputs), state, output, final)
    return graph.target(output).in_user_units(outputs), state


def _checked_targets(targets: ArrayLike, count: int, symbols: int) -> HostArray:
    try:
        ids = np.asarray(targets)
    except ValueError:  # rows of several lengths
        ids = np.empty(0)
    if ids.ndim != 2 or len(ids) != count or not are_ids(ids, symbols):
        raise InputError(
            f"targets are ids below {symbols}, in {count} rows of one length: a row for each state"
        )
    return ids


def step_many(
    runtime: Runtime,
    symbols: ArrayLike,
    states: Sequence[State | None],
    targets: ArrayLike | None,
    normalized: bool,
) -> tuple[HostArray, list[State]]:
    """Feed a language model one symbol for each state."""
    output, width = runtime.language_output(normalized), runtime.graph.schema[TOKENS].width
    if runtime.graph.latency != 0:
        raise InputError("a model that looks ahead answers late, so it cannot step many; use step")
    for word in np.ravel(symbols).tolist() if runtime.graph.schema[TOKENS].units.cleans else ():
        if isinstance(word, str) and len(cleaned := runtime.inputs.cleaned(word)) != 1:
            raise InputError(f"the model cleans {word!r:.60} to {cleaned}, which is not one symbol; use step")
    ids = runtime.inputs.encode({TOKENS: symbols})[TOKENS]
    if not isinstance(states, Sequence | np.ndarray) or len(states) != len(ids):
        raise InputError(f"give a list of {len(ids)} states, one for each symbol; None is the start")
    wanted = None if targets is None else _checked_targets(targets, len(ids), width)

    given = [_START if state is None else state for state in states]
    prefixes = [last_node(runtime, state) for state in given]  # held until the last block is done
    parents = np.array([ROOT if prefix is None else prefix.node for prefix in prefixes], np.int32)
    starts = np.array([state.answered for state in given], np.int64)

    found, continued, tree, offset = [], [], runtime.tree, runtime.score_offset(normalized)
    for first in range(0, len(ids), _HYPOTHESES_AT_ONCE):
        block = slice(first, first + _HYPOTHESES_AT_ONCE)
        chains = Chains(parents[block], starts[block], np.ones_like(ids[block]), {TOKENS: ids[None, block]})
        nodes, rows, outputs = runtime.extend(chains)
        for node, frames in zip(nodes[0].tolist(), (starts[block] + 1).tolist(), strict=True):
            continued.append(State(frames, frames, Prefix(tree, node)))
        if wanted is None:
            found.append(outputs[output].predictions if normalized else outputs[output].all_scores() - offset)
        else:
            chosen = wanted[block]
            log_probs = outputs[output].log_probs(rows.repeat(chosen.shape[1]), chosen.ravel(), normalized)
            found.append((log_probs - offset).reshape(chosen.shape).astype(runtime.ops.real))
    if not found:
        return np.empty((0, width) if wanted is None else wanted.shape, runtime.ops.real), []
    return found[0] if len(found) == 1 else np.concatenate(found), continued
