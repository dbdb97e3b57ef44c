"""The FSMN filter and its two gradients. `Ops` says what each computes.

All three go along a *run*: frames of one lane and one sequence, a stride apart. A window of the run's rows
slides through the registers, so each row is loaded once for _GROUP sums.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nnlm.backend.cpu.kernels.jit import Floats, Ints, Part, kernel, share, zero
from nnlm.backend.cpu.kernels.vectors import I64, REGISTERS, VectorCode
from nnlm.compiler.bfloat16 import bfloat16
from nnlm.compiler.library import helper

# The sums and the window take 2 * _GROUP * _WIDTH registers.
_GROUP, _WIDTH = 7, REGISTERS.in_all // 16


class _Rows:
    """Every step-th row of an array from `first` on, in LLVM code. A vector has one number for each row.

    The last `ahead` rows count as the first, and backwards. That puts a filter's taps in order of their lags.
    """

    def __init__(
        self, code: VectorCode, kind: Any, array: Any, first: Any, step: Any, ahead: Any = None
    ) -> None:
        self.code, self.narrow, self.is_vector = code, kind.dtype == bfloat16, kind.ndim == 1
        self._array, self._itemsize = array, kind.dtype.bitwidth // 8
        self._first, self._step, self._ahead = first, step, ahead or I64(0)

    def at(self, index: Any, column: Any) -> Any:
        code, builder, array = self.code, self.code.builder, self._array
        row, last = (
            code.at(self._first, index, self._step),
            code.at(builder.extract_value(array.shape, 0), -1, 1),
        )
        is_ahead = builder.icmp_unsigned("<", row, self._ahead)
        row = builder.select(is_ahead, builder.sub(last, row), builder.sub(row, self._ahead))
        address = code.at(builder.ptrtoint(array.data, I64), row, builder.extract_value(array.strides, 0))
        return address if self.is_vector else code.at(address, column, self._itemsize)

    def load(self, address: Any, mask: Any) -> Any:
        code = self.code
        return (
            code.spread(code.load_one(address)) if self.is_vector else code.load(address, mask, self.narrow)
        )


def _sum_window(
    code: VectorCode, a: _Rows, b: _Rows, count: Any, low: Any, high: Any, column: Any, mask: Any
) -> list[Any]:
    """For each r in the group, the sum of a[k] * b[k - r] in one vector of columns."""
    builder = code.builder
    zeros = builder.ptrtoint(code.variable(code.zero), I64)

    def row_of_b(index: Any) -> Any:
        inside = builder.icmp_unsigned("<", builder.sub(index, low), builder.sub(high, low))
        return b.load(builder.select(inside, b.at(index, column), zeros), mask)

    totals = [code.variable(code.zero) for _ in range(_GROUP)]
    # Row j of b is in window[j % _GROUP]. The loop is unrolled so far that none moves between registers.
    window = [code.variable(row_of_b(I64(j - _GROUP)) if j else code.zero) for j in range(_GROUP)]
    done = builder.append_basic_block()
    with code.loop(code.pieces(count, _GROUP)) as turn:
        for j in range(_GROUP):
            k = code.at(I64(j), turn, _GROUP)
            with builder.if_then(builder.icmp_signed("==", k, count), likely=False):
                builder.branch(done)
            builder.store(row_of_b(k), window[j])
            factor = a.load(a.at(k, column), mask)
            for r, total in enumerate(totals):
                code.multiply_add(total, factor, builder.load(window[j - r]))
    builder.branch(done)
    builder.position_at_end(done)
    return [builder.load(total) for total in totals]


def _write_correlation(context: Any, builder: Any, signature: Any, values: Any) -> None:
    (out_kind, a_kind, b_kind), arrays = signature.args[:3], values[:3]
    code = VectorCode(builder, context.get_value_type(b_kind.dtype), _WIDTH)
    out_array, a_array, b_array = (
        context.make_array(kind)(context, builder, value)
        for kind, value in zip(signature.args, arrays, strict=False)
    )
    (*in_out, rows, add), (*in_a, count), (*in_b, low, high) = (
        cgutils.unpack_tuple(builder, each) for each in values[3:]
    )
    out = _Rows(code, out_kind, out_array, *in_out)
    a, b = _Rows(code, a_kind, a_array, *in_a), _Rows(code, b_kind, b_array, *in_b)

    for offset, mask in code.each_vector(builder.extract_value(b_array.shape, 1)):
        column = builder.udiv(offset, I64(code.itemsize))
        for r, total in enumerate(_sum_window(code, a, b, count, low, high, column, mask)):
            with builder.if_then(builder.icmp_signed("<", I64(r), rows), likely=True):
                target = out.at(r, column)
                if out.is_vector:
                    code.store_one(builder.fadd(code.load_one(target), code.sum(total)), target)
                    continue
                result = code.variable(total)
                with builder.if_then(code.is_set(add)):
                    builder.store(builder.fadd(total, out.load(target, mask)), result)
                code.store(builder.load(result), target, mask, out.narrow)


def _correlation(_: Any, out: Any, a: Any, b: Any, in_out: Any, in_a: Any, in_b: Any) -> Any:
    """out[r] = the sum of a[k] * b[k - r], for r < rows <= _GROUP, k < count and low <= k - r < high.

    Rows are numbered as in `_Rows`: in_out is (first, step, ahead, rows, add), in_a is (first, step, ahead,
    count), and in_b is (first, step, low, high). A vector `out` gets the sum of all columns.
    """
    numbers = (types.UniTuple(types.int64, len(each)) for each in (in_out, in_a, in_b))
    return types.void(out, a, b, *numbers), _write_correlation


_correlate = intrinsic(_correlation)


@helper
def _behind(position: int, stride: int, most: int) -> int:
    """How many strides back a frame can reach. Division is slow, so it is avoided."""
    return most if position >= most * stride else position // stride


@helper
def _reach(position: Ints, row: int, step: int, stride: int, first: int, last: int) -> int:
    """One more than the last k in first..last for which row + k * step is in row's sequence."""
    k = first
    while k <= last and row + k * step < len(position) and position[row + k * step] >= k * stride:
        k += 1
    return k


@helper
def _run(position: Ints, row: int, end: int, step: int, stride: int, most: int) -> int:
    """The frames in the run from this row on, short of row `end`; 0 at a hole."""
    return _reach(position[:end], row, step, stride, 0, most - 1)


@kernel
def memory(
    part: Part, x: Floats, taps: Floats, position: Ints, lanes: int, order: int, stride: int, out: Floats
) -> None:
    step, lookahead = stride * lanes, len(taps) - order - 1
    start, end = share(len(out), part)
    for first in range(start, min(end, start + step)):
        i = first
        while i < end:
            frames = _run(position, i, end, step, stride, _GROUP)
            last = i + max(frames - 1, 0) * step
            if frames:
                # Of x's rows, counted back from row i, those in low..high are in the sequence.
                low = 2 - frames - _reach(position, last, step, stride, 1, lookahead)
                high = _behind(position[i], stride, order) + 1
                in_taps = 0, 1, lookahead, lookahead + min(order + 1, high + frames - 1)
                in_x = i + (order + lookahead) * step, -step, lookahead + low, lookahead + high
                _correlate(out, taps, x, (i, step, 0, frames, 0), in_taps, in_x)
            else:
                zero(out[i])
            i = last + step


@kernel
def memory_backward(
    part: Part, error: Floats, taps: Floats, position: Ints, lanes: int, order: int, stride: int, out: Floats
) -> None:
    step, lookahead = stride * lanes, len(taps) - order - 1
    (start, end), history = share(len(out), part), len(out) - len(error)
    start, end = start - history, end - history  # as rows of `error`; the history's are negative
    for first in range(start, min(end, start + step)):
        i = first
        while i < end:
            frames = _run(position, i, end, step, stride, _GROUP) if i >= 0 else 1
            last = i + max(frames - 1, 0) * step
            if frames:
                # Of the error's rows, counted on from the last, those in low..high are in the sequence.
                if i >= 0:
                    low = (
                        1 - frames - min(_behind(position[i], stride, lookahead), _behind(i, step, lookahead))
                    )
                else:
                    low = -(i // step)
                high = _reach(position, last, step, stride, max(low, 0), order)
                in_taps = 0, 1, lookahead, lookahead + min(order + 1, high + frames - 1)
                in_error = last - lookahead * step, step, lookahead + low, lookahead + high
                _correlate(out, taps, error, (last + history, -step, 0, frames, 1), in_taps, in_error)
            i = last + step


@kernel
def memory_gradient(
    part: Part,
    error: Floats,
    x: Floats,
    position: Ints,
    lanes: int,
    order: int,
    stride: int,
    gradient: Floats,
) -> None:
    step, lookahead = stride * lanes, len(gradient) - order - 1
    start, end = share(len(error), part)
    for first in range(start, min(end, start + step)):
        i = first
        while i < end:
            frames = _run(position, i, end, step, stride, end)
            last = i + max(frames - 1, 0) * step
            if frames:
                # Of x's rows, counted on from row i, those in low..high are in the sequence.
                low = -_behind(position[i], stride, order)
                high = frames - 1 + _reach(position, last, step, stride, 1, lookahead)
                for lag in range(-lookahead, min(order + 1, frames - low), _GROUP):
                    in_gradient = lookahead + lag, 1, lookahead, min(_GROUP, order + 1 - lag), 1
                    in_x = i + (order - lag) * step, step, lag + low, lag + high
                    _correlate(gradient, error, x, in_gradient, (i, step, 0, frames), in_x)
            i = last + step
