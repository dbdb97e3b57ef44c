"""The beam search's compiled loop. It queries an n-gram of words itself, and asks its caller the rest."""

import math
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from nnlm.compiler.library import helper
from nnlm.formats import arpa
from nnlm.formats.arpa import UNKNOWN_ID
from nnlm.lm import ngram_table, spelling
from nnlm.lm.ngram_table import Arrays, score_word
from nnlm.lm.spelling import WORD_END

Array: TypeAlias = NDArray[Any]
COMPILED_WITH = [arpa, ngram_table, spelling]

# A node of the lexicon's tree: the byte that leads to it, its first child, its next sibling, and its word.
BYTE, CHILD, SIBLING, WORD = range(4)
NO_WORD, ASK, PART = -1, -2, -3  # the last two are asked about, and any other WORD is an n-gram's id
SPACE = 32  # a closed lexicon may go on after this BYTE, from a PART of a word that a boundary cuts
# What the words below a node hold out: the least unigram cost, and a part of the greatest hotword boost.
UNIGRAM, PROMISE = range(2)
ROOT, NOWHERE, FORBIDDEN = 0, -1, -2  # a spelling that leaves the tree is NOWHERE

# What a model may do to a word with some symbol: only fold it, also split it unless it is known, or anything.
ONLY_LETTERS, WHOLE_IF_KNOWN, ANYTHING = range(3)

# A hypothesis is some whole words, and the spelling of one more. Its integers:
KEY, WORD_KEY = 0, 1  # hashes of its text, and of the open word
LAST = 2  # its last symbol
NODE = 3  # where the open word is in the lexicon
LENGTH = 4  # of the open word, in bytes
SPELLING = 5  # the open word's state in the model of spelling
DOUBT = 6  # the greatest of the open word's symbols
CONTEXT = 7  # of the whole words: the n-gram's state or, if negative, the caller's number for their history
STEP = 8  # the row of steps for the open word in that context; -1 until it is needed
TRACE = 9  # its last entry in the trace, where a row is (the entry before, a symbol)
UNTRACED = 10  # of a candidate: whether LAST is not in the trace yet
INTEGERS = 11
# Its floats:
IN_BLANK, IN_SYMBOL, IN_EITHER = 0, 1, 2  # log-probabilities of its paths, by whether they end in a blank
TOTAL = 3  # its score, with a guess for the open word
LARGEST = 4  # of a candidate: the largest term of its sums, whose trace it keeps
SPELLED = 5  # the open word's cost so far in the model of spelling
LETTER_COUNT = 6  # of its whole text
PROVISIONAL = 7  # the boost of a hotword that has begun, which only the last word's step gives
COST = 8  # the weighted cost of its whole words. Any further columns are sums too: one for each term
LM_COST, WORD_COUNT, OOV_COUNT = 9, 10, 11  # the first three of those
# A step ends a word. It has the next context, and then the floats from PROVISIONAL on.
NEXT_CONTEXT, STEP_SHIFT = 0, PROVISIONAL - 1

_HEARD = 0.6  # of the margin. In an open search, fainter symbols hardly ever win

FRAME, SIZE, TRACED, STEPS, ASKED = range(5)  # the counters


class Symbols(NamedTuple):
    blank: int
    opens: Array  # [symbols]: whether it starts a new word
    closes: Array  # whether the word ends after it
    doubts: Array
    letter_counts: Array
    letters: Array  # symbol s spells letters[ends[s]:ends[s + 1]]
    ends: Array
    folded: Array  # the same, as the lexicon spells them
    folded_ends: Array


class Lexicon(NamedTuple):
    """The words that the search expects, and the model of all others' spelling."""

    tree: Array
    outlook: Array
    is_closed: int  # whether only the tree's words may be spelled
    byte_columns: Array
    spelling_costs: Array  # [states, columns]
    spelling_after: Array
    unknown_guess: float  # the cost of being unknown, without any context
    log_kept: float  # the n-gram's share of each probability
    log_added: float  # the rest, which goes to the unknown words


class Weights(NamedTuple):
    lm: float
    guess: float  # of the lexicon's costs
    word: float
    letter: float
    oov: float


class Hypotheses(NamedTuple):
    integers: Array  # [hypotheses, INTEGERS]
    floats: Array


class Steps(NamedTuple):
    """The answers so far, each for a word in a context."""

    rows: Array
    table: Array  # a hash table of (key, row), whose size is a power of two
    asked: Array  # [beam]: the hypotheses whose steps the caller must fill in


class Scratch(NamedTuple):
    tried: Array  # a frame's best symbols, the best first
    table: Array  # a hash table of the candidates
    order: Array  # [beam]: the best candidates


def build_tree(
    text: Array,
    ends: Array,
    ids: Array,
    values: Array,
    tree: Array,
    outlook: Array,
    reached: Array,
    used: Array,
) -> None:
    """Word i is text[ends[i]:ends[i + 1]]. `values` has its unigram cost and boost. `tree` starts as -1.

    `reached` has a row for each word: its number, and ROOT. All words go down a level together, so that
    siblings lie side by side if the words are sorted.
    """
    count, depth = len(reached), 0
    while count:
        waiting, count = count, 0
        for at in range(waiting):
            word, node = reached[at, 0], reached[at, 1]
            length = ends[word + 1] - ends[word]
            if depth == length:
                tree[node, WORD] = ids[word]
                continue
            byte = text[ends[word] + depth]
            child = find_child(tree, node, byte)
            if child == NOWHERE:
                child = used[0]
                used[0] += 1
                tree[child, BYTE], tree[child, SIBLING], tree[node, CHILD] = byte, tree[node, CHILD], child
                outlook[child, UNIGRAM] = math.inf
            outlook[child, UNIGRAM] = min(outlook[child, UNIGRAM], values[word, UNIGRAM])
            outlook[child, PROMISE] = max(
                outlook[child, PROMISE], values[word, PROMISE] * (depth + 1) / length
            )
            reached[count, 0], reached[count, 1] = word, child
            count += 1
        depth += 1


def advance(
    scores: Array,  # [frames, symbols] of log-probabilities
    margin: float,
    slack: float,  # what a symbol may win back, by the models and the hotwords
    symbols: Symbols,
    lexicon: Lexicon,
    ngram: Arrays,  # it is read only for a CONTEXT that is not negative
    weights: Weights,
    beam: Hypotheses,  # the best first
    candidates: Hypotheses,  # room for the next frame's
    steps: Steps,
    trace: Array,
    counters: Array,
    scratch: Scratch,
) -> None:
    """Go on until the frames end, room runs out, or new steps must be filled in."""
    counters[ASKED], width = 0, len(beam.integers)
    while counters[FRAME] < len(scores):
        if counters[TRACED] + width > len(trace) or counters[STEPS] + width > len(steps.rows):
            return
        frame, size = scores[counters[FRAME]], counters[SIZE]

        # 1. Choose the symbols to try. No hypothesis may take one that would leave it below the floor.
        reach = margin
        if size == width:  # then a newcomer must also come near the last of the beam
            reach = min(margin, beam.floats[0, TOTAL] - beam.floats[size - 1, TOTAL] + slack)
        top = _best_allowed(frame, symbols, lexicon, beam)
        least = top - (reach if lexicon.is_closed else min(reach, _HEARD * margin + slack))
        tried = scratch.tried[: _choose_symbols(frame, symbols.blank, least, scratch.tried)]
        floor = beam.floats[0, TOTAL] + top - reach
        if not len(tried):  # as in most frames
            _stay_in_place(frame, symbols.blank, beam, size)
            counters[FRAME] += 1
            continue

        # 2. Find the steps of the words that may end here, and stop if the caller must give some.
        opening = -math.inf
        for symbol in tried:
            if symbols.opens[symbol]:
                opening = max(opening, frame[symbol])
        for i in range(size):
            ending = frame[tried[0]] if symbols.closes[beam.integers[i, LAST]] else opening
            if beam.floats[i, TOTAL] + ending >= floor:
                _find_step(lexicon, ngram, weights, beam, i, steps, counters)
        if counters[ASKED]:
            return

        # 3. Each hypothesis stays as it is, or gains a symbol.
        slots = 2
        while slots <= 2 * size * (len(tried) + 1):
            slots *= 2
        table = scratch.table[:slots]
        count = _stay(frame, symbols.blank, floor, beam, size, candidates, table)
        for i in range(size):
            for symbol in tried:
                if beam.floats[i, TOTAL] + frame[symbol] < floor:
                    break
                count = _gain(frame, symbol, symbols, lexicon, beam, i, steps, candidates, count, table)

        # 4. The best candidates become the beam.
        best = _total_scores(candidates, count, lexicon, weights)
        size = _choose_candidates(candidates.floats, count, best - margin, scratch.order)
        _keep(candidates, scratch.order[:size], beam, trace, counters)
        counters[FRAME], counters[SIZE] = counters[FRAME] + 1, size


@helper
def _log_add(a: float, b: float) -> float:
    high, low = max(a, b), min(a, b)
    return high if low <= high - 17 else high + math.log(1 + math.exp(low - high))


@helper
def _hashed(key: int, value: int) -> int:
    mixed = (key ^ (value + 1)) * 0x2545F4914F6CDD1D
    return mixed ^ ((mixed >> 32) & 0xFFFFFFFF)


@helper
def find_child(tree: Array, parent: int, byte: int) -> int:
    node = tree[parent, CHILD]
    while node != NOWHERE and tree[node, BYTE] != byte:
        node = tree[node, SIBLING]
    return int(node)


@helper
def _node_after(rows: Array, i: int, symbol: int, symbols: Symbols, lexicon: Lexicon) -> int:
    tree, node = lexicon.tree, rows[i, NODE]
    if symbols.opens[symbol] or symbols.closes[rows[i, LAST]]:
        if lexicon.is_closed and node != ROOT and tree[node, WORD] == NO_WORD:
            return FORBIDDEN
        node = max(ROOT, find_child(tree, node, SPACE)) if lexicon.is_closed else ROOT
    for at in range(symbols.folded_ends[symbol], symbols.folded_ends[symbol + 1]):
        if node != NOWHERE:
            node = find_child(tree, node, symbols.folded[at])
    return FORBIDDEN if lexicon.is_closed and node == NOWHERE else int(node)


@helper
def _best_allowed(frame: Array, symbols: Symbols, lexicon: Lexicon, beam: Hypotheses) -> Any:
    """The score of the best symbol that the leading hypothesis may take."""
    best, rows = frame[symbols.blank], beam.integers
    for symbol in range(len(frame)):
        if frame[symbol] > best and (
            not lexicon.is_closed
            or symbol == rows[0, LAST]
            or _node_after(rows, 0, symbol, symbols, lexicon) != FORBIDDEN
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
def _find_step(
    lexicon: Lexicon, ngram: Arrays, weights: Weights, beam: Hypotheses, i: int, steps: Steps, counters: Array
) -> None:
    """Give a step to hypothesis i's open word, if that may end."""
    rows, table = beam.integers, steps.table
    if not rows[i, LENGTH] or rows[i, STEP] >= 0:
        return
    word = NO_WORD if rows[i, NODE] == NOWHERE else lexicon.tree[rows[i, NODE], WORD]
    if lexicon.is_closed and word == NO_WORD:
        return
    key = _hashed(_hashed(0, rows[i, CONTEXT]), rows[i, WORD_KEY])
    slot = key & (len(table) - 1)
    while table[slot, 1] >= 0 and table[slot, 0] != key:
        slot = (slot + 1) & (len(table) - 1)
    if table[slot, 1] < 0:
        table[slot, 0], table[slot, 1] = key, counters[STEPS]
        counters[STEPS] += 1
        most_doubt = ONLY_LETTERS if word == NO_WORD else WHOLE_IF_KNOWN
        if rows[i, CONTEXT] >= 0 and word >= NO_WORD and rows[i, DOUBT] <= most_doubt:
            _query(lexicon, ngram, weights, beam, i, word, steps.rows[table[slot, 1]])
        else:
            steps.asked[counters[ASKED]] = i
            counters[ASKED] += 1
    rows[i, STEP] = table[slot, 1]


@helper
def _query(
    lexicon: Lexicon, ngram: Arrays, weights: Weights, beam: Hypotheses, i: int, word: int, step: Array
) -> None:
    """Fill in a step from the n-gram, as `OpenVocabulary` would score the word."""
    is_unknown = word == NO_WORD
    log_prob, state = score_word(ngram, beam.integers[i, CONTEXT], UNKNOWN_ID if is_unknown else word)
    log_prob += lexicon.log_kept
    if is_unknown:
        spelled = beam.floats[i, SPELLED] + lexicon.spelling_costs[beam.integers[i, SPELLING], WORD_END]
        log_prob = _log_add(log_prob, lexicon.log_added) - spelled
    for column in range(len(step)):
        step[column] = 0.0
    step[NEXT_CONTEXT], step[LM_COST - STEP_SHIFT] = state, -log_prob
    step[WORD_COUNT - STEP_SHIFT], step[OOV_COUNT - STEP_SHIFT] = 1.0, is_unknown
    step[COST - STEP_SHIFT] = weights.word + weights.oov * is_unknown - weights.lm * log_prob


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
def _stay_in_place(frame: Array, blank: int, beam: Hypotheses, size: int) -> None:
    """Where only the blank is likely, all hypotheses lose nearly the same, and keep their order."""
    rows, floats = beam
    for i in range(size):
        before = floats[i, IN_EITHER]
        floats[i, IN_BLANK] = before + frame[blank]
        floats[i, IN_SYMBOL] += frame[rows[i, LAST]]
        floats[i, IN_EITHER] = _log_add(floats[i, IN_BLANK], floats[i, IN_SYMBOL])
        floats[i, TOTAL] += floats[i, IN_EITHER] - before


@helper
def _stay(
    frame: Array, blank: int, floor: float, beam: Hypotheses, size: int, candidates: Hypotheses, table: Array
) -> int:
    """The first candidates are the hypotheses themselves, after a blank or their last symbol again."""
    (rows, floats), count = candidates, 0
    for slot in range(len(table)):
        table[slot] = -1
    for i in range(size):
        in_blank = beam.floats[i, IN_EITHER] + frame[blank]
        in_symbol = beam.floats[i, IN_SYMBOL] + frame[beam.integers[i, LAST]]
        largest = max(in_blank, in_symbol)
        if i and beam.floats[i, TOTAL] - beam.floats[i, IN_EITHER] + largest < floor:
            continue
        j, count = count, count + 1
        _copy(beam, i, candidates, j)
        table[_slot_of(rows[j, KEY], rows[j, LAST], rows[j, LENGTH], rows, table)] = j
        floats[j, IN_BLANK], floats[j, IN_SYMBOL], floats[j, LARGEST] = in_blank, in_symbol, largest
    return count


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
    node = _node_after(old, i, symbol, symbols, lexicon)
    if node == FORBIDDEN or score == -math.inf:
        return count

    key, word_key, length = old[i, KEY], old[i, WORD_KEY], old[i, LENGTH]
    ends_word = length > 0 and (symbols.opens[symbol] != 0 or symbols.closes[old[i, LAST]] != 0)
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
        _spell(symbol, symbols, lexicon, candidates, j, ends_word or not old[i, LENGTH])
    floats[j, IN_SYMBOL] = _log_add(floats[j, IN_SYMBOL], score)
    if score > floats[j, LARGEST]:
        floats[j, LARGEST], rows[j, TRACE], rows[j, UNTRACED] = score, old[i, TRACE], 1
    return count


@helper
def _spell(
    symbol: int, symbols: Symbols, lexicon: Lexicon, candidates: Hypotheses, j: int, anew: bool
) -> None:
    """Take a symbol into the spelling of candidate j's open word."""
    rows, floats = candidates
    if anew:
        rows[j, SPELLING], rows[j, DOUBT] = lexicon.spelling_after[0, WORD_END], ONLY_LETTERS
        floats[j, SPELLED] = 0.0
    floats[j, LETTER_COUNT] += symbols.letter_counts[symbol]
    rows[j, DOUBT] = max(rows[j, DOUBT], symbols.doubts[symbol])
    for at in range(symbols.folded_ends[symbol], symbols.folded_ends[symbol + 1]):
        column = lexicon.byte_columns[symbols.folded[at]]
        floats[j, SPELLED] += lexicon.spelling_costs[rows[j, SPELLING], column]
        rows[j, SPELLING] = lexicon.spelling_after[rows[j, SPELLING], column]


@helper
def _total_scores(candidates: Hypotheses, count: int, lexicon: Lexicon, weights: Weights) -> float:
    """Fill in the candidates' totals, and return the best. An open word is guessed at its cheapest."""
    rows, floats = candidates
    best = -math.inf
    for j in range(count):
        cost = floats[j, COST] - floats[j, PROVISIONAL] + weights.letter * floats[j, LETTER_COUNT]
        node = rows[j, NODE]
        if rows[j, LENGTH]:
            guess = math.inf
            if not lexicon.is_closed:
                guess = weights.guess * (lexicon.unknown_guess + floats[j, SPELLED]) + weights.oov
            if node != NOWHERE:
                guess = min(guess, weights.guess * lexicon.outlook[node, UNIGRAM])
                guess -= lexicon.outlook[node, PROMISE]
            cost += weights.word + guess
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
