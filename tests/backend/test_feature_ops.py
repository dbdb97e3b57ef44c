"""The filterbank against NumPy's FFT, and splicing against the rule that training uses."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from nnlm.backend.codes import Arrival
from nnlm.data.corpus.schema import StreamSpec
from nnlm.data.speech.frontend import Filterbank, Frontend


@pytest.mark.parametrize(
    "settings",
    [
        {"sample_rate": 16_000},
        {"sample_rate": 16_000, "frame_length": 32, "frame_shift": 32, "window": "hamming", "mel_bins": 80},
        {"sample_rate": 44_100, "preemphasis": 0},
        {"sample_rate": 600, "mel_bins": 3, "window": "rectangular"},  # an FFT that is shorter than a vector
    ],
)
def test_filterbank(bench, settings):
    ops, bank, count = bench.ops, Filterbank(Frontend(**settings)), 5
    samples = np.rint(bench.rng.normal(300, 1000, bank.samples_of(count)))
    samples[: bank.length], samples[-1] = 0, np.nan
    frames = sliding_window_view(samples, bank.length)[:: bank.shift]
    frames = frames - frames.mean(1, keepdims=True)
    frames -= bank.frontend.preemphasis * np.hstack([frames[:, :1], frames[:, :-1]])
    energies = abs(np.fft.rfft(frames * bank.tables.window, bank.fft_size)) ** 2 @ bank.tables.filters.T
    expected = np.log(np.maximum(energies, np.finfo(np.float32).eps))

    tables = [ops.array(each, np.int32 if each.dtype.kind == "i" else None) for each in bank.tables]
    scratch, out = bench.garbage(count + 1, 2 * bank.fft_size), ops.zeros(count + 1, bank.width)
    framing = ops.array(samples), bench.ints([count]), bank.shift, bank.frontend.preemphasis
    ops.filterbank(*framing, *tables, scratch, out)
    np.testing.assert_allclose(ops.read(out), [*expected, np.zeros(bank.width)], atol=1e-4)
    assert np.isnan(expected[-1]).all() and np.isfinite(expected[:-1]).all()


@pytest.mark.parametrize("first, earlier", [(0, 0), (1, 3), (4, 2)])
@pytest.mark.parametrize("left, right, every, width", [(0, 0, 1, 1), (3, 2, 1, 5), (1, 4, 3, 70)])
def test_splice(bench, left, right, every, width, first, earlier):
    ops, (x, on_x), recording = bench.ops, bench.normal(20, width), range(2, 18)
    shift, scale = bench.rng.uniform(1, 2, (2, width))
    spec = StreamSpec(width, shift=shift, scale=scale, splice_left=left, splice_right=right)
    expected = spec.spliced(spec.normalized(x[recording]), np.arange(first * every, len(recording), every))
    arrival, frames = np.zeros(len(Arrival)), len(expected)
    arrival[[Arrival.FRAMES, Arrival.POSITION]] = frames, first
    arrival[Arrival.ROW] = recording[first * every] - left
    arrival[[Arrival.OLDEST, Arrival.NEWEST]] = recording[0], recording[-1]

    out, position = bench.garbage(frames + 2, spec.input_width), bench.ints([9] * (earlier + frames + 2))
    units = ops.array(shift, np.float64), ops.array(scale, np.float64)
    ops.splice(on_x, *units, bench.ints(arrival), every, out, position)
    bench.check(out, np.pad(expected, [(0, 2), (0, 0)]))
    assert list(ops.read(position)) == [*(max(t, -1) for t in range(first - earlier, first + frames)), -1, -1]
