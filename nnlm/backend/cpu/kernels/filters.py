"""The FSMN filter and its two gradients. `Ops` says what each computes."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nnlm.backend.cpu.kernels.jit import Floats, Ints, Part, add_scaled, dot, kernel, share, zero
from nnlm.backend.cpu.kernels.vectors import VECTOR_BYTES
from nnlm.compiler.library import helper

_BLOCK = 64  # columns whose sums fit the vector registers
_GROUP, _GROUP_BLOCK = 4, VECTOR_BYTES // 2  # the same for rows that share what they load
_ROWS_AT_ONCE = 32  # stay in cache while every tap's gradient reads them


def _block_sum(rows: int, columns: int) -> Any:
    """out[r * u + j] += the sum of a[k * s + j] * b[k * t + r * v + j] over k < count; steps is (s, t, u, v).

    That is for r < rows and j < columns; each array is a row from some column on. Written in LLVM's vectors,
    since its vectorizer would load and store the sums for every k.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = signature.args[0]
        vector = ir.VectorType(context.get_value_type(kind.dtype), columns)
        sums, left, right = (context.make_array(kind)(context, builder, value).data for value in values[:3])
        left_step, right_step, sums_apart, right_apart = cgutils.unpack_tuple(builder, values[3])

        def block(start: Any, index: Any, step: Any) -> Any:
            return builder.bitcast(builder.gep(start, [builder.mul(index, step)]), vector.as_pointer())

        indices = [ir.IntType(64)(row) for row in range(rows)]
        targets = [block(sums, index, sums_apart) for index in indices]
        sources = [builder.gep(right, [builder.mul(index, right_apart)]) for index in indices]
        totals = [cgutils.alloca_once_value(builder, builder.load(target, align=4)) for target in targets]
        with cgutils.for_range(builder, values[4]) as loop:
            x = builder.load(block(left, loop.index, left_step), align=4)
            for source, total in zip(sources, totals, strict=True):
                y = builder.load(block(source, loop.index, right_step), align=4)
                term = builder.fmul(x, y, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        for target, total in zip(targets, totals, strict=True):
            builder.store(builder.load(total), target, align=4)

    return intrinsic(lambda _, out, a, b, steps, count: (types.void(out, a, b, steps, count), generate))


_add_block, _add_blocks = _block_sum(1, _BLOCK), _block_sum(_GROUP, _GROUP_BLOCK)


@helper
def _add_products(out: Floats, a: Floats, b: Floats, first_row: int, step: int) -> None:
    """out += the sum of a[k] * b[first_row + k * step]. A vector `a` has one number for each row."""
    if a.ndim == 1:
        for k in range(len(a)):
            add_scaled(out, a[k], b[first_row + k * step])
    elif len(a):
        width = len(out)
        whole = width - width % _BLOCK
        for j in range(0, whole, _BLOCK):
            _add_block(out[j:], a[0, j:], b[first_row, j:], (width, step * width, 0, 0), len(a))
        for k in range(len(a) if whole < width else 0):
            rest, left, right = out[whole:], a[k, whole:], b[first_row + k * step, whole:]
            for j in range(len(rest)):
                rest[j] += left[j] * right[j]


@helper
def _add_to_group(
    out: Floats, row: int, a: Floats, b: Floats, first_row: int, step: int, apart: tuple[int, int]
) -> int:
    """`_add_products` for _GROUP rows, so far apart in out and in b. Returns len(a), or 0 if it cannot."""
    width = b.shape[1]
    if a.ndim == 1 or out.ndim == 1:
        return 0
    if not len(a) or width % _GROUP_BLOCK:
        return 0
    steps = width, step * width, apart[0] * width, apart[1] * width
    for j in range(0, width, _GROUP_BLOCK):
        _add_blocks(out[row, j:], a[0, j:], b[first_row, j:], steps, len(a))
    return len(a)


@helper
def _group(row: int, first: int, last: int, step: int) -> range:
    """Cuts first..last into groups of one lane's frames. Gives the one that starts at this row, if any."""
    return range(row, row if (row - first) // step % _GROUP else min(row + _GROUP * step, last), step)


@helper
def _behind(position: int, stride: int, most: int) -> int:
    """How many strides back a frame can reach; -1 for a hole. Division is slow, so it is avoided."""
    return most if position >= most * stride else position // stride


@helper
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
    start, end = share(len(out), part)
    for top in range(start, end):
        group = _group(top, start, end, step)
        shared = order + 1 if len(group) == _GROUP else 0
        for i in group:
            zero(out[i])
            shared = min(shared, _behind(position[i], stride, order) + 1)
        done = _add_to_group(out, top, taps[:shared], x, top + order * step, -step, (step, step))
        for i in group:
            here, behind = i + order * step, _behind(position[i], stride, order)
            _add_products(out[i], taps[done : behind + 1], x, here - done * step, -step)
            ahead = _reach(position, i, step, stride, 1, lookahead)
            _add_products(out[i], taps[order + 1 : order + ahead], x, here + step, step)


@kernel
def memory_backward(
    part: Part, error: Floats, taps: Floats, position: Ints, lanes: int, order: int, stride: int, out: Floats
) -> None:
    step, lookahead = stride * lanes, len(taps) - order - 1
    (start, end), history = share(len(out), part), len(out) - len(error)
    for top in range(start, end):
        group = _group(top, start, end, step)
        shared = order + 1 if len(group) == _GROUP and top >= history else 0
        for target in group:
            shared = _reach(position, target - history, step, stride, 0, shared - 1)
        done = _add_to_group(out, top, taps[:shared], error, top - history, step, (step, step))
        for target in group:
            i = target - history
            first = -(i // step) if i < 0 else done
            stop = _reach(position, i, step, stride, first, order)
            _add_products(out[target], taps[first:stop], error, i + first * step, step)
            if i >= 0 and lookahead:
                behind = max(0, min(_behind(position[i], stride, lookahead), _behind(i, step, lookahead)))
                _add_products(out[target], taps[order + 1 : order + 1 + behind], error, i - step, -step)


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
    step = stride * lanes
    first, last = share(len(error), part)
    for block in range(first, last, _ROWS_AT_ONCE):
        errors, shared, done = error[block : min(block + _ROWS_AT_ONCE, last)], order + 1, 0
        for i in range(block, block + len(errors)):
            shared = min(shared, _behind(position[i], stride, order) + 1)
        while done + _GROUP <= shared and _add_to_group(
            gradient, done, errors, x, block + (order - done) * step, 1, (1, -step)
        ):
            done += _GROUP
        for k in range(done, len(gradient)):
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
