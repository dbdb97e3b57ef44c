"""The inner loops of attention, written for a processor's vectors as those of `tiles` are.

A *block* is as many consecutive queries of one head as a vector has lanes. Its *table* has a vector for each
key that any of them sees, so a softmax needs no sum across lanes. The next head's columns follow this one's
in every array, which is what the loops prefetch.
"""

from collections.abc import Iterator
from typing import Any

from nnlm.backend.cpu.kernels.vectors import I64, LINE, REGISTERS, VECTOR_BYTES, VectorCode

KEYS_AT_ONCE = 8  # tables have room for a multiple of this
SUM_ROWS = min(REGISTERS.in_all, VECTOR_BYTES) // 4  # how many weighted sums are made at once


def _prefetch_next_head(code: VectorCode, rows: list[Any], depth: Any) -> None:
    head = code.builder.mul(depth, I64(code.itemsize))
    with code.loop(code.pieces(head, LINE)) as line:
        for row in rows:
            code.prefetch(code.at(code.builder.add(row, head), line, LINE))


def _each_key(code: VectorCode, keys: Any, table: Any) -> Iterator[tuple[Any, Any]]:
    """Has a loop's body written for each key: its number, and its vector's address."""
    with code.loop(keys) as j:
        yield j, code.at(table, j, VECTOR_BYTES)


def _scale(code: VectorCode, depth: Any) -> Any:
    return code.inverse(code.sqrt(code.spread(code.builder.sitofp(depth, code.real))))


def block_dots(
    code: VectorCode, keys: Any, depth: Any, x: Any, x_step: Any, panel: Any, panel_step: Any, table: Any
) -> None:
    """table = x panel, where x is [keys, depth] and the panel has a vector for each of its columns."""
    builder = code.builder
    with code.loop(code.pieces(keys, KEYS_AT_ONCE)) as group:
        first = builder.mul(group, I64(KEYS_AT_ONCE))
        rows = code.rows(x, x_step, first, keys, KEYS_AT_ONCE)
        totals = [code.variable(code.zero) for _ in rows]
        _prefetch_next_head(code, rows, depth)

        def add_term(column: Any) -> None:
            queries = code.load(code.at(panel, column, panel_step))
            for row, total in zip(rows, totals, strict=True):
                number = code.load_one(code.at(row, column, code.itemsize))
                code.multiply_add(total, code.spread(number), queries)

        with code.loop(builder.ashr(depth, I64(2))) as four:
            for k in range(4):
                add_term(code.at(I64(k), four, 4))
        with code.loop(builder.and_(depth, I64(3))) as k:
            add_term(builder.add(builder.and_(depth, I64(-4)), k))
        for j, total in enumerate(totals):
            code.store(builder.load(total), code.at(table, code.at(first, j, 1), VECTOR_BYTES))


def single_dots(code: VectorCode, keys: Any, depth: Any, x: Any, x_step: Any, query: Any, out: Any) -> None:
    """out = x query, for one query. It is written in whole vectors."""
    builder = code.builder
    with code.loop(code.pieces(keys, code.lanes)) as group:
        rows = code.rows(x, x_step, builder.mul(group, I64(code.lanes)), keys, code.lanes)
        totals = [code.variable(code.zero) for _ in rows]
        for offset, mask in code.each_vector(depth):
            right = code.load(builder.add(query, offset), mask)
            for row, total in zip(rows, totals, strict=True):
                code.multiply_add(total, code.load(builder.add(row, offset), mask), right)
        sums = code.sums([builder.load(total) for total in totals])
        code.store(sums, code.at(out, group, VECTOR_BYTES))


def block_softmax(code: VectorCode, keys: Any, depth: Any, table: Any, bias: Any) -> None:
    """From dot products to weights, in place. The first key's biases are at `bias`, and each next one's
    start one number earlier. They are minus infinity outside a query's window."""
    builder, scale = code.builder, _scale(code, depth)
    top, total = code.variable(code.constant(float("-inf"))), code.variable(code.zero)
    for j, place in _each_key(code, keys, table):
        score = code.fused(code.load(place), scale, code.load(code.at(bias, j, -code.itemsize)))
        code.store(score, place)
        before = builder.load(top)
        builder.store(builder.select(builder.fcmp_ordered(">", score, before), score, before), top)
    for _, place in _each_key(code, keys, table):
        weight = code.exp_of_negative(builder.fsub(code.load(place), builder.load(top)))
        code.store(weight, place)
        builder.store(builder.fadd(builder.load(total), weight), total)
    inverse = code.inverse(builder.load(total))
    for _, place in _each_key(code, keys, table):
        code.store(builder.fmul(code.load(place), inverse), place)


def block_softmax_backward(
    code: VectorCode, keys: Any, queries: Any, depth: Any, weights: Any, errors: Any, gradient: Any
) -> None:
    """From the weights' errors to the dot products', in place. `gradient` is laid out as the bias is."""
    builder, scale, real = code.builder, _scale(code, depth), code.first_lanes(queries)
    mean = code.variable(code.zero)
    for j, place in _each_key(code, keys, errors):
        code.multiply_add(mean, code.load(place), code.load(code.at(weights, j, VECTOR_BYTES)))

    # A distance moves up a lane from key to key, and so does its sum, until it leaves the vector complete.
    sums, last = code.variable(code.zero), code.lanes - 1
    for j, place in _each_key(code, keys, errors):
        weight = code.load(code.at(weights, j, VECTOR_BYTES))
        error = builder.fmul(weight, builder.fsub(code.load(place), builder.load(mean)))
        code.store(builder.fmul(error, scale), place)
        total = builder.fadd(builder.load(sums), builder.select(real, error, code.zero))
        target = code.at(gradient, builder.sub(I64(last), j), code.itemsize)
        code.store_one(builder.fadd(code.load_one(target), builder.extract_element(total, I64(last))), target)
        builder.store(code.shuffle(total, code.zero, [code.lanes, *range(last)]), sums)
    target = code.at(gradient, keys, -code.itemsize)
    code.store(builder.fadd(code.load(target), builder.load(sums)), target)


def _weighted_sums(
    code: VectorCode, height: int, steps: tuple[int, int], rows: Any, terms: Any, depth: Any, weights: Any,
    x: Any, x_step: Any, out: Any, out_step: Any, add: Any,
) -> None:  # fmt: skip
    """out[i] = the sum of weights[i, k] x[k]. `steps` are the weights'. Of `height` sums, `rows` are kept."""
    builder, size, most = code.builder, VECTOR_BYTES, REGISTERS.tile_vectors
    head = builder.mul(depth, I64(code.itemsize))

    def write_tile(offset: Any, masks: list[Any]) -> None:
        totals = [[code.variable(code.zero) for _ in masks] for _ in range(height)]
        with code.loop(terms) as k:
            start = code.at(builder.add(x, offset), k, x_step)
            right = [code.load(code.at(start, v, size), mask) for v, mask in enumerate(masks)]
            for line in range(0, len(masks) * size, LINE):
                code.prefetch(code.at(builder.add(start, head), 1, line))
            for i, row in enumerate(totals):
                left = code.spread(code.load_one(code.at(code.at(weights, i, steps[0]), k, steps[1])))
                for total, vector in zip(row, right, strict=True):
                    code.multiply_add(total, left, vector)
        for i, row in enumerate(totals):
            with builder.if_then(builder.icmp_signed("<", I64(i), rows), likely=True):
                for v, (total, mask) in enumerate(zip(row, masks, strict=True)):
                    target = code.at(code.at(builder.add(out, offset), i, out_step), v, size)
                    code.prefetch(builder.add(target, head))
                    with builder.if_then(code.is_set(add)):
                        builder.store(builder.fadd(builder.load(total), code.load(target, mask)), total)
                    code.store(builder.load(total), target, mask)

    with code.loop(code.pieces(depth, most * code.lanes)) as piece:
        columns = code.smaller(code.at(depth, piece, -most * code.lanes), I64(most * code.lanes))
        for width in range(1, most + 1):
            with builder.if_then(builder.icmp_signed("==", code.pieces(columns, code.lanes), I64(width))):
                for mask in code.whole_or_masked(code.at(columns, width - 1, -code.lanes)):
                    write_tile(builder.mul(piece, I64(most * size)), [*[None] * (width - 1), mask])


def sums_over_keys(code: VectorCode, *arguments: Any) -> None:
    """`_weighted_sums` for some queries of a table."""
    _weighted_sums(code, SUM_ROWS, (code.itemsize, VECTOR_BYTES), *arguments)


def sums_over_queries(code: VectorCode, *arguments: Any) -> None:
    """The same for some of its keys."""
    _weighted_sums(code, SUM_ROWS, (VECTOR_BYTES, code.itemsize), *arguments)


def single_sum(code: VectorCode, *arguments: Any) -> None:
    """The same for one query, whose weights lie side by side."""
    _weighted_sums(code, 1, (0, code.itemsize), I64(1), *arguments)
