"""The operations on a prefix tree."""

import numpy as np

PARENT_OF = [-1, 0, 1, 1, 3, 9, 9, 9, 9, 9]  # the last five nodes are free


def test_link_nodes(bench):
    ops, parent_of, ancestors = bench.ops, bench.ints(PARENT_OF), bench.ints(np.full((3, 4), 7))
    ops.link_nodes(bench.ints([8, 5, 6, -1, 7, -1, 9, -1]), bench.ints([4, -1, 1, 2]), parent_of, ancestors)
    assert ops.read(parent_of).tolist() == [-1, 0, 1, 1, 3, -1, 1, 8, 4, 6]
    assert ops.read(ancestors).T.tolist() == [[4, 3, 1], [-1, -1, -1], [1, 0, -1], [2, 1, 0]]


def test_recall_frames(bench):
    lanes, lags = 37, [2, 5]
    (store, on_store), (expected, history) = bench.normal(10, 70), bench.normal(6 * lanes, 70)
    ancestors = bench.rng.integers(-1, 10, size=(8, lanes))
    bench.ops.recall_frames(on_store, bench.ints(ancestors), bench.ints(lags), history)
    for lag in lags:
        known = ancestors[lag - 1] >= 0
        expected.reshape(6, lanes, -1)[-lag, known] = store[ancestors[lag - 1, known]]
    bench.check(history, expected)


def test_store_frames(bench):
    (x, on_x), (expected, store) = bench.normal(4, 70), bench.normal(10, 70)
    bench.ops.store_frames(on_x, bench.ints([9, -1, 0, 4]), store)
    expected[[9, 0, 4]] = x[[0, 2, 3]]
    bench.check(store, expected)
