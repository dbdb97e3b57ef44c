"""Kernels that read and write rows by id, in a table or in a prefix tree. `Ops` says what each computes."""

from nnlm.backend.cpu.kernels.jit import (
    Floats,
    Ints,
    Part,
    Real,
    add_scaled,
    copy,
    kernel,
    put_scaled,
    share,
    zero,
)


@kernel
def gather_rows(part: Part, table: Floats, ids: Ints, scale: Real, out: Floats) -> None:
    for i in range(*share(len(ids), part)):
        if ids[i] >= 0:
            put_scaled(out[i], scale, table[ids[i]], False)
        else:
            zero(out[i])


@kernel
def hash_pairs(part: Part, codes: Floats, factor: int, buckets: int, ids: Ints) -> None:
    for i in range(*share(len(ids), part)):
        ids[i] = (factor * int(codes[i, 0]) + int(codes[i, 1])) % buckets if codes[i, 1] else -1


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


@kernel
def link_nodes(part: Part, nodes: Ints, parents: Ints, parent_of: Ints, ancestors: Ints) -> None:
    lanes = len(parents)
    for depth in range(len(ancestors)):
        for lane in range(lanes):  # innermost, so that the lanes' loads overlap
            node = ancestors[depth - 1, lane] if depth else parents[lane]
            ancestors[depth, lane] = parent_of[node] if depth and node >= 0 else node
    for i in range(len(nodes)):
        if nodes[i] >= 0:
            parent_of[nodes[i]] = parents[i] if i < lanes else nodes[i - lanes]


@kernel
def recall_frames(part: Part, store: Floats, ancestors: Ints, lags: Ints, history: Floats) -> None:
    lanes = ancestors.shape[1]
    for k in range(len(lags)):
        for lane in range(*share(lanes, part)):
            node = ancestors[lags[k] - 1, lane]
            if node >= 0:
                copy(history[len(history) - lags[k] * lanes + lane], store[node])


@kernel
def store_frames(part: Part, x: Floats, nodes: Ints, store: Floats) -> None:
    for i in range(*share(len(x), part)):
        if nodes[i] >= 0:
            copy(store[nodes[i]], x[i])
