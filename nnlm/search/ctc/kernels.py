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
KEY, WORD_KEY = 0, 1  # hashes of its text, and of the open word
LAST = 2  # its last symbol
NODE = 3  # where the open word is in the lexicon
LENGTH = 4  # of the open word, in bytes
CONTEXT = 5  # the caller's number for what the models remember of the whole words
STEP = 6  # the row of `steps` for the open word in that context; -1 until it is needed
TRACE = 7  # its last entry in the trace, where a row is (the entry before, a symbol)
UNTRACED = 8  # of a candidate: whether LAST is not in the trace yet
# Its floats. Four are sums over its whole words, and LOAN is the last one's. A step has the same five.
LM_COST, WORDS, OOVS, BOOST, LOAN = range(5)
IN_BLANK, IN_SYMBOL, IN_EITHER = 5, 6, 7  # log-probabilities of its paths, by whether they end in a blank
TOTAL = 8  # its weighted score, with a guess for the open word
LARGEST = 9  # of a candidate: the largest term of its sums, whose trace it keeps
INTEGERS, FLOATS = 9, 10
NEXT_CONTEXT, STEP_FLOATS = 5, 6  # a step's last column, and its width

FRAME, SIZE, TRACED, STEPS, ASKED = range(5)  # the counters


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
    oov_penalty: float,
    unknown_cost: float,  # of a word outside the tree, weighted
    byte_cost: float,  # and of each of its bytes beyond the usual
    usual_bytes: float,
    margin: float,
    counters: Array,
    beam: Array,  # [beam, INTEGERS], the best first
    beam_scores: Array,  # [beam, FLOATS]
    trace: Array,
    steps: Array,  # as many rows as the trace
    step_table: Array,  # a hash table of (key, row of steps), whose size is a power of two
    asked: Array,  # [beam]
    tried: Array,  # room for a frame's best symbols
    new: Array,  # room for the candidates, and their scores
    new_scores: Array,
    table: Array,  # room for a hash table of them
    order: Array,  # [beam]
) -> None:
    """Go on until the frames end, room runs out, or the newest steps must be filled in.

    `asked` then has a hypothesis for each of those steps.
    """

    def log_add(a: float, b: float) -> float:
        high, low = max(a, b), min(a, b)
        return high if low <= high - 36 else high + math.log1p(math.exp(low - high))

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

    def place_of(key: int, last: int, length: int, mask: int) -> int:
        place = hashed(key, last) & mask
        while table[place] >= 0:
            held = table[place]
            if new[held, KEY] == key and new[held, LAST] == last and new[held, LENGTH] == length:
                break
            place = (place + 1) & mask
        return place

    counters[ASKED] = 0
    while counters[FRAME] < len(scores) and max(counters[TRACED], counters[STEPS]) + len(beam) <= len(trace):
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

        # 2. Stop to ask about the words that may end here, unless their steps are known.
        for rank in range(symbols):
            if opens[tried[rank]]:
                for i in range(size):
                    if beam_scores[i, TOTAL] + scores[frame, tried[rank]] < floor:
                        break
                    may_end = not is_closed or tree[beam[i, NODE], WORD] >= 0
                    if beam[i, LENGTH] and beam[i, STEP] < 0 and may_end:
                        key = hashed(hashed(0, beam[i, CONTEXT]), beam[i, WORD_KEY])
                        place = key & (len(step_table) - 1)
                        while step_table[place, 1] >= 0 and step_table[place, 0] != key:
                            place = (place + 1) & (len(step_table) - 1)
                        if step_table[place, 1] < 0:
                            step_table[place, 0], step_table[place, 1] = key, counters[STEPS]
                            asked[counters[ASKED]] = i
                            counters[STEPS] += 1
                            counters[ASKED] += 1
                        beam[i, STEP] = step_table[place, 1]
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
            table[place_of(beam[i, KEY], beam[i, LAST], beam[i, LENGTH], mask)] = i
            for field in range(INTEGERS):
                new[i, field] = beam[i, field]
            for field in range(FLOATS):
                new_scores[i, field] = beam_scores[i, field]
            new_scores[i, IN_BLANK] = beam_scores[i, IN_EITHER] + scores[frame, blank]
            new_scores[i, IN_SYMBOL] += scores[frame, beam[i, LAST]]
            new_scores[i, LARGEST] = max(new_scores[i, IN_BLANK], new_scores[i, IN_SYMBOL])

        # 4. Or it gains a symbol. Paths with the same text and last symbol are summed.
        count = size
        for i in range(size):
            for rank in range(symbols):
                symbol = tried[rank]
                if beam_scores[i, TOTAL] + scores[frame, symbol] < floor:
                    break
                term = (
                    scores[frame, symbol] + beam_scores[i, IN_BLANK if symbol == beam[i, LAST] else IN_EITHER]
                )
                node = node_after(i, symbol)
                if node == FORBIDDEN or term == -math.inf:
                    continue
                key, word_key, length = beam[i, KEY], beam[i, WORD_KEY], beam[i, LENGTH]
                closes = opens[symbol] != 0 and length > 0
                if closes:
                    word_key, length = 0, 0
                if length == 0 and ends[symbol + 1] > ends[symbol]:
                    key = hashed(
                        key, 256
                    )  # at a word's start, so that a last boundary leaves the text's key alone
                for at in range(ends[symbol], ends[symbol + 1]):
                    key, word_key, length = (
                        hashed(key, letters[at]),
                        hashed(word_key, letters[at]),
                        length + 1,
                    )
                place = place_of(key, symbol, length, mask)
                j = table[place]
                if j < 0:
                    j = table[place] = count
                    count += 1
                    new[j, KEY], new[j, WORD_KEY], new[j, LENGTH] = key, word_key, length
                    new[j, LAST], new[j, NODE], new[j, STEP] = symbol, node, -1
                    new[j, CONTEXT] = int(steps[beam[i, STEP], NEXT_CONTEXT]) if closes else beam[i, CONTEXT]
                    for field in range(LOAN):
                        new_scores[j, field] = beam_scores[i, field] + (
                            steps[beam[i, STEP], field] if closes else 0
                        )
                    new_scores[j, LOAN] = steps[beam[i, STEP], LOAN] if closes else beam_scores[i, LOAN]
                    new_scores[j, IN_BLANK] = new_scores[j, IN_SYMBOL] = new_scores[j, LARGEST] = -math.inf
                new_scores[j, IN_SYMBOL] = log_add(new_scores[j, IN_SYMBOL], term)
                if term > new_scores[j, LARGEST]:
                    new_scores[j, LARGEST], new[j, TRACE], new[j, UNTRACED] = term, beam[i, TRACE], 1

        # 5. Rank the candidates, and keep the best.
        best = -math.inf
        for j in range(count):
            cost = lm_weight * new_scores[j, LM_COST] - new_scores[j, BOOST] - new_scores[j, LOAN]
            cost += word_penalty * new_scores[j, WORDS] + oov_penalty * new_scores[j, OOVS]
            node = new[j, NODE]
            if node == NOWHERE:
                cost += word_penalty + unknown_cost + byte_cost * max(0.0, new[j, LENGTH] - usual_bytes)
            elif node != ROOT:
                cost += word_penalty + lm_weight * outlook[node, UNIGRAM] - outlook[node, PROMISE]
            new_scores[j, IN_EITHER] = log_add(new_scores[j, IN_BLANK], new_scores[j, IN_SYMBOL])
            new_scores[j, TOTAL] = new_scores[j, IN_EITHER] - cost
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


def viterbi(frames: Array, columns: Array, skips: Array, rows: Array) -> None:
    """Forced alignment: from the states' scores in rows[0], those after each frame.

    State 2k is the blank before label k, and the blank is column 0 of `frames`. skips[k] is 0 if label k may
    follow the one before without a blank, and else -inf. The rows are used in turn, so two are enough.
    """
    for time in range(len(frames)):
        frame, old, new = frames[time], rows[time % len(rows)], rows[(time + 1) % len(rows)]
        in_blank, label_before = frame[0], -math.inf
        for k in range(len(columns)):
            blank, label = old[2 * k], old[2 * k + 1]
            new[2 * k] = max(blank, label_before) + in_blank
            new[2 * k + 1] = max(label, blank, label_before + skips[k]) + frame[columns[k]]
            label_before = label
