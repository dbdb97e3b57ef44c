"""The compiled loops of the beam search. They know no language model."""

import math
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from nnlm.compiler.library import helper

Array: TypeAlias = NDArray[Any]

# A node of the lexicon's tree: the byte that leads to it, its first child, its next sibling, and its word.
BYTE, CHILD, SIBLING, WORD = range(4)
# What the words below a node hold out: the least unigram cost, and a part of the greatest hotword boost.
UNIGRAM, PROMISE = range(2)
ROOT, NOWHERE, FORBIDDEN = 0, -1, -2  # a spelling that leaves the tree is NOWHERE

# A hypothesis is some whole words, and the spelling of one more. Its integers:
KEY, WORD_KEY = 0, 1  # hashes of its text, and of the open word
LAST = 2  # its last symbol
NODE = 3  # where the open word is in the lexicon
LENGTH = 4  # of the open word, in bytes
CONTEXT = 5  # the caller's number for what the models remember of the whole words
STEP = 6  # the row of steps for the open word in that context; -1 until it is needed
TRACE = 7  # its last entry in the trace, where a row is (the entry before, a symbol)
UNTRACED = 8  # of a candidate: whether LAST is not in the trace yet
INTEGERS = 9
# Its floats:
IN_BLANK, IN_SYMBOL, IN_EITHER = 0, 1, 2  # log-probabilities of its paths, by whether they end in a blank
TOTAL = 3  # its score, with a guess for the open word
LARGEST = 4  # of a candidate: the largest term of its sums, whose trace it keeps
PROVISIONAL = 5  # the boost of a hotword that has begun, which only the last word's step gives
COST = 6  # the weighted cost of its whole words. Any further columns are sums too: one for each term
# A step ends a word. It has the next context, and then the floats from PROVISIONAL on.
NEXT_CONTEXT, STEP_SHIFT = 0, PROVISIONAL - 1

FRAME, SIZE, TRACED, STEPS, ASKED = range(5)  # the counters


class Symbols(NamedTuple):
    blank: int
    opens: Array  # [symbols]: whether it starts a new word
    letters: Array  # symbol s spells letters[ends[s]:ends[s + 1]]
    ends: Array


class Lexicon(NamedTuple):
    """The words that the search expects, and what it guesses a word will cost before the word ends."""

    tree: Array
    outlook: Array
    is_closed: int  # whether only the tree's words may be spelled
    unigram_weight: float
    word_penalty: float
    unknown_cost: float  # of a word outside the tree, weighted
    byte_cost: float  # and of each of its bytes beyond the usual
    usual_bytes: float


class Hypotheses(NamedTuple):
    integers: Array  # [hypotheses, INTEGERS]
    floats: Array


class Steps(NamedTuple):
    """The caller's answers so far, each for a word in a context."""

    rows: Array  # as many as the trace has
    table: Array  # a hash table of (key, row), whose size is a power of two
    asked: Array  # [beam]: a hypothesis for each of the newest rows, which the caller must fill in


class Scratch(NamedTuple):
    tried: Array  # a frame's best symbols, the best first
    table: Array  # a hash table of the candidates
    order: Array  # [beam]: the best candidates


def build_tree(text: Array, ends: Array, values: Array, tree: Array, outlook: Array, used: Array) -> None:
    """Word i is text[ends[i]:ends[i + 1]]. `values` has its unigram cost and boost. `tree` starts as -1."""
    for word in range(len(ends) - 1):
        node, length = ROOT, ends[word + 1] - ends[word]
        for depth in range(length):
            byte, child = text[ends[word] + depth], tree[node, CHILD]
            while child >= 0 and tree[child, BYTE] != byte:
                child = tree[child, SIBLING]
            if child < 0:
                child = used[0]
                used[0] += 1
                tree[child, BYTE], tree[child, SIBLING], tree[node, CHILD] = byte, tree[node, CHILD], child
                outlook[child, UNIGRAM] = math.inf
            node = child
            outlook[node, UNIGRAM] = min(outlook[node, UNIGRAM], values[word, UNIGRAM])
            outlook[node, PROMISE] = max(outlook[node, PROMISE], values[word, PROMISE] * (depth + 1) / length)
        tree[node, WORD] = word


def advance(
    scores: Array,  # [frames, symbols] of log-probabilities
    margin: float,
    symbols: Symbols,
    lexicon: Lexicon,
    beam: Hypotheses,  # the best first
    candidates: Hypotheses,  # room for the next frame's
    steps: Steps,
    trace: Array,
    counters: Array,
    scratch: Scratch,
) -> None:
    """Go on until the frames end, room runs out, or new steps must be filled in."""
    counters[ASKED], width = 0, len(beam.integers)
    while counters[FRAME] < len(scores) and max(counters[TRACED], counters[STEPS]) + width <= len(trace):
        frame, size = scores[counters[FRAME]], counters[SIZE]

        # 1. Choose the symbols to try. No hypothesis may take one that would leave it below the floor.
        least = _best_allowed(frame, symbols, lexicon, beam) - margin
        tried = scratch.tried[: _choose_symbols(frame, symbols.blank, least, scratch.tried)]
        floor = beam.floats[0, TOTAL] + least

        # 2. Stop to ask about the words that may end here, unless their steps are known.
        for symbol in tried:
            if symbols.opens[symbol]:
                _find_steps(floor - frame[symbol], lexicon, beam, steps, counters)
                break
        if counters[ASKED]:
            return

        # 3. Each hypothesis stays as it is, or gains a symbol.
        slots = 2
        while slots <= 2 * size * (len(tried) + 1):
            slots *= 2
        table = scratch.table[:slots]
        _stay(frame, symbols.blank, beam, size, candidates, table)
        count = size
        for i in range(size):
            for symbol in tried:
                if beam.floats[i, TOTAL] + frame[symbol] < floor:
                    break
                count = _gain(frame, symbol, symbols, lexicon, beam, i, steps, candidates, count, table)

        # 4. The best candidates become the beam.
        best = _total_scores(candidates, count, lexicon)
        size = _choose_candidates(candidates.floats, count, best - margin, scratch.order)
        _keep(candidates, scratch.order[:size], beam, trace, counters)
        counters[FRAME], counters[SIZE] = counters[FRAME] + 1, size


@helper
def _log_add(a: float, b: float) -> float:
    high, low = max(a, b), min(a, b)
    return high if low <= high - 36 else high + math.log1p(math.exp(low - high))


@helper
def _hashed(key: int, value: int) -> int:
    mixed = (key ^ (value + 1)) * 0x2545F4914F6CDD1D
    return mixed ^ ((mixed >> 32) & 0xFFFFFFFF)


@helper
def _node_after(node: int, symbol: int, symbols: Symbols, lexicon: Lexicon) -> int:
    tree = lexicon.tree
    if symbols.opens[symbol]:
        if lexicon.is_closed and node != ROOT and tree[node, WORD] < 0:
            return FORBIDDEN
        node = ROOT
    for at in range(symbols.ends[symbol], symbols.ends[symbol + 1]):
        if node != NOWHERE:
            node = tree[node, CHILD]
            while node != NOWHERE and tree[node, BYTE] != symbols.letters[at]:
                node = tree[node, SIBLING]
    return FORBIDDEN if lexicon.is_closed and node == NOWHERE else node


@helper
def _best_allowed(frame: Array, symbols: Symbols, lexicon: Lexicon, beam: Hypotheses) -> Any:
    """The score of the best symbol that the leading hypothesis may take."""
    best, last, node = frame[symbols.blank], beam.integers[0, LAST], beam.integers[0, NODE]
    for symbol in range(len(frame)):
        if frame[symbol] > best and (
            symbol == last or _node_after(node, symbol, symbols, lexicon) != FORBIDDEN
        ):
            best = frame[symbol]
    return best


@helper
def _insert(ranked: Array, count: int, item: int, scores: Array) -> int:
    """Put an item among the `count` that are sorted by falling score, and drop one if there is no room."""
    at, count = count, min(count + 1, len(ranked))
    while at > 0 and scores[ranked[at - 1]] < scores[item]:
        if at < count:
            ranked[at] = ranked[at - 1]
        at -= 1
    if at < count:
        ranked[at] = item
    return count


@helper
def _choose_symbols(frame: Array, blank: int, least: float, tried: Array) -> int:
    count = 0
    for symbol in range(len(frame)):
        if symbol != blank and frame[symbol] >= least:
            count = _insert(tried, count, symbol, frame)
    return count


@helper
def _find_steps(least: float, lexicon: Lexicon, beam: Hypotheses, steps: Steps, counters: Array) -> None:
    """Give a step to the open word of each hypothesis whose total is at least `least`."""
    rows, table = beam.integers, steps.table
    for i in range(counters[SIZE]):
        if beam.floats[i, TOTAL] < least:
            break
        may_end = not lexicon.is_closed or lexicon.tree[rows[i, NODE], WORD] >= 0
        if rows[i, LENGTH] and rows[i, STEP] < 0 and may_end:
            key = _hashed(_hashed(0, rows[i, CONTEXT]), rows[i, WORD_KEY])
            slot = key & (len(table) - 1)
            while table[slot, 1] >= 0 and table[slot, 0] != key:
                slot = (slot + 1) & (len(table) - 1)
            if table[slot, 1] < 0:
                table[slot, 0], table[slot, 1], steps.asked[counters[ASKED]] = key, counters[STEPS], i
                counters[STEPS] += 1
                counters[ASKED] += 1
            rows[i, STEP] = table[slot, 1]


@helper
def _slot_of(key: int, last: int, length: int, candidates: Array, table: Array) -> int:
    """Where the table has the candidate with this text and last symbol, or else a free place for it."""
    slot = _hashed(key, last) & (len(table) - 1)
    while table[slot] >= 0:
        j = table[slot]
        if candidates[j, KEY] == key and candidates[j, LAST] == last and candidates[j, LENGTH] == length:
            break
        slot = (slot + 1) & (len(table) - 1)
    return slot


@helper
def _copy(source: Hypotheses, i: int, target: Hypotheses, j: int) -> None:
    for column in range(INTEGERS):
        target.integers[j, column] = source.integers[i, column]
    for column in range(source.floats.shape[1]):
        target.floats[j, column] = source.floats[i, column]


@helper
def _stay(
    frame: Array, blank: int, beam: Hypotheses, size: int, candidates: Hypotheses, table: Array
) -> None:
    """The first candidates are the hypotheses themselves, after a blank or their last symbol again."""
    rows, floats = candidates
    for slot in range(len(table)):
        table[slot] = -1
    for i in range(size):
        _copy(beam, i, candidates, i)
        table[_slot_of(rows[i, KEY], rows[i, LAST], rows[i, LENGTH], rows, table)] = i
        floats[i, IN_BLANK] = floats[i, IN_EITHER] + frame[blank]
        floats[i, IN_SYMBOL] += frame[rows[i, LAST]]
        floats[i, LARGEST] = max(floats[i, IN_BLANK], floats[i, IN_SYMBOL])


@helper
def _gain(
    frame: Array,
    symbol: int,
    symbols: Symbols,
    lexicon: Lexicon,
    beam: Hypotheses,
    i: int,
    steps: Steps,
    candidates: Hypotheses,
    count: int,
    table: Array,
) -> int:
    """Add a symbol to hypothesis i, and return the new number of candidates. Paths that agree are summed."""
    old, (rows, floats) = beam.integers, candidates
    score = frame[symbol] + beam.floats[i, IN_BLANK if symbol == old[i, LAST] else IN_EITHER]
    node = _node_after(old[i, NODE], symbol, symbols, lexicon)
    if node == FORBIDDEN or score == -math.inf:
        return count

    key, word_key, length = old[i, KEY], old[i, WORD_KEY], old[i, LENGTH]
    ends_word = symbols.opens[symbol] != 0 and length > 0
    if ends_word:
        word_key, length = 0, 0
    for at in range(symbols.ends[symbol], symbols.ends[symbol + 1]):
        if length == 0:  # the space counts only now, so that a last boundary leaves the text's key alone
            key = _hashed(key, 256)
        key, word_key = _hashed(key, symbols.letters[at]), _hashed(word_key, symbols.letters[at])
        length += 1

    slot = _slot_of(key, symbol, length, rows, table)
    j = table[slot]
    if j < 0:
        j = table[slot] = count
        count += 1
        _copy(beam, i, candidates, j)
        rows[j, KEY], rows[j, WORD_KEY], rows[j, LENGTH] = key, word_key, length
        rows[j, LAST], rows[j, NODE], rows[j, STEP] = symbol, node, -1
        floats[j, IN_BLANK] = floats[j, IN_SYMBOL] = floats[j, LARGEST] = -math.inf
        if ends_word:
            rows[j, CONTEXT], floats[j, PROVISIONAL] = int(steps.rows[old[i, STEP], NEXT_CONTEXT]), 0.0
            for column in range(PROVISIONAL, floats.shape[1]):
                floats[j, column] += steps.rows[old[i, STEP], column - STEP_SHIFT]
    floats[j, IN_SYMBOL] = _log_add(floats[j, IN_SYMBOL], score)
    if score > floats[j, LARGEST]:
        floats[j, LARGEST], rows[j, TRACE], rows[j, UNTRACED] = score, old[i, TRACE], 1
    return count


@helper
def _total_scores(candidates: Hypotheses, count: int, lexicon: Lexicon) -> float:
    """Fill in the candidates' totals, and return the best."""
    rows, floats = candidates
    best = -math.inf
    for j in range(count):
        cost, node = floats[j, COST] - floats[j, PROVISIONAL], rows[j, NODE]
        if node == NOWHERE:
            cost += lexicon.word_penalty + lexicon.unknown_cost
            cost += lexicon.byte_cost * max(0.0, rows[j, LENGTH] - lexicon.usual_bytes)
        elif node != ROOT:
            cost += lexicon.word_penalty + lexicon.unigram_weight * lexicon.outlook[node, UNIGRAM]
            cost -= lexicon.outlook[node, PROMISE]
        floats[j, IN_EITHER] = _log_add(floats[j, IN_BLANK], floats[j, IN_SYMBOL])
        floats[j, TOTAL] = floats[j, IN_EITHER] - cost
        best = max(best, floats[j, TOTAL])
    return best


@helper
def _choose_candidates(floats: Array, count: int, least: float, order: Array) -> int:
    size, totals = 0, floats[:, TOTAL]
    for j in range(count):
        if totals[j] >= least:
            size = _insert(order, size, j, totals)
    return size


@helper
def _keep(candidates: Hypotheses, chosen: Array, beam: Hypotheses, trace: Array, counters: Array) -> None:
    rows = beam.integers
    for i in range(len(chosen)):
        _copy(candidates, chosen[i], beam, i)
        if rows[i, UNTRACED]:
            trace[counters[TRACED], 0], trace[counters[TRACED], 1] = rows[i, TRACE], rows[i, LAST]
            rows[i, TRACE], rows[i, UNTRACED] = counters[TRACED], 0
            counters[TRACED] += 1
