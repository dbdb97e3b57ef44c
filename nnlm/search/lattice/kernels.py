"""The loops over a lattice's arcs. Only the compiler's processes import this module.

Arcs are sorted by source, and those of state s are first[s] to first[s + 1].
"""

from typing import Any

from nnlm.compiler.library import helper

Array = Any

_MIXER = -0x61C8864680B583EB  # 2**64 over the golden ratio


def sort_states(first: Array, target: Array, entering: Array, order: Array, reached: Array) -> None:
    """Kahn's algorithm. States on or behind a cycle are left out of `order`. `reached` spreads along arcs."""
    count = 0
    for state in range(len(entering)):
        if entering[state] == 0:
            order[count] = state
            count += 1
    done = 0
    while done < count:
        state = order[done]
        done += 1
        for arc in range(first[state], first[state + 1]):
            reached[target[arc]] |= reached[state]
            entering[target[arc]] -= 1
            if entering[target[arc]] == 0:
                order[count] = target[arc]
                count += 1


def best_path(source: Array, target: Array, cost: Array, to_end: Array, choice: Array, path: Array) -> None:
    """Arcs lead to higher states, or to -1. Each state gets its least cost to the end, and the arc for it."""
    for arc in range(len(source) - 1, -1, -1):
        total = cost[arc] + to_end[target[arc]]
        if total <= to_end[source[arc]]:  # of equals, the first
            to_end[source[arc]] = total
            choice[source[arc]] = arc
    state = length = 0
    while state >= 0 and choice[state] >= 0:
        path[length] = choice[state]
        length += 1
        state = target[choice[state]]


def share_rows(source: Array, target: Array, row_of: Array, free: Array) -> None:
    """A state needs a row from the first arc into it to the last one out. `row_of` comes filled with -1."""
    row_of[0], rows, spare = 0, 1, 0
    for arc in range(len(source)):
        if row_of[target[arc]] < 0 and spare:
            spare -= 1
            row_of[target[arc]] = free[spare]
        elif row_of[target[arc]] < 0:
            row_of[target[arc]] = rows
            rows += 1
        if arc + 1 == len(source) or source[arc + 1] != source[arc]:
            free[spare] = row_of[source[arc]]
            spare += 1


def fewest_errors(
    source: Array,
    target: Array,
    row_of: Array,
    label: Array,
    bounds: Array,
    units: Array,
    truth: Array,
    errors: Array,
) -> None:
    """errors[row_of[s], i] is the least edit distance from a path into s to truth[:i]. State -1 is the end.

    A label is spelled units[bounds[label] : bounds[label + 1]]. The last two rows are scratch.
    """
    unreached = errors[-1, 0]
    for arc in range(len(source)):
        if arc == 0 or source[arc] != source[arc - 1]:  # all that enters this state is known
            row = errors[row_of[source[arc]]]
            for i in range(len(truth)):
                row[i + 1] = min(row[i + 1], row[i] + 1)
        old = errors[row_of[source[arc]]]
        for place in range(bounds[label[arc]], bounds[label[arc] + 1]):
            new = errors[len(errors) - 1 - place % 2]
            new[0] = old[0] + 1
            for i in range(len(truth)):
                new[i + 1] = min(old[i + 1] + 1, old[i] + (truth[i] != units[place]))
            if place + 1 < bounds[label[arc] + 1]:
                for i in range(len(truth)):
                    new[i + 1] = min(new[i + 1], new[i] + 1)
            old = new
        row = errors[row_of[target[arc]]]
        for i in range(len(row)):
            row[i] = min(row[i], old[i])
        if arc + 1 == len(source) or source[arc + 1] != source[arc]:  # its row is free for another state
            row = errors[row_of[source[arc]]]
            for i in range(len(row)):
                row[i] = unreached
    row = errors[row_of[-1]]
    for i in range(len(truth)):
        row[i + 1] = min(row[i + 1], row[i] + 1)


@helper
def _mixed(digest: int, value: int) -> int:
    digest = (digest + value + 1) * _MIXER
    return digest ^ ((digest >> 32) & 0xFFFFFFFF)


@helper
def _number_of(table: Array, key: int, unused: int) -> int:
    """A key's number in a hash table; a new key gets `unused`. A row is a key and a number above 0."""
    slot = _mixed(key, 0) & (len(table) - 1)
    while table[slot, 1] and table[slot, 0] != key:
        slot = (slot + 1) & (len(table) - 1)
    if not table[slot, 1]:
        table[slot, 0], table[slot, 1] = key, unused
    return int(table[slot, 1])


@helper
def _push(costs: Array, items: Array, size: int, cost: float, state: int, arc: int) -> None:
    place = size
    while place > 0 and costs[(place - 1) // 2] > cost:
        parent = (place - 1) // 2
        costs[place], items[place, 0], items[place, 1] = costs[parent], items[parent, 0], items[parent, 1]
        place = parent
    costs[place], items[place, 0], items[place, 1] = cost, state, arc


@helper
def _drop_top(costs: Array, items: Array, last: int) -> None:
    place, child = 0, 1
    while child < last:
        child += child + 1 < last and costs[child + 1] < costs[child]
        if costs[child] >= costs[last]:
            break
        costs[place], items[place, 0], items[place, 1] = costs[child], items[child, 0], items[child, 1]
        place, child = child, 2 * child + 1
    costs[place], items[place, 0], items[place, 1] = costs[last], items[last, 0], items[last, 1]


def expand(
    first: Array,
    target: Array,
    word: Array,  # of each arc, for the language model; 0 for none
    regret: Array,  # what an arc costs beyond its state's best, which is the first. They rise from there
    merge: int,  # 0 for never
    beam: float,
    most_histories: int,
    most_arcs: int,
    states: Array,  # [new states, 2]: the old state, and the history
    arcs: Array,  # [new arcs, 4]: source, target, the old arc, and the history that its word ends (or 0)
    histories: Array,  # [histories, 4]: parent, word, a digest of the last words, whether a state has it
    counts: Array,  # states, arcs, histories, and whether a bound ended the search
    state_table: Array,
    history_table: Array,
    excesses: Array,  # a heap of the arcs not yet taken: how far their best path is behind the best of all
    waiting: Array,  # and their new state and old arc
) -> None:
    """Add the best path that has an arc not yet taken, again and again. It ends where it joins another."""
    state_count, arc_count, history_count, stepped, size = 1, 0, 1, 1, 1
    while size and excesses[0] <= beam and stepped < most_histories and arc_count < most_arcs:
        excess, state, arc = excesses[0], waiting[0, 0], waiting[0, 1]
        size -= 1
        _drop_top(excesses, waiting, size)
        while True:
            if arc + 1 < first[states[state, 0] + 1]:
                _push(excesses, waiting, size, excess - regret[arc] + regret[arc + 1], state, arc + 1)
                size += 1

            history = states[state, 1]
            if word[arc]:
                parent = history
                history = _number_of(history_table, (parent << 32) + word[arc], history_count)
                if history == history_count:
                    history_count += 1
                    histories[history, 0], histories[history, 1] = parent, word[arc]
                    digest, earlier = 0 if merge else _mixed(0, history), history
                    for _ in range(merge):
                        digest = _mixed(digest, histories[earlier, 1])
                        if earlier == 0:
                            break
                        earlier = histories[earlier, 0]
                    histories[history, 2] = digest

            following = -1
            if target[arc] >= 0:
                following = _number_of(state_table, _mixed(histories[history, 2], target[arc]), state_count)
            arcs[arc_count, 0], arcs[arc_count, 1], arcs[arc_count, 2] = state, following, arc
            arcs[arc_count, 3] = history if word[arc] else 0
            arc_count += 1
            if following != state_count:
                break

            state_count += 1
            states[following, 0], states[following, 1] = target[arc], history
            stepped += history > 0 and not histories[history, 3]
            histories[history, 3] = 1
            state, arc = following, first[target[arc]]
    counts[0], counts[1], counts[2] = state_count, arc_count, history_count
    counts[3] = size > 0 and excesses[0] <= beam
