"""Attention's two kernels, against PyTorch on each lane's whole table of scores."""

import numpy as np
import pytest
import torch
from operation_bench import Bench
from test_temporal_ops import positions

from nnlm.backend.ops import ATTENTION_LIMIT


def reference(query, key, value, bias, position, lanes, order):
    """Tensors in, and the output as one."""
    (heads, window), position = bias.shape, torch.tensor(position).view(-1, lanes).T
    query, key, value = (x.view(len(x) // lanes, lanes, heads, -1) for x in (query, key, value))
    t, s = torch.arange(len(query))[:, None], torch.arange(-order, len(query))
    column = t - s + window - 1 - order
    seen = (column >= 0) & (column < window) & (position[:, torch.maximum(t, s)] >= abs(t - s))
    scores = torch.einsum("tlhc,slhc->lhts", query, key) / query.shape[3] ** 0.5
    scores = (scores + bias[:, column.clamp(0, window - 1)]).masked_fill(~seen[:, None], -1e300)
    return torch.einsum("lhts,slhc->tlhc", scores.softmax(3) * seen[:, None], value).flatten(2).flatten(0, 1)


def check(bench, position, lanes, heads, depth, order, lookahead, shift=0):
    ops, rows, width = bench.ops, len(position), heads * depth
    all_rows = rows + order * lanes
    given = [bench.normal(count, width) for count in (rows, all_rows, all_rows)]
    bias = np.float32(shift + bench.rng.normal(size=(heads, lookahead + 1 + order)))
    given.append((bias.astype(np.float64), ops.array(bias)))
    tensors = [torch.tensor(values, requires_grad=True) for values, _ in given]
    operands = *(array for _, array in given), bench.ints(position), lanes, order
    expected, out = reference(*tensors, position, lanes, order), bench.garbage(rows, width)
    ops.attention(*operands, out)
    bench.check(out, expected.detach().numpy())
    if fewer := max(0, rows - lookahead * lanes) % rows:
        out = bench.garbage(rows, width)
        ops.attention(*operands, out[:fewer])
        bench.check(out[:fewer], expected.detach().numpy()[:fewer])
        assert np.isnan(ops.read(out[fewer:])).all()

    error, on_error = bench.normal(rows, width)
    expected.backward(torch.tensor(error))
    for add, kept in (False, rows), (True, all_rows):
        results = [bench.output(add, rows, width), bench.normal(kept, width), bench.normal(kept, width)]
        results.append(bench.normal(*tensors[3].shape))
        query_error, *others = (array for _, array in results)
        ops.attention_backward(on_error, *operands, query_error, add, *others)
        for (before, found), tensor in zip(results, tensors, strict=True):
            bench.check(found, before + tensor.grad.numpy()[-len(found) :])


@pytest.mark.slow
@pytest.mark.parametrize(
    "frames, lanes, heads, depth, order, lookahead",
    [
        (1, 2, 2, 20, 19, 0),  # a step of a search
        (4, 3, 1, 1, 0, 2),
        (23, 3, 2, 6, 2, 5),  # the width divides by four, and a head's does not
        (37, 2, 2, 48, 9, 0),
        (19, 1, 1, 83, 3, 20),  # wider than a tile of the CPU, and than a block of the GPU
    ],
)
def test_attention_and_its_backward(bench, frames, lanes, heads, depth, order, lookahead):
    position, _ = positions(bench, frames, lanes, restarts=0.06)
    check(bench, position, lanes, heads, depth, order, lookahead)


@pytest.mark.parametrize("shift", [-100, 100])
def test_a_window_longer_than_a_gpus_block_and_scores_beyond_exps_range(bench, shift):
    check(bench, np.r_[500:506, 0:2], 1, 2, 4, 270, 1, shift)


def test_a_sequence_of_nan_spoils_no_other(bench):
    position = np.r_[0:5, 0:7, 0:1, 0:4, -1, -1]
    spoiled = np.isin(np.arange(-3, len(position)), np.r_[-3:0, 5:12, 17:19])  # stale history and holes too
    inputs, bias = bench.rng.normal(size=(4, len(spoiled), 4)), bench.normal(2, 6)[1]

    def results(filler):
        error, query, key, value = map(bench.ops.array, np.where(spoiled[:, None], filler, inputs))
        operands = query[3:], key, value, bias, bench.ints(position), 1, 3
        out, query_error, *others = found = [bench.ops.zeros(len(position), 4) for _ in range(4)]
        bench.ops.attention(*operands, out)
        bench.ops.attention_backward(error[3:], *operands, query_error, False, *others, bench.ops.zeros(2, 6))
        return np.hstack([bench.ops.read(each)[~spoiled[3:]] for each in found])

    np.testing.assert_allclose(results(np.nan), results(0), 1e-5, 1e-6, equal_nan=False)


@pytest.mark.parametrize("depth, reach", [(ATTENTION_LIMIT, 1), (1, ATTENTION_LIMIT)])
def test_the_largest_tables_fit_the_stacks_of_the_cpus_threads(cpu, depth, reach):
    check(Bench(cpu, np.float32, cpu), np.repeat(np.arange(5000, 5003), 2), 2, 1, depth, reach, reach)


def test_the_cpus_threads_repeat_their_bits(cpu):
    bench = Bench(cpu, np.float32, cpu)
    ops, (error, query, key, value) = bench.ops, (bench.normal(rows, 32)[1] for rows in (200, 200, 300, 300))
    operands = query, key, value, bench.normal(2, 21)[1], bench.ints(np.arange(200) // 5 + 9), 5, 20
    found = set()
    for _ in range(20):
        query_error, *others = results = [*(ops.zeros(200, 32) for _ in range(3)), ops.zeros(2, 21)]
        ops.attention_backward(error, *operands, query_error, False, *others)
        found.add(b"".join(ops.read(each).tobytes() for each in results))
    assert len(found) == 1
