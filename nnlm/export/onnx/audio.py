"""The frontend as ONNX operators: from samples within ±1 to the features that `Filterbank` makes."""

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.speech.frontend import INT16_SCALE, Filterbank
from nnlm.export.onnx.scopes import Scope

_REACH = 192  # of the resampler's filter to either side, at the higher rate; it is under 1e-7 beyond
_FLOOR = float(np.finfo(np.float32).eps)  # of an energy


def _response(bank: Filterbank, rate: int, at: int) -> HostArray:
    """Return what nnlm's resampler makes of a single 1 at this one of 4 x _REACH samples."""
    return np.concatenate(list(bank.resampled([np.eye(1, 4 * _REACH, at, np.float32)[0]], rate)))


def _continued(scope: Scope, x: str, samples: int) -> str:
    """Guess so many samples past both ends, by a reflection that keeps the value and the slope there.

    Zeros, or the outermost value, would bias what the window's edges leak into an empty band.
    """
    pads = [0, 0, samples, 0, 0, samples]
    edges, mirrored = (scope.op("Pad", x, pads, mode=mode) for mode in ("edge", "reflect"))
    return scope.op("Sub", scope.op("Add", edges, edges), mirrored)


def resampled(scope: Scope, samples: str, bank: Filterbank, rate: int) -> str:
    """Take [batch, samples] from half or twice the filterbank's rate to that rate, with nnlm's filter."""
    op, x = scope.op, scope.op("Unsqueeze", samples, [1])
    if rate < bank.rate:
        reach = _REACH // 2
        taps = _response(bank, rate, reach)[: 2 * _REACH + 2].reshape(-1, 2).T  # for even and odd outputs
        padded = _continued(scope, x, reach)
        return op("Flatten", op("Transpose", op("Conv", padded, taps[:, None, ::-1]), perm=[0, 2, 1]))
    taps = np.array([_response(bank, rate, at)[_REACH // 2] for at in range(2 * _REACH + 1)])
    return op("Flatten", op("Conv", _continued(scope, x, _REACH), taps[None, None], strides=[2]))


def dither_energies(bank: Filterbank) -> HostArray:
    """Return what dither adds to each filter's energy on average."""
    noise = np.random.default_rng(0).standard_normal(bank.samples_of(1000), np.float32)
    return np.asarray(np.exp(bank.features(noise)).mean(0) * bank.frontend.dither**2)


def _energies(scope: Scope, frames: str, bank: Filterbank) -> str:
    """Apply the filters to the power spectra of [batch, time, fft_size].

    The transform is Cooley and Tukey's in two stages, each a small product: sample `columns` x a + b goes
    into bin j + `rows` x k. ONNX's own DFT is slow and not in every runtime, and one matrix takes megabytes.
    """
    op, size = scope.op, bank.fft_size
    columns = 1 << (size.bit_length() - 1) // 2
    rows = size // columns
    j, b, k = np.ogrid[:rows, :columns, : columns // 2]
    bins = j + rows * k  # [rows, 1, columns / 2]; the bin at half the sample rate has no weight
    first = np.exp(-2j * np.pi / rows * np.outer(j, j))
    second = np.exp(-2j * np.pi / size * b * bins)
    first = np.stack([first.real, first.imag], 1).reshape(2 * rows, rows)
    second = np.block([[second.real, second.imag], [-second.imag, second.real]])
    filters = bank.tables.filters.T[np.tile(bins, 2).ravel()]  # for real and imaginary parts alike

    x = op("MatMul", first, op("Reshape", frames, [0, 0, rows, columns]))
    x = op("MatMul", op("Reshape", x, [0, 0, rows, 1, 2 * columns]), second)
    return op("MatMul", op("Reshape", op("Mul", x, x), [0, 0, size]), filters)


def features(scope: Scope, frames: str, bank: Filterbank) -> str:
    """Turn [batch, time, length] into [batch, time, mel bins]. Dither is replaced by its mean energy."""
    op, frontend = scope.op, bank.frontend
    x = op("Mul", frames, float(INT16_SCALE))
    if frontend.round_samples:
        x = op("Round", x)
    x = op("Sub", x, op("ReduceMean", x, axes=[2]))
    previous = op("Pad", x, [0, 0, 1, 0, 0, -1], mode="edge")
    x = op("Mul", op("Sub", x, op("Mul", previous, frontend.preemphasis)), bank.tables.window)
    if padding := bank.fft_size - bank.length:
        x = op("Pad", x, [0, 0, 0, 0, 0, padding])
    energies = _energies(scope, x, bank)
    if frontend.dither:
        energies = op("Add", energies, dither_energies(bank))
    return op("Log", op("Max", energies, _FLOOR))
