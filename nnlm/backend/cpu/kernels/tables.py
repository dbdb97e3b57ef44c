"""Kernels that read and write rows of a table by id. `Ops` says what each computes."""

from nnlm.backend.cpu.kernels.jit import Floats, Ints, Part, Real, add_scaled, kernel, share, sink


@kernel
def gather_rows(part: Part, table: Floats, ids: Ints, scale: Real, out: Floats) -> None:
    for i in range(*share(len(ids), part)):
        row = sink(out, i, False)
        if ids[i] >= 0:
            add_scaled(row, scale, table[ids[i]])


@kernel
def claim_rows(part: Part, ids: Ints, slot_of: Ints, claimed: Ints, count: Ints) -> None:
    for i in range(len(ids)):
        if ids[i] >= 0 and slot_of[ids[i]] < 0:
            slot_of[ids[i]] = count[0]
            claimed[count[0]] = ids[i]
            count[0] += 1


@kernel
def release_rows(part: Part, slot_of: Ints, claimed: Ints, count: Ints) -> None:
    for slot in range(len(claimed)):
        if slot < count[0]:
            slot_of[claimed[slot]] = -1
        else:
            claimed[slot] = -1


@kernel
def scatter_rows(part: Part, x: Floats, ids: Ints, slot_of: Ints | None, scale: Real, out: Floats) -> None:
    for i in range(len(ids)):
        if ids[i] >= 0:
            slot = ids[i] if slot_of is None else slot_of[ids[i]]
            if slot // 16 % part[1] == part[0]:  # one part owns a row, so its sum has a fixed order
                add_scaled(out[slot], scale, x[i])
