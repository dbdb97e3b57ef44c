"""Moving frames between a chunk's buffers and a prefix tree. `Ops` says what each computes."""

from nnlm.backend.cpu.kernels.jit import Floats, Ints, Part, inline, kernel, share


@inline
def _copy(out: Floats, x: Floats) -> None:
    for j in range(len(out)):
        out[j] = x[j]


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
                _copy(history[len(history) - lags[k] * lanes + lane], store[node])


@kernel
def store_frames(part: Part, x: Floats, nodes: Ints, store: Floats) -> None:
    for i in range(*share(len(x), part)):
        if nodes[i] >= 0:
            _copy(store[nodes[i]], x[i])
