"""Attention and its backward pass. `Ops` says what each computes, and `attention_tiles` what a block is.

A part takes one head of one lane at a time. A block never leaves its sequence, and its table lives on the
stack, so the backward pass makes the weights again. Frames are counted from the first query's.
"""

# ruff: noqa: RUF005 (Numba joins tuples only with +)

import math
from typing import TypeAlias

import numpy as np

from nnlm.backend.cpu.kernels import attention_tiles
from nnlm.backend.cpu.kernels.attention_tiles import KEYS_AT_ONCE, SUM_ROWS
from nnlm.backend.cpu.kernels.jit import Floats, Ints, Part, kernel, share, zero
from nnlm.backend.cpu.kernels.native import larger, stack_array
from nnlm.backend.cpu.kernels.products import tile_function
from nnlm.backend.cpu.kernels.scalar import exp
from nnlm.backend.cpu.kernels.tiles import PANEL_STEP, transpose_panel
from nnlm.backend.cpu.kernels.vectors import VECTOR_BYTES
from nnlm.compiler.library import helper

_FEWEST_IN_A_BLOCK = 3  # fewer queries are faster one by one

_transpose = tile_function(transpose_panel)
_block_dots = tile_function(attention_tiles.block_dots)
_block_softmax = tile_function(attention_tiles.block_softmax)
_block_softmax_backward = tile_function(attention_tiles.block_softmax_backward)
_sums_over_keys = tile_function(attention_tiles.sums_over_keys)
_sums_over_queries = tile_function(attention_tiles.sums_over_queries)
_single_dots = tile_function(attention_tiles.single_dots)
_single_sum = tile_function(attention_tiles.single_sum)

Frames: TypeAlias = tuple[int, int]  # start and stop
Head: TypeAlias = tuple[int, int, int, int, int]  # lane, first column, columns; all lanes, and all frames
Window: TypeAlias = tuple[int, int]  # order and lookahead


@helper
def _address(x: Floats) -> int:
    return int(np.int64(x.ctypes.data))


@helper
def _rows(x: Floats, head: Head, frame: int) -> tuple[int, int]:
    """Where a head's columns of a frame are, and the step to the next. All arrays end at the same frame."""
    lane, column, _, lanes, frames = head
    row = len(x) - (frames - frame) * lanes + lane
    return _address(x) + row * x.strides[0] + column * x.itemsize, lanes * x.strides[0]


@helper
def _result_rows(out: Floats, head: Head, frame: int) -> tuple[int, int]:
    """The same for an array that starts at the first query, and may end sooner than the others."""
    return _rows(out, head[:4] + (len(out) // head[3],), frame)


@helper
def _next_block(position: Ints, head: Head, start: int, most: int, window: Window) -> tuple[Frames, Frames]:
    """The queries from `start` on, and their keys. It is not for a hole."""
    lane, _, _, lanes, frames = head
    end = start + 1
    while end < min(frames, start + most + window[1]) and position[end * lanes + lane] > 0:
        end += 1
    return (start, min(end, start + most)), (start - min(window[0], position[start * lanes + lane]), end)


@helper
def _pad_bias(bias: Floats, block: int, padded: Floats) -> None:
    for k in range(block):
        padded[k] = padded[block + len(bias) + k] = -np.inf
    for k in range(len(bias)):
        padded[block + k] = bias[k]


@helper
def _first_distance(padded: Floats, queries: Frames, keys: Frames, window: Window) -> int:
    """Where the first query's entry for the first key is, in an array laid out like a padded bias."""
    return _address(padded) + VECTOR_BYTES + (window[1] + queries[0] - keys[0]) * padded.itemsize


@helper
def _dots(
    a: Floats, b: Floats, head: Head, queries: Frames, keys: Frames, panel: Floats, table: Floats
) -> None:
    """table[key, query] = a[query] . b[key]."""
    depth = head[2]
    _transpose(a, (depth, queries[1] - queries[0]) + _rows(a, head, queries[0]) + (_address(panel),))
    operands = _rows(b, head, keys[0]) + (_address(panel), PANEL_STEP)
    _block_dots(a, (keys[1] - keys[0], depth) + operands + (_address(table),))


@helper
def _sum_keys(
    table: Floats, x: Floats, head: Head, queries: Frames, keys: Frames, window: Window, out: Floats, add: int
) -> None:
    """out[query] = the sum of table[key, query] x[key]."""
    for start in range(queries[0], queries[1], SUM_ROWS):
        rows = min(SUM_ROWS, queries[1] - start)
        first, stop = max(keys[0], start - window[0]), min(keys[1], start + rows + window[1])
        weights = _address(table) + (first - keys[0]) * VECTOR_BYTES + (start - queries[0]) * x.itemsize
        operands = _rows(x, head, first) + _result_rows(out, head, start)
        _sums_over_keys(x, (rows, stop - first, head[2], weights) + operands + (add,))


@helper
def _sum_queries(
    table: Floats, x: Floats, head: Head, queries: Frames, keys: Frames, window: Window, out: Floats
) -> None:
    """out[key] += the sum of table[key, query] x[query], for the keys that out has."""
    _, _, depth, lanes, frames = head
    for start in range(max(keys[0], frames - len(out) // lanes), keys[1], SUM_ROWS):
        rows = min(SUM_ROWS, keys[1] - start)
        first, stop = max(queries[0], start - window[1]), min(queries[1], start + rows + window[0])
        weights = _address(table) + (start - keys[0]) * VECTOR_BYTES + (first - queries[0]) * x.itemsize
        operands = _rows(x, head, first) + _rows(out, head, start)
        _sums_over_queries(x, (rows, stop - first, depth, weights) + operands + (1,))


@helper
def _single_softmax(scores: Floats, bias: Floats, depth: int) -> None:
    real = scores.dtype.type
    scale, top, total = real(1 / math.sqrt(depth)), real(-np.inf), real(0)
    for k in range(len(scores)):
        scores[k] = scores[k] * scale + bias[k]
        top = larger((top, scores[k]))
    for k in range(len(scores)):
        scores[k] = exp(scores[k] - top)
        total += scores[k]
    inverse = real(1) / total
    for k in range(len(scores)):
        scores[k] *= inverse


@kernel
def attention(
    part: Part, query: Floats, key: Floats, value: Floats, bias: Floats, position: Ints, lanes: int,
    order: int, out: Floats,
) -> None:  # fmt: skip
    (heads, span), frames, block = bias.shape, len(query) // lanes, VECTOR_BYTES // out.itemsize
    depth, window, wanted = out.shape[1] // heads, (order, span - 1 - order), len(out) // lanes
    padded = stack_array(out, span + 2 * block)
    panel = stack_array(out, (depth + block) * PANEL_STEP // out.itemsize)
    weights = stack_array(out, (span + block + KEYS_AT_ONCE) * block)
    for item in range(*share(lanes * heads, part)):
        lane, number = divmod(item, heads)
        head, start = (lane, number * depth, depth, lanes, frames), 0
        _pad_bias(bias[number], block, padded)
        while start < wanted:
            if position[start * lanes + lane] < 0:
                zero(out[start * lanes + lane, number * depth : (number + 1) * depth])
                start += 1
                continue
            queries, keys = _next_block(position, head, start, min(block, wanted - start), window)
            if queries[1] - start >= _FEWEST_IN_A_BLOCK:
                _dots(query, key, head, queries, keys, panel, weights)
                biases = _first_distance(padded, queries, keys, window)
                _block_softmax(out, (keys[1] - keys[0], depth, _address(weights), biases))
                _sum_keys(weights, value, head, queries, keys, window, out, 0)
            else:  # one query, with its keys from the last one back, as the bias has them
                queries, keys = _next_block(position, head, start, 1, window)
                count, last = keys[1] - keys[0], keys[1] - 1
                (last_key, step), (last_value, _) = _rows(key, head, last), _rows(value, head, last)
                _single_dots(
                    out, (count, depth, last_key, -step, _rows(query, head, start)[0], _address(weights))
                )
                _single_softmax(weights[:count], bias[number, window[1] + start - last :], depth)
                operands = count, depth, _address(weights), last_value, -step
                _single_sum(out, operands + _result_rows(out, head, start) + (0,))
            start = queries[1]


@kernel
def attention_backward(
    part: Part, error: Floats, query: Floats, key: Floats, value: Floats, bias: Floats, position: Ints,
    lanes: int, order: int, query_error: Floats, add: int, key_error: Floats, value_error: Floats,
    gradient: Floats,
) -> None:  # fmt: skip
    (heads, span), frames, block = bias.shape, len(query) // lanes, VECTOR_BYTES // error.itemsize
    depth, window = error.shape[1] // heads, (order, span - 1 - order)
    padded, padded_gradient = stack_array(error, span + 2 * block), stack_array(error, span + 2 * block)
    panel = stack_array(error, (depth + block) * PANEL_STEP // error.itemsize)
    weights = stack_array(error, (span + block + KEYS_AT_ONCE) * block)
    errors = stack_array(error, len(weights))
    for item in range(*share(lanes * heads, part)):
        lane, number = divmod(item, heads)
        head, start = (lane, number * depth, depth, lanes, frames), 0
        _pad_bias(bias[number], block, padded)
        zero(padded_gradient)
        while start < frames:
            if position[start * lanes + lane] < 0:
                if not add:
                    zero(query_error[start * lanes + lane, number * depth : (number + 1) * depth])
                start += 1
                continue
            queries, keys = _next_block(position, head, start, block, window)
            count = keys[1] - keys[0]

            # 1. The weights again, and their errors.
            _dots(query, key, head, queries, keys, panel, weights)
            biases = _first_distance(padded, queries, keys, window)
            _block_softmax(error, (count, depth, _address(weights), biases))
            _dots(error, value, head, queries, keys, panel, errors)

            # 2. Back through the softmax, to the bias and the dot products.
            bias_errors = _first_distance(padded_gradient, queries, keys, window)
            tables = _address(weights), _address(errors), bias_errors
            _block_softmax_backward(error, (count, queries[1] - start, depth) + tables)

            # 3. On to the inputs.
            _sum_queries(weights, error, head, queries, keys, window, value_error)
            _sum_queries(errors, query, head, queries, keys, window, key_error)
            _sum_keys(errors, key, head, queries, keys, window, query_error, add)
            start = queries[1]
        for k in range(span):
            gradient[number, k] += padded_gradient[block + k]
