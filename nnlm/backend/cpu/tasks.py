"""Turning recorded calls into tasks for the thread team: each is a kernel, and every part's arguments."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, cast, final
from weakref import WeakValueDictionary

import numpy as np

from nnlm.backend.codes import Activation
from nnlm.backend.cpu.team import KERNELS, WORK, KernelTask, TaskLoop
from nnlm.backend.device import BFLOAT16, FUSED, Allocation, Array, Call, Loop
from nnlm.backend.fusion import on_rows, row_bytes
from nnlm.backend.signature import SIGNATURES
from nnlm.compiler import library
from nnlm.compiler.target import enable_bfloat16

_SERIAL = {"claim_rows", "release_rows", "link_nodes", "tally", "plan_update"}
_ELEMENTS_A_PART = 8192  # less work than this is not worth handing to another thread
_MULTIPLY_ADDS_A_PART = 400_000
# From this size on, a thread's block of a product is cut again, so that a faster one can take over its end.
_MULTIPLY_ADDS_TO_SHARE, _PIECES = 4_000_000, (0, 0.8, 1)
# Of each part: for a product's panel and block, or the rows that a fused call does not keep.
_SCRATCH_BYTES = 640 << 10
_BLOCK_BYTES = 16 << 10  # of the rows that a fused call takes at a time
_LINE = 64
_THIN_ROWS = 24
_LEAST_TO_ROUND = 32  # rows, columns and terms; a thinner product would gain nothing from its copies


def _task(kernel: str, parts: Sequence[Sequence[Any]], real: np.dtype[Any]) -> KernelTask:
    """`parts` holds each part's arguments."""
    name = "float32" if real.itemsize == 4 else "float64"
    kinds, words = zip(*(library.pack(arguments, name) for arguments in parts), strict=True)
    return KernelTask(library.Function(KERNELS, kernel, (library.PART, *kinds[0])), words)


def _cuts(count: int, parts: int, unit: int = 1) -> list[int]:
    """Where each part starts, and where the last one stops."""
    units = -(-count // unit)
    return [min(count, units * part // parts * unit) for part in range(parts + 1)]


def _grid(rows: int, columns: int, parts: int) -> tuple[int, int]:
    """How many ways to cut a product's rows and columns, so that each part reads little of the operands.

    Rows are favoured, because the kernels before and after divide their work by rows.
    """
    grids = [(down, parts // down) for down in range(1, parts + 1) if parts % down == 0]
    return min(grids, key=lambda grid: 2 * rows / grid[0] + columns / grid[1])


def _pieces(block: tuple[int, ...], shares: Sequence[float], by_rows: bool) -> list[tuple[int, ...]]:
    """A block of a product's result, cut at these shares along the side whose operand is not copied again."""
    top, bottom, left, right = block
    start, stop = (top, bottom) if by_rows else (left, right)
    unit = 24 if by_rows else 48  # whole tiles, on every processor
    cuts = [min(stop, start + round(share * (stop - start) / unit) * unit) for share in shares[:-1]]
    return [(*cut, left, right) if by_rows else (top, bottom, *cut) for cut in pairwise([*cuts, stop])]


@final
class Planner:
    """A sum over rows is cut by rows like all other work, so that a thread reads what it has just written.

    The first part adds to the result, and the others to zeroed copies, which a further task folds in.
    """

    def __init__(self, threads: int, allocate: Callable[[int], Allocation]) -> None:
        self._threads, self._allocate = threads, allocate
        self._shared = WeakValueDictionary[object, Allocation]()  # among programs
        # Of the program being planned:
        self._owners: dict[int, object] = {}
        self._member_tables: list[tuple[Any, list[library.Function]]] = []

    def plan(self, calls: Iterable[Call | Loop]) -> tuple[list[TaskLoop], list[object]]:
        """The work, with its kernels loaded, and the owners of all memory that it uses."""
        self._owners, self._member_tables, blocks = {}, [], []
        for item in calls:
            if isinstance(item, Loop):
                blocks.append(TaskLoop(self._tasks(item.first), self._tasks(item.second), item.turns))
            else:
                tasks = self._tasks([item])
                blocks.append(TaskLoop(tasks, tasks, 1))
        members = [function for _, functions in self._member_tables for function in functions]
        library.load([*(task.function for block in blocks for task in block.first), *members, WORK])
        for table, functions in self._member_tables:
            table[:, 0] = list(map(library.address, functions))
        owners, self._owners = self._owners, {}
        return blocks, list(owners.values())

    def _tasks(self, calls: Sequence[Call]) -> list[KernelTask]:
        for call in calls:
            arguments = (each for member in call.unfused() for each in member.arguments)
            self._owners |= {id(each.owner): each.owner for each in arguments if isinstance(each, Array)}
        return [task for call in calls for task in self._divide(call)]

    def _memory(self, key: object, nbytes: int) -> Allocation:
        memory = self._shared.get(key) or self._allocate(nbytes)
        self._shared[key] = self._owners[id(memory)] = memory
        return memory

    def _scratch(self, part: int) -> int:
        return self._memory("scratch", self._threads * _SCRATCH_BYTES).address + part * _SCRATCH_BYTES

    def _parts(self, calls: Sequence[Call]) -> int:
        elements = sum(each.size for call in calls for each in call.arguments if isinstance(each, Array))
        return min(self._threads, 1 + elements // _ELEMENTS_A_PART)

    def _own_sums(self, call: Call, parts: int, number: int = 0) -> tuple[list[Call], list[KernelTask]]:
        """Each part's call, and the task that then joins their sums. Sums made at once differ in `number`."""
        *inputs, out = call.arguments
        if parts == 1 or not SIGNATURES[call.kernel][-1].summed:
            return [call] * parts, []
        assert isinstance(out, Array)
        memory = self._memory((parts, out.nbytes, number), (parts - 1) * out.nbytes)
        copies = Array(memory.address, (parts - 1, out.size), out.dtype, memory)
        fold_parts = min(parts, 1 + copies.size // _ELEMENTS_A_PART)
        fold = _task("fold", [(copies, out.flat)] * fold_parts, out.dtype)
        outputs = [out, *(copies[at : at + 1].view(*out.shape) for at in range(parts - 1))]
        return [call._replace(arguments=(*inputs, own)) for own in outputs], [fold]

    def _divide(self, call: Call) -> Iterator[KernelTask]:
        members = list(call.unfused())
        if members[0].kernel == "gemm":
            product = members.pop(0)
            # A bias and a ReLU are applied while each tile is at hand.
            activates = members and members[0].arguments[2] in (Activation.NONE, Activation.RELU)
            yield from self._widened(product, members.pop(0) if activates else None)
        if len(members) > 1:
            yield from self._fused(members, call.unkept)
        elif members:
            (only,) = members
            calls, fold = self._own_sums(only, 1 if only.kernel in _SERIAL else self._parts(members))
            yield from (_task(only.kernel, [own.arguments for own in calls], only.real), *fold)

    def _widened(self, product: Call, activation: Call | None) -> Iterator[KernelTask]:
        """The product, by way of float32 copies of those arrays that are bfloat16."""
        arguments, after = list(product.arguments), []
        for place, x in enumerate(arguments[:3]):
            if isinstance(x, Array) and x.dtype == BFLOAT16:
                memory = self._memory(("wide", place, x.size), 4 * x.size)
                arguments[place] = copy = Array(memory.address, x.shape, product.real, memory)
                parts = min(self._threads, 1 + x.size // _ELEMENTS_A_PART)
                if place < 2 or arguments[3]:
                    yield _task("widen", [(x.flat, copy.flat)] * parts, product.real)
                if place == 2:
                    after.append(_task("narrow", [(copy.flat, x.flat)] * parts, product.real))
        yield self._product(product._replace(arguments=tuple(arguments)), activation)
        yield from after

    def _product(self, product: Call, activation: Call | None) -> KernelTask:
        """A part is one block of the result."""
        a, b, out, add, flip_a, flip_b = cast(tuple[Array, Array, Array, bool, bool, bool], product.arguments)
        bias = cast(Array | None, activation.arguments[1]) if activation else None
        relu = activation is not None and activation.arguments[2] == Activation.RELU
        (rows, columns), terms = out.shape, b.shape[flip_b]
        parts = min(self._threads, max(1, out.size * terms // _MULTIPLY_ADDS_A_PART))
        down, across = _grid(rows, columns, parts)
        may_round = product.precision == "bfloat16" and product.real == np.float32 and enable_bfloat16()
        rounds = may_round and min(rows, columns, terms) >= _LEAST_TO_ROUND
        tops = _cuts(rows, down, _LEAST_TO_ROUND if rounds else 8 if rows >= 64 else 1)
        lefts = _cuts(columns, across, _LEAST_TO_ROUND if rounds else 16 if columns >= 64 else 1)
        thin = rows <= _THIN_ROWS and flip_b and not flip_a
        flips = () if thin else (flip_a, flip_b)
        common = a, b, out, *flips, add, bias.address if bias else 0, relu
        blocks = [(*tops[i : i + 2], *lefts[j : j + 2]) for i in range(down) for j in range(across)]
        large = parts > 1 and out.size * terms >= parts * _MULTIPLY_ADDS_TO_SHARE
        shares = _PIECES if large and not rounds else (0, 1)  # each piece would round both operands
        pieces = [piece for block in blocks for piece in _pieces(block, shares, flip_a)]
        arguments = [(*common, *piece, self._scratch(0), _SCRATCH_BYTES) for piece in pieces]
        kernel = "bfloat16_gemm" if rounds else "thin_gemm" if thin else "gemm"
        return _task(kernel, arguments, out.dtype)._replace(pieces=len(shares) - 1)

    def _fused(self, members: Sequence[Call], unkept: frozenset[int]) -> Iterator[KernelTask]:
        """Each part takes its rows through all members, a block at a time, as if blocks were turns."""
        rows, parts, sizes = members[0].rows, self._parts(members), row_bytes(members)
        block = max(1, min(_BLOCK_BYTES // max(1, sum(sizes.values())), rows // parts))
        room = {
            address: -(-block * sizes[address] // _LINE) * _LINE
            for address in sorted(unkept & sizes.keys(), key=list(sizes).index)
        }
        ends = dict(zip(room, accumulate(room.values()), strict=True))
        offsets = {address: end - room[address] for address, end in ends.items() if end <= _SCRATCH_BYTES}
        shares = [self._own_sums(member, parts, number) for number, member in enumerate(members)]
        cuts, arguments = _cuts(rows, parts), []
        for part in range(parts):
            first, count = cuts[part], cuts[part + 1] - cuts[part]
            whole, rest = divmod(count, block)
            moved = {address: self._scratch(part) + offset for address, offset in offsets.items()}
            pieces = (first, block), (first + block, block), (first + whole * block, rest)
            table, functions = np.zeros((len(members), 3), np.int64), []
            for entry, (calls, _) in zip(table, shares, strict=True):
                own = calls[part]
                task = _task(own.kernel, [on_rows(own, *piece, moved) for piece in pieces], own.real)
                words = np.array(task.words, np.int64)
                # The arguments for whole blocks and for the rest, each with its step from block to block.
                pairs = np.stack([words[0::2], words[[1, 2]] - words[0::2]], axis=-1)
                entry[1:] = pairs.ctypes.data, pairs.ctypes.data + pairs.strides[0]
                functions.append(task.function)
                self._owners[id(pairs)] = pairs
            self._owners[id(table)] = table
            self._member_tables.append((table, functions))
            arguments.append((table, whole, rest))
        yield _task(FUSED, arguments, members[0].real)
        yield from (fold for _, folds in shares for fold in folds)
