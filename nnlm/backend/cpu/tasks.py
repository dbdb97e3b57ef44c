"""Turning recorded calls into tasks for the thread team: each is a kernel, and every part's arguments."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from typing import Any, TypeAlias, final

import numpy as np

from nnlm.backend.codes import Activation
from nnlm.backend.cpu.products import ProductPlanner, multiply_adds, parts_of_sum
from nnlm.backend.cpu.team import SCRATCH_BYTES, WORK, KernelTask, TaskLoop, Workspace, cuts, kernel_task
from nnlm.backend.device import FUSED, Array, Call, Loop, unrolled
from nnlm.backend.fusion import on_rows, row_bytes
from nnlm.backend.signature import SIGNATURES
from nnlm.compiler import library

_SERIAL = {"claim_rows", "release_rows", "link_nodes", "tally", "plan_update"}
_BLOCK_BYTES = 16 << 10  # of the rows that a fused call takes at a time
_LINE = 64
_MULTIPLY_ADDS_A_MEETING = 500_000  # as long as threads take to meet after a call, and to swap its results

# For the `fused` kernel, still without addresses.
_MemberTable: TypeAlias = tuple[Any, list[library.Function]]


def _is_in_strand(item: Call | Loop) -> bool:
    return isinstance(item, Call) and item.strand is not None


def _worthwhile_strands(calls: Sequence[Call], threads: int) -> list[list[Call]]:
    """The calls by strand, or nothing if it is faster to share out every call among the threads."""
    strands = defaultdict[int | None, list[Call]](list)
    for call in calls:
        strands[call.strand].append(call)
    costs = [sum(map(multiply_adds, own)) for own in strands.values()]
    shared_cost = sum(costs) / threads + len(calls) * _MULTIPLY_ADDS_A_MEETING
    return list(strands.values()) if 1 < len(strands) <= threads and max(costs) <= shared_cost else []


@final
class Planner:
    """Plans one program.

    A sum over rows is cut by rows like all other work, so that a thread reads what it has just written.
    The first part adds to the result, and the others to zeroed copies, which a further task folds in.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._products = workspace, ProductPlanner(workspace)
        self._member_tables: list[_MemberTable] = []

    def plan(self, calls: Iterable[Call | Loop]) -> list[TaskLoop]:
        """The work, with its kernels loaded. The workspace then has the owners of all memory that it uses."""
        blocks = list[TaskLoop]()
        for in_strands, group in groupby(calls, _is_in_strand):
            items = list(group)
            if in_strands and (
                strands := _worthwhile_strands(list(unrolled(items)), self._workspace.threads)
            ):
                tasks = [self._side_by_side(strands)]
                blocks.append(TaskLoop(tasks, tasks, 1))
            else:
                blocks += (block for item in items for block in self._blocks(item))
        members = [function for _, functions in self._member_tables for function in functions]
        library.load([*(task.function for block in blocks for task in block.first), *members, WORK])
        for table, functions in self._member_tables:
            table[:, 0] = list(map(library.address, functions))
        return blocks

    def _blocks(self, item: Call | Loop) -> Iterator[TaskLoop]:
        if packing := list(self._products.before(item)):
            yield TaskLoop(packing, packing, 1)
        if isinstance(item, Loop):
            yield TaskLoop(self._tasks(item.first), self._tasks(item.second), item.turns)
        else:
            parts = parts_of_sum(item, self._workspace.threads) if item.kernel == "gemm" else 1
            tasks = self._summed_product(item, parts) if parts > 1 else self._tasks([item])
            yield TaskLoop(tasks, tasks, 1)

    def _tasks(self, calls: Sequence[Call]) -> list[KernelTask]:
        arguments = [each for call in calls for member in call.unfused() for each in member.arguments]
        self._workspace.keep({each.owner for each in arguments if isinstance(each, Array)})
        return [task for call in calls for task in self._divide(call)]

    def _side_by_side(self, strands: Sequence[Sequence[Call]]) -> KernelTask:
        """A task that gives each list of calls to one thread."""
        arguments = []
        for strand, calls in enumerate(strands):
            alone = Planner(replace(self._workspace, strand=strand))
            tasks = [task._replace(words=[*task.words] * 3) for task in alone._tasks(calls)]
            self._member_tables += alone._member_tables
            arguments.append((self._member_table(tasks), 1, 0))
        return kernel_task(FUSED, arguments, strands[0][0].real)

    def _summed_product(self, call: Call, parts: int) -> list[KernelTask]:
        """a' b, as a sum over rows."""
        a, b, out, add, *flips = call.arguments
        assert isinstance(a, Array) and isinstance(b, Array) and isinstance(out, Array)
        outputs, fold = self._copies(out, parts)
        strands = [
            [call._replace(arguments=(a[start:stop], b[start:stop], own, add and own is out, *flips))]
            for own, (start, stop) in zip(outputs, pairwise(cuts(len(a), parts)), strict=True)
        ]
        return [self._side_by_side(strands), fold]

    def _member_table(self, members: Sequence[KernelTask]) -> Any:
        """For the `fused` kernel. A member's words are for the first block, the second, and the rest."""
        table = np.zeros((len(members), 3), np.int64)
        for entry, member in zip(table, members, strict=True):
            words = np.array(member.words, np.int64)
            # The arguments for whole blocks and for the rest, each with its step from block to block.
            pairs = np.stack([words[0::2], words[[1, 2]] - words[0::2]], axis=-1)
            entry[1:] = pairs.ctypes.data, pairs.ctypes.data + pairs.strides[0]
            self._workspace.keep(pairs)
        self._workspace.keep(table)
        self._member_tables.append((table, [member.function for member in members]))
        return table

    def _parts(self, calls: Sequence[Call]) -> int:
        arrays = (each for call in calls for each in call.arguments if isinstance(each, Array))
        return self._workspace.parts(sum(each.size for each in arrays))

    def _copies(self, out: Array, parts: int, number: int = 0) -> tuple[list[Array], KernelTask]:
        """Where each part sums, and the task that joins their sums. Sums made at once differ in `number`."""
        memory = self._workspace.memory((parts, out.nbytes, number), (parts - 1) * out.nbytes)
        copies = Array(memory.address, (parts - 1, out.size), out.dtype, memory)
        fold_parts = min(parts, self._workspace.parts(copies.size))
        fold = kernel_task("fold", [(copies, out.flat)] * fold_parts, out.dtype)
        return [out, *(copies[at : at + 1].view(*out.shape) for at in range(parts - 1))], fold

    def _own_sums(self, call: Call, parts: int, number: int = 0) -> tuple[list[Call], list[KernelTask]]:
        """Each part's call, and the task that then joins their sums, if they make any."""
        *inputs, out = call.arguments
        if parts == 1 or not SIGNATURES[call.kernel][-1].summed:
            return [call] * parts, []
        assert isinstance(out, Array)
        outputs, fold = self._copies(out, parts, number)
        return [call._replace(arguments=(*inputs, own)) for own in outputs], [fold]

    def _divide(self, call: Call) -> Iterator[KernelTask]:
        members = list(call.unfused())
        if members[0].kernel == "gemm":
            product = members.pop(0)
            activates = members and members[0].arguments[2] in (Activation.NONE, Activation.RELU)
            yield from self._products.tasks(product, members.pop(0) if activates else None)
        if len(members) > 1:
            yield from self._fused(members, call.unkept)
        elif members:
            (only,) = members
            calls, fold = self._own_sums(only, 1 if only.kernel in _SERIAL else self._parts(members))
            yield from (kernel_task(only.kernel, [own.arguments for own in calls], only.real), *fold)

    def _fused(self, members: Sequence[Call], unkept: frozenset[int]) -> Iterator[KernelTask]:
        """Each part takes its rows through all members, a block at a time, as if blocks were turns."""
        rows, parts, sizes = members[0].rows, self._parts(members), row_bytes(members)
        block = max(1, min(_BLOCK_BYTES // max(1, sum(sizes.values())), rows // parts))
        room = {
            address: -(-block * sizes[address] // _LINE) * _LINE
            for address in sorted(unkept & sizes.keys(), key=list(sizes).index)
        }
        ends = dict(zip(room, accumulate(room.values()), strict=True))
        offsets = {address: end - room[address] for address, end in ends.items() if end <= SCRATCH_BYTES}
        shares = [self._own_sums(member, parts, number) for number, member in enumerate(members)]
        starts, arguments = cuts(rows, parts), []
        for part in range(parts):
            first, count = starts[part], starts[part + 1] - starts[part]
            whole, rest = divmod(count, block)
            moved = {address: self._workspace.scratch(part) + offset for address, offset in offsets.items()}
            pieces = (first, block), (first + block, block), (first + whole * block, rest)
            tasks = [
                kernel_task(own.kernel, [on_rows(own, *piece, moved) for piece in pieces], own.real)
                for own in (calls[part] for calls, _ in shares)
            ]
            arguments.append((self._member_table(tasks), whole, rest))
        yield kernel_task(FUSED, arguments, members[0].real)
        yield from (fold for _, folds in shares for fold in folds)
