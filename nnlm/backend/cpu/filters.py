"""The FSMN filter and its two gradients. `Ops` says what each computes."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nnlm.backend.cpu.jit import (
    Floats,
    Ints,
    Part,
    add_scaled,
    dot,
    inline,
    kernel,
    share,
    sink,
    summing_kernel,
)

_BLOCK = 64  # columns whose sums fit the vector registers
_ROWS_AT_ONCE = 32  # stay in cache while every tap's gradient reads them


def _block_sum(_: Any, out: Any, a: Any, b: Any, steps: Any, count: Any) -> Any:
    """out[j] += the sum of a[k * steps[0] + j] * b[k * steps[1] + j] over k < count, for j < _BLOCK.

    Each array is a row from some column on. Written in LLVM's vectors, since its vectorizer would load and
    store the sums for every k.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector = ir.VectorType(context.get_value_type(out.dtype), _BLOCK)
        sums, left, right = (context.make_array(out)(context, builder, value).data for value in values[:3])
        left_step, right_step = cgutils.unpack_tuple(builder, values[3])

        def block(start: Any, offset: Any) -> Any:
            return builder.bitcast(builder.gep(start, [offset]), vector.as_pointer())

        target = block(sums, ir.IntType(64)(0))
        total = cgutils.alloca_once_value(builder, builder.load(target, align=4))
        with cgutils.for_range(builder, values[4]) as loop:
            x = builder.load(block(left, builder.mul(loop.index, left_step)), align=4)
            y = builder.load(block(right, builder.mul(loop.index, right_step)), align=4)
            term = builder.fmul(x, y, flags=["contract"])
            builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        builder.store(builder.load(total), target, align=4)

    return types.void(out, a, b, steps, count), generate


_add_block = intrinsic(_block_sum)


@inline
def _add_products(out: Floats, a: Floats, b: Floats, first_row: int, step: int) -> None:
    """out += the sum of a[k] * b[first_row + k * step]. A vector `a` has one number for each row."""
    if a.ndim == 1:
        for k in range(len(a)):
            add_scaled(out, a[k], b[first_row + k * step])
    elif len(a):
        width = len(out)
        whole = width - width % _BLOCK
        for j in range(0, whole, _BLOCK):
            _add_block(out[j:], a[0, j:], b[first_row, j:], (width, step * width), len(a))
        for k in range(len(a) if whole < width else 0):
            rest, left, right = out[whole:], a[k, whole:], b[first_row + k * step, whole:]
            for j in range(len(rest)):
                rest[j] += left[j] * right[j]


@inline
def _behind(position: int, stride: int, most: int) -> int:
    """How many strides back a frame can reach; -1 for a hole. Division is slow, so it is avoided."""
    return most if position >= most * stride else position // stride


@inline
def _reach(position: Ints, row: int, step: int, stride: int, first: int, last: int) -> int:
    """One more than the last k in first..last for which row + k * step is in row's sequence."""
    k = first
    while k <= last and row + k * step < len(position) and position[row + k * step] >= k * stride:
        k += 1
    return k


@kernel
def memory(
    part: Part, x: Floats, taps: Floats, position: Ints, lanes: int, order: int, stride: int, out: Floats
) -> None:
    step, lookahead = stride * lanes, len(taps) - order - 1
    for i in range(*share(len(out), part)):
        row, here = sink(out, i, False), i + order * step
        _add_products(row, taps[: _behind(position[i], stride, order) + 1], x, here, -step)
        ahead = _reach(position, i, step, stride, 1, lookahead)
        _add_products(row, taps[order + 1 : order + ahead], x, here + step, step)


@kernel
def memory_backward(
    part: Part, error: Floats, taps: Floats, position: Ints, lanes: int, order: int, stride: int, out: Floats
) -> None:
    step, lookahead = stride * lanes, len(taps) - order - 1
    for target in range(*share(len(out), part)):
        i = target - (len(out) - len(error))  # negative in the history
        first = -(i // step) if i < 0 else 0
        stop = _reach(position, i, step, stride, first, order)
        _add_products(out[target], taps[first:stop], error, i + first * step, step)
        if i >= 0 and lookahead:
            behind = max(0, min(_behind(position[i], stride, lookahead), _behind(i, step, lookahead)))
            _add_products(out[target], taps[order + 1 : order + 1 + behind], error, i - step, -step)


@summing_kernel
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
    step = stride * lanes
    first, last = share(len(error), part)
    for block in range(first, last, _ROWS_AT_ONCE):
        for k in range(len(gradient)):
            shift = -k if k <= order else k - order
            later, distance, offset = max(shift, 0) * step, abs(shift) * stride, (order + shift) * step
            start, end = block, min(block + _ROWS_AT_ONCE, last, len(error) - later)
            while start < end:  # through the runs of rows that this tap joins to another
                stop = start
                while stop < end and position[stop + later] >= distance:
                    stop += 1
                if gradient.ndim == 1:
                    for i in range(start, stop):
                        gradient[k] += dot(error[i], x[i + offset])
                else:
                    _add_products(gradient[k], error[start:stop], x, start + offset, 1)
                start = stop + 1
