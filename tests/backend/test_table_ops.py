import numpy as np
import pytest

SHAPES = pytest.mark.parametrize("count, words, width", [(5, 3, 1), (301, 97, 67), (31, 40, 300), (9, 7, 40)])


@SHAPES
def test_gather_rows(bench, count, words, width):
    (table, on_table), (ids, on_ids) = bench.normal(words, width), bench.ids(count, words)
    out = bench.garbage(count, width)
    bench.ops.gather_rows(on_table, on_ids, 0.5, out)
    bench.check(out, 0.5 * table[ids] * (ids >= 0)[:, None])


def test_hash_pairs(bench):
    codes = np.random.default_rng(0).integers(0, 1 << 24, (301, 2)) * (np.arange(301) % 7 > 0)[:, None]
    ids = bench.ints([-7] * 301)
    bench.ops.hash_pairs(bench.ops.array(codes), 16_777_213, 1000, ids)
    expected = [(16_777_213 * first + second) % 1000 if second else -1 for first, second in codes.tolist()]
    assert bench.ops.read(ids).tolist() == expected


def test_claim_rows_gives_each_id_one_slot_for_good(bench):
    ops, words = bench.ops, 997
    slots = slot_of, claimed, count = bench.ints([-1] * words), bench.ints([-7] * words), bench.ints([0])
    seen, earlier = {-1}, []
    for _ in range(2):
        ids, on_ids = bench.ids(601, words)
        ops.claim_rows(on_ids, *slots)
        seen |= set(ids)
        rows = list(ops.read(claimed)[: ops.read(count)[0]])
        assert sorted(rows) == sorted(seen - {-1})
        assert rows[: len(earlier)] == earlier
        assert list(ops.read(slot_of)) == [rows.index(row) if row in seen else -1 for row in range(words)]
        earlier = rows


@SHAPES
@pytest.mark.parametrize("slotted", [False, True])
def test_scatter_rows(bench, slotted, count, words, width):
    (x, on_x), (ids, on_ids) = bench.normal(count, width), bench.ids(count, words)
    slot_of = bench.rng.permutation(words) if slotted else np.arange(words)
    expected, out = bench.normal(words, width)
    bench.ops.scatter_rows(on_x, on_ids, bench.ints(slot_of) if slotted else None, 0.5, out)
    np.add.at(expected, slot_of[ids[ids >= 0]], 0.5 * x[ids >= 0])
    bench.check(out, expected)


def test_release_rows_frees_the_slots_and_keeps_their_ids(bench):
    ops, (ids, on_ids) = bench.ops, bench.ids(60, 97)
    slots = slot_of, claimed, count = bench.ints([-1] * 97), bench.ints([5] * 70), bench.ints([0])
    ops.claim_rows(on_ids, *slots)
    ops.release_rows(*slots)
    used = sorted(set(ids) - {-1})
    assert sorted(ops.read(claimed)[: len(used)]) == used and set(ops.read(claimed)[len(used) :]) == {-1}
    assert set(ops.read(slot_of)) == {-1} and ops.read(count) == 0
