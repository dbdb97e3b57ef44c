"""The compiled loops of the search. The compiler imports this file alone, so helpers are inner functions."""

import math
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

# A node of the lexicon's tree: the byte that leads to it, its first child, its next sibling, and its word.
BYTE, CHILD, SIBLING, WORD = range(4)
# What the words below a node hold out: the least unigram cost, and a part of the greatest hotword boost.
UNIGRAM, PROMISE = range(2)
ROOT, NOWHERE, FORBIDDEN = 0, -1, -2  # a spelling that leaves the tree is NOWHERE

# A hypothesis is some whole words, and the spelling of one more. Its integers:
KEY = 0  # a hash of its text
LAST = 1  # its last symbol
NODE = 2  # where the open word is in the lexicon
LENGTH = 3  # of the open word, in bytes
HISTORY = 4  # the caller's number for the whole words
CLOSED = 5  # the same with the open word among them; -1 until the caller has been asked
TRACE = 6  # its last entry in the trace, where a row is (the entry before, a symbol)
UNTRACED = 7  # of a candidate: whether LAST is not in the trace yet
# Its floats, which are all natural logs:
IN_BLANK, IN_SYMBOL = 0, 1  # the probability of its paths that end in a blank, and in LAST
LANGUAGE, LANGUAGE_CLOSED = 2, 3  # the caller's scores of HISTORY and CLOSED
TOTAL = 4  # with a guess for the open word
LARGEST = 5  # of a candidate: the largest term of its sums, whose trace it keeps
INTEGERS, FLOATS = 8, 6

FRAME, SIZE, TRACED, ASKED = range(4)  # the counters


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
    blank: int,
    opens: Array,  # [symbols]: whether it starts a new word
    letters: Array,  # symbol s spells letters[ends[s]:ends[s + 1]]
    ends: Array,
    tree: Array,
    outlook: Array,
    is_closed: int,  # whether only the tree's words may be spelled
    lm_weight: float,
    word_penalty: float,
    unknown_cost: float,  # of a word outside the tree, weighted
    letter_cost: float,  # and of each of its bytes
    margin: float,
    counters: Array,
    beam: Array,  # [beam, INTEGERS], the best first
    beam_scores: Array,  # [beam, FLOATS]
    trace: Array,
    asked: Array,  # [beam]
    tried: Array,  # room for a frame's best symbols
    new: Array,  # room for the candidates, and their scores
    new_scores: Array,
    table: Array,  # room for a hash table of them
    order: Array,  # [beam]
) -> None:
    """Go on until the frames end, the trace is full, or the hypotheses in `asked` need CLOSED filled in."""

    def log_add(a: float, b: float) -> float:
        high, low = max(a, b), min(a, b)
        return high if low == -math.inf else high + math.log1p(math.exp(low - high))

    def hashed(key: int, value: int) -> int:
        mixed = (key ^ (value + 1)) * 0x2545F4914F6CDD1D
        return mixed ^ ((mixed >> 32) & 0xFFFFFFFF)

    def node_after(i: int, symbol: int) -> Any:
        node = beam[i, NODE]
        if opens[symbol]:
            if is_closed and node != ROOT and tree[node, WORD] < 0:
                return FORBIDDEN
            node = ROOT
        for at in range(ends[symbol], ends[symbol + 1]):
            if node != NOWHERE:
                node = tree[node, CHILD]
                while node != NOWHERE and tree[node, BYTE] != letters[at]:
                    node = tree[node, SIBLING]
        return FORBIDDEN if is_closed and node == NOWHERE else node

    def place_of(key: int, last: int, mask: int) -> int:
        place = hashed(key, last) & mask
        while table[place] >= 0 and (new[table[place], KEY] != key or new[table[place], LAST] != last):
            place = (place + 1) & mask
        return place

    counters[ASKED] = 0
    while counters[FRAME] < len(scores) and counters[TRACED] + len(beam) <= len(trace):
        frame, size = counters[FRAME], counters[SIZE]

        # 1. Choose the symbols to try: those within the margin of the best that the leader may take.
        reach = scores[frame, blank]
        for symbol in range(scores.shape[1]):
            if scores[frame, symbol] > reach and (
                symbol == beam[0, LAST] or node_after(0, symbol) != FORBIDDEN
            ):
                reach = scores[frame, symbol]
        floor, symbols = beam_scores[0, TOTAL] + reach - margin, 0
        for symbol in range(scores.shape[1]):
            if symbol != blank and scores[frame, symbol] >= reach - margin:
                at = symbols
                symbols = min(symbols + 1, len(tried))
                while at > 0 and scores[frame, tried[at - 1]] < scores[frame, symbol]:
                    if at < symbols:
                        tried[at] = tried[at - 1]
                    at -= 1
                if at < symbols:
                    tried[at] = symbol

        # 2. Stop to ask for the scores of the words that may end here.
        for rank in range(symbols):
            if opens[tried[rank]]:
                for i in range(size):
                    if beam_scores[i, TOTAL] + scores[frame, tried[rank]] < floor:
                        break
                    may_end = not is_closed or tree[beam[i, NODE], WORD] >= 0
                    if beam[i, LENGTH] and beam[i, CLOSED] < 0 and may_end:
                        asked[counters[ASKED]] = i
                        counters[ASKED] += 1
                break
        if counters[ASKED]:
            return

        # 3. Each hypothesis stays as it is, by a blank or by its last symbol again.
        mask = 1
        while mask < 2 * size * (symbols + 1):
            mask = 2 * mask + 1
        for place in range(mask + 1):
            table[place] = -1
        for i in range(size):
            table[place_of(beam[i, KEY], beam[i, LAST], mask)] = i
            for field in range(INTEGERS):
                new[i, field] = beam[i, field]
            for field in range(FLOATS):
                new_scores[i, field] = beam_scores[i, field]
            either = log_add(beam_scores[i, IN_BLANK], beam_scores[i, IN_SYMBOL])
            new_scores[i, IN_BLANK] = either + scores[frame, blank]
            new_scores[i, IN_SYMBOL] += scores[frame, beam[i, LAST]]
            new_scores[i, LARGEST] = max(new_scores[i, IN_BLANK], new_scores[i, IN_SYMBOL])

        # 4. Or it gains a symbol. Paths with the same text and last symbol are summed.
        count = size
        for i in range(size):
            either = log_add(beam_scores[i, IN_BLANK], beam_scores[i, IN_SYMBOL])
            for rank in range(symbols):
                symbol = tried[rank]
                if beam_scores[i, TOTAL] + scores[frame, symbol] < floor:
                    break
                term = scores[frame, symbol] + (
                    beam_scores[i, IN_BLANK] if symbol == beam[i, LAST] else either
                )
                node = node_after(i, symbol)
                if node == FORBIDDEN or term == -math.inf:
                    continue
                closes = opens[symbol] != 0 and beam[i, LENGTH] > 0
                key = hashed(beam[i, KEY], 256) if closes else beam[i, KEY]
                for at in range(ends[symbol], ends[symbol + 1]):
                    key = hashed(key, letters[at])
                place = place_of(key, symbol, mask)
                j = table[place]
                if j < 0:
                    j = table[place] = count
                    count += 1
                    new[j, KEY], new[j, LAST], new[j, NODE], new[j, CLOSED] = key, symbol, node, -1
                    new[j, LENGTH] = (0 if closes else beam[i, LENGTH]) + ends[symbol + 1] - ends[symbol]
                    new[j, HISTORY] = beam[i, CLOSED if closes else HISTORY]
                    new_scores[j, LANGUAGE] = beam_scores[i, LANGUAGE_CLOSED if closes else LANGUAGE]
                    new_scores[j, IN_BLANK] = new_scores[j, IN_SYMBOL] = new_scores[j, LARGEST] = -math.inf
                new_scores[j, IN_SYMBOL] = log_add(new_scores[j, IN_SYMBOL], term)
                if term > new_scores[j, LARGEST]:
                    new_scores[j, LARGEST], new[j, TRACE], new[j, UNTRACED] = term, beam[i, TRACE], 1

        # 5. Rank the candidates, and keep the best.
        best = -math.inf
        for j in range(count):
            node, guess = new[j, NODE], 0.0
            if node == NOWHERE:
                guess = word_penalty + unknown_cost + letter_cost * new[j, LENGTH]
            elif node != ROOT:
                guess = word_penalty + lm_weight * outlook[node, UNIGRAM] - outlook[node, PROMISE]
            either = log_add(new_scores[j, IN_BLANK], new_scores[j, IN_SYMBOL])
            new_scores[j, TOTAL] = either + new_scores[j, LANGUAGE] - guess
            best = max(best, new_scores[j, TOTAL])
        size = 0
        for j in range(count):
            if new_scores[j, TOTAL] >= best - margin:
                at = size
                size = min(size + 1, len(beam))
                while at > 0 and new_scores[order[at - 1], TOTAL] < new_scores[j, TOTAL]:
                    if at < size:
                        order[at] = order[at - 1]
                    at -= 1
                if at < size:
                    order[at] = j
        for i in range(size):
            for field in range(INTEGERS):
                beam[i, field] = new[order[i], field]
            for field in range(FLOATS):
                beam_scores[i, field] = new_scores[order[i], field]
            if beam[i, UNTRACED]:
                trace[counters[TRACED], 0], trace[counters[TRACED], 1] = beam[i, TRACE], beam[i, LAST]
                beam[i, TRACE], beam[i, UNTRACED] = counters[TRACED], 0
                counters[TRACED] += 1
        counters[FRAME], counters[SIZE] = frame + 1, size
