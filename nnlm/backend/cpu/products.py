"""Planning matrix products: which kernel, which operands to pack beforehand, and each thread's block."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias, final

import numpy as np

from nnlm.backend.codes import Activation, Lines, Operand
from nnlm.backend.cpu.team import SCRATCH_BYTES, KernelTask, Workspace, cuts, kernel_task
from nnlm.backend.device import BFLOAT16, Allocation, Array, Call, Loop
from nnlm.backend.fusion import Access, accesses
from nnlm.compiler.target import enable_bfloat16, has_amx

_FLOAT32 = np.dtype(np.float32)
_MULTIPLY_ADDS_A_PART = 400_000
# From this size on, a thread's block of a product is cut again, so that a faster one can take over its end.
_MULTIPLY_ADDS_TO_SHARE, _PIECES = 4_000_000, (0, 0.8, 1)
_TERMS_A_LINE = 2  # each part of a sum needs so many terms for each line of the result's shorter side
_MOST_COPIED_BYTES = 64 << 20  # of a result, for the parts of its sum, all together
_THIN_ROWS = 24
_LEAST_TO_ROUND = 32  # rows, columns and terms; a thinner product of float32 would gain nothing from copies

# For bfloat16:
_LINES, _TERMS, _CACHE_LINE = 16, 32, 64  # the first two are a square's, as in kernels/pairs.py
_DEPTH = 512  # terms in a panel. Up to twice as many are taken in one go, which saves a pass over the result
_BLOCK_BYTES = 560 << 10  # of a, which stay in the second cache; half as many if a small b is there too
_SMALL_BYTES, _MOST_PACKED_BYTES = 1 << 20, 16 << 20  # of b. A larger one would leave the caches unused

_Block: TypeAlias = tuple[int, int, int, int]  # top, bottom, left, right


class _Product(NamedTuple):
    a: Array
    b: Array
    out: Array
    add: bool
    flip_a: bool
    flip_b: bool
    bias: int = 0  # its address
    relu: bool = False
    lower: bool = False  # whether only the lower triangle is multiplied, and then mirrored

    @staticmethod
    def of(call: Call, activation: Call | None = None) -> "_Product":
        _, bias, kind, _ = activation.arguments if activation else [None] * 4
        address = bias.address if isinstance(bias, Array) else 0
        return _Product._make((*call.arguments, address, kind == Activation.RELU, False))

    @property
    def terms(self) -> int:
        return self.b.shape[self.flip_b]

    @property
    def is_gram(self) -> bool:
        """Whether the result is just x x' or x' x, and is not narrow."""
        is_own_transpose = self.flip_a != self.flip_b and self.a == self.b
        return is_own_transpose and not (self.add or self.bias or self.out.dtype == BFLOAT16)


def multiply_adds(call: Call) -> int:
    if call.kernel != "gemm":
        return 0
    product = _Product.of(call)
    return product.out.size * product.terms


def parts_of_sum(call: Call, threads: int) -> int:
    """Into how many to cut the rows of a' b, such as a weight's gradient, if they far outweigh the result."""
    product = _Product.of(call)
    out, terms = product.out, product.terms
    if not product.flip_a or product.flip_b or product.is_gram or out.dtype == BFLOAT16:
        return 1
    if (threads - 1) * out.nbytes > _MOST_COPIED_BYTES:
        return 1
    is_long = terms >= _TERMS_A_LINE * threads * min(out.shape)
    return threads if is_long and out.size * terms >= threads * _MULTIPLY_ADDS_A_PART else 1


def _may_round(call: Call) -> bool:
    return call.precision == "bfloat16" and call.real == np.float32 and enable_bfloat16()


def _operand(x: Array, by_columns: bool = False) -> Operand:
    size = x.dtype.itemsize
    return Operand(x.address, x.shape[1] * size, size, Lines.COLUMNS if by_columns else Lines.ROWS)


def _even_share(count: int, most: int) -> int:
    """The size of the fewest equal pieces of at most that size, as a multiple of 32."""
    units = max(1, -(-count // _TERMS))
    return _TERMS * -(-units // -(-units // (most // _TERMS)))


def _grid(rows: int, columns: int, parts: int, cost_of_b: int) -> tuple[int, int]:
    """How many ways to cut a product's rows and columns, so that each part reads little of the operands.

    Rows are favoured, because the kernels before and after divide their work by rows.
    """
    grids = [(down, parts // down) for down in range(1, parts + 1) if parts % down == 0]
    return min(grids, key=lambda grid: 2 * rows / grid[0] + cost_of_b * columns / grid[1])


def _pieces(block: _Block, shares: Sequence[float], by_rows: bool) -> list[_Block]:
    """A block of a product's result, cut at these shares along the side whose operand is not copied again."""
    if len(shares) == 2:
        return [block]
    top, bottom, left, right = block
    start, stop = (top, bottom) if by_rows else (left, right)
    unit = 24 if by_rows else 48  # whole tiles, on every processor
    starts = [min(stop, start + round(share * (stop - start) / unit) * unit) for share in shares[:-1]]
    return [(*cut, left, right) if by_rows else (top, bottom, *cut) for cut in pairwise([*starts, stop])]


@final
class ProductPlanner:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._is_in_loop = False  # where all turns must have the same tasks
        self._constants: dict[tuple[Array, bool], Operand] = {}  # of the current loop, by b and its flip

    def before(self, item: Call | Loop) -> Iterator[KernelTask]:
        """Pack each b that is the same at every turn of a loop. Ask for this before the item's own tasks."""
        self._constants, self._is_in_loop = {}, isinstance(item, Loop)
        if not isinstance(item, Loop):
            return
        for call, following in zip(item.first, item.second, strict=True):
            if call.kernel != "gemm" or not _may_round(call):
                continue
            product = _Product.of(call)
            b, key = product.b, (product.b, product.flip_b)
            if b != following.arguments[1] or min(b.shape) < _LEAST_TO_ROUND or key in self._constants:
                continue
            read = Access(b.owner, b.address, b.address + b.nbytes)
            if not any(map(read.conflicts, accesses(item))):
                task, self._constants[key] = self._packed(product)
                yield task

    def tasks(self, call: Call, activation: Call | None) -> Iterator[KernelTask]:
        """`activation` may add a bias and apply a ReLU, which is done while each tile is at hand."""
        product = _Product.of(call, activation)
        if product.is_gram and not self._is_in_loop:
            product = product._replace(lower=True)
        out = product.out
        is_narrow = BFLOAT16 in (product.a.dtype, product.b.dtype, out.dtype)
        if _may_round(call) and (is_narrow or self._gains_by_rounding(product)):
            yield from self._in_bfloat16(product)
        elif is_narrow:
            yield from self._widened(product)
        else:
            yield self._exact(product)
        if product.lower:
            yield kernel_task("mirror", [(out,)] * self._workspace.parts(out.size), out.dtype)

    def _gains_by_rounding(self, product: _Product) -> bool:
        is_packed = (product.b, product.flip_b) in self._constants
        return is_packed or min(*product.out.shape, product.terms) >= _LEAST_TO_ROUND

    def _room(self, purpose: object, nbytes: int) -> Allocation:
        """Sizes are rounded up to three significant bits, since utterances come in many lengths."""
        unit = 1 << max(16, nbytes.bit_length() - 3)
        nbytes = -(-nbytes // unit) * unit
        return self._workspace.memory((purpose, nbytes), nbytes)

    def _wide(self, x: Array, purpose: str) -> Array:
        """The array itself, or room for it in float32 if it is narrow."""
        if x.dtype != BFLOAT16:
            return x
        memory = self._room(purpose, 2 * x.nbytes)
        return Array(memory.address, x.shape, _FLOAT32, memory)

    def _blocks(self, product: _Product, row_unit: int, column_unit: int, cost_of_b: int = 1) -> list[_Block]:
        """Each thread's share of the result."""
        rows, columns = product.out.shape
        most = max(1, product.out.size * product.terms // _MULTIPLY_ADDS_A_PART)
        parts = min(self._workspace.threads, most)
        if parts == 1:
            return [(0, rows, 0, columns)]
        if product.lower:  # equal areas of the triangle
            starts = [int(rows * math.sqrt(part / parts) / row_unit) * row_unit for part in range(parts)]
            return [(top, bottom, 0, bottom) for top, bottom in pairwise([*starts, rows])]
        down, across = _grid(rows, columns, parts, cost_of_b)
        tops, lefts = cuts(rows, down, row_unit), cuts(columns, across, column_unit)
        return [(*high, *wide) for high in pairwise(tops) for wide in pairwise(lefts)]

    def _exact(self, product: _Product) -> KernelTask:
        """In the arrays' own type, float32 or float64."""
        a, b, out, add, flip_a, flip_b, bias, relu, lower = product
        rows, columns = out.shape
        blocks = self._blocks(product, 8 if rows >= 64 else 1, 16 if columns >= 64 else 1)
        thin = rows <= _THIN_ROWS and flip_b and not flip_a
        common = a, b, out, *(() if thin else (flip_a, flip_b, lower)), add, bias, relu
        large = len(blocks) > 1 and out.size * product.terms >= len(blocks) * _MULTIPLY_ADDS_TO_SHARE
        shares = _PIECES if large else (0, 1)
        return self._task(
            "thin_gemm" if thin else "gemm", common, [_pieces(each, shares, flip_a) for each in blocks]
        )

    def _task(self, kernel: str, common: Sequence[object], pieces: Sequence[Sequence[_Block]]) -> KernelTask:
        """`pieces` has a list for each thread."""
        scratch = self._workspace.scratch(), SCRATCH_BYTES
        arguments = [(*common, *piece, *scratch) for own in pieces for piece in own]
        return kernel_task(kernel, arguments, _FLOAT32)._replace(pieces=len(pieces[0]))

    def _copy(self, x: Array, out: Array) -> Iterator[KernelTask]:
        if x is not out:
            arguments = x.flat, None, out.flat, False
            yield kernel_task("total", [arguments] * self._workspace.parts(x.size), _FLOAT32)

    def _widened(self, product: _Product) -> Iterator[KernelTask]:
        """By way of float32 copies, where the precision or the processor rules out bfloat16."""
        a, b, out = self._wide(product.a, "a"), self._wide(product.b, "b"), self._wide(product.out, "out")
        yield from self._copy(product.a, a)
        yield from self._copy(product.b, b)
        if product.add:
            yield from self._copy(product.out, out)
        yield self._exact(product._replace(a=a, b=b, out=out))
        yield from self._copy(out, product.out)

    def _packed(self, product: _Product) -> tuple[KernelTask, Operand]:
        """The task that rounds all of b into strips, and those strips."""
        b, columns = product.b, product.out.shape[1]
        step = -(-product.terms // _TERMS) * _TERMS * _LINES * BFLOAT16.itemsize + _CACHE_LINE
        strips = -(-columns // _LINES) + 1  # AMX reads two at a time
        memory = self._room(("strips", len(self._constants)), strips * step)
        packed = Operand(memory.address, step, BFLOAT16.itemsize, Lines.STRIPS)
        arguments = _operand(b, not product.flip_b), columns, product.terms, packed
        return kernel_task("pack_strips", [arguments] * self._workspace.parts(b.size), _FLOAT32), packed

    def _in_bfloat16(self, product: _Product) -> Iterator[KernelTask]:
        """Each block packs its own panels of b, unless several blocks would pack the same ones."""
        a, b, out, add, flip_a, flip_b, bias, relu, lower = product
        terms, on_amx, b_bytes = product.terms, has_amx(), b.size * BFLOAT16.itemsize
        # Threads that share a b of float32 would read it, write its strips, and read those.
        cost_of_b = 1 if b.dtype == BFLOAT16 else 3
        row_unit, column_unit = (32, 32) if on_amx else (8, _LINES)
        blocks = self._blocks(product, row_unit, column_unit, cost_of_b)
        depth = _even_share(terms, 2 * _DEPTH if terms <= 2 * _DEPTH and not on_amx else _DEPTH)
        block_bytes = _BLOCK_BYTES // 2 if b_bytes <= _SMALL_BYTES else _BLOCK_BYTES
        rows = max(bottom - top for top, bottom, _, _ in blocks)
        height = _even_share(rows, block_bytes // (depth * BFLOAT16.itemsize + _CACHE_LINE))

        left, right = _operand(a, flip_a), self._constants.get((b, flip_b))
        shares_strips = lower and not on_amx  # whose a has another layout
        if not right and (shares_strips or min(rows, height) < len(out)) and b_bytes <= _MOST_PACKED_BYTES:
            task, right = self._packed(product)
            left = right if shares_strips else left
            yield task
        unfinished = self._wide(out, "out") if terms > depth else out  # so that it is rounded only once
        arrays = left, right or _operand(b, not flip_b), _operand(out), _operand(unfinished)
        common = *arrays, terms, depth, height, lower, add, bias, relu
        yield self._task("bfloat16_gemm", common, [[block] for block in blocks])
