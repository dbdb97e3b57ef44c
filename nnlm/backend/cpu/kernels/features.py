"""From samples to a network's input. `Ops` says what each kernel computes."""

import math

import numpy as np

from nnlm.backend.codes import Arrival
from nnlm.backend.cpu.kernels.jit import Floats, Ints, Part, Real, kernel, share, zero
from nnlm.backend.cpu.kernels.scalar import like, log
from nnlm.compiler.library import helper

_FLOOR = float(np.finfo(np.float32).eps)  # of an energy, as in Kaldi


@helper
def _cut_frame(samples: Floats, preemphasis: Real, window: Floats, out: Floats) -> None:
    """The frame loses its mean, and is emphasized, windowed and padded."""
    total = like(preemphasis, 0)
    for at in range(len(window)):
        total += samples[at]
    offset = (like(total, 1) - preemphasis) * total / like(total, len(window))
    out[0] = (samples[0] - preemphasis * samples[0] - offset) * window[0]
    for at in range(len(window) - 1):
        out[at + 1] = (samples[at + 1] - preemphasis * samples[at] - offset) * window[at + 1]
    zero(out[len(window) :])


@helper
def _butterflies(x: Floats, cosines: Floats, sines: Floats, out: Floats) -> None:
    """One stage of Pease's FFT. Its loop is equally long at every stage, so that it always vectorizes."""
    half, quarter = len(x) // 2, len(x) // 4
    imaginary, second, third, fourth = x[half:], out[quarter:], out[half:], out[half + quarter :]
    for j in range(quarter):
        a, b, c, d = x[2 * j], imaginary[2 * j], x[2 * j + 1], imaginary[2 * j + 1]
        c, d = c * cosines[j] + d * sines[j], d * cosines[j] - c * sines[j]
        out[j], second[j], third[j], fourth[j] = a + c, a - c, b + d, b - d


@helper
def _powers(z: Floats, cosines: Floats, sines: Floats, out: Floats) -> None:
    """The power spectrum of real samples, from the transform of their pairs as complex numbers."""
    half = len(z) // 2
    real, imaginary = z[:half], z[half:]
    out[0], out[half] = (real[0] + imaginary[0]) ** 2, (real[0] - imaginary[0]) ** 2
    for k in range(1, half):
        mirrored = np.uint64(half - k)  # a signed index might count from the end, which does not vectorize
        a, b, c, d = real[k], imaginary[k], real[mirrored], imaginary[mirrored]
        along = a + c + (b + d) * cosines[k] + (c - a) * sines[k]
        across = b - d + (c - a) * cosines[k] - (b + d) * sines[k]
        out[k] = like(a, 0.25) * (along * along + across * across)


@helper
def mel_energies(
    y: Floats, x: Floats, cosines: Floats, sines: Floats, bit_reversed: Ints, filters: Floats, bands: Ints,
    energies: Floats,
) -> None:  # fmt: skip
    """Of the windowed frame y. It and x are overwritten. Complex numbers have their real parts first."""
    half, stages = len(bit_reversed), len(cosines) - 1

    # 1. Each two samples become a complex number, in bit-reversed order.
    imaginary, odd = x[half:], y[1:]
    for j in range(half):
        at = np.uint32(2 * bit_reversed[j])
        x[j], imaginary[j] = y[at], odd[at]

    # 2. Their transform, and from that the powers.
    for stage in range(stages):
        _butterflies(x, cosines[stage], sines[stage], y)
        x, y = y, x
    _powers(x, cosines[stages], sines[stages], y)

    # 3. The filters' energies.
    for band in range(len(energies)):
        total = like(y[0], 0)
        for k in range(np.uint32(bands[band, 0]), np.uint32(bands[band, 1])):
            total += filters[band, k] * y[k]
        energies[band] = total


@kernel
def filterbank(
    part: Part, samples: Floats, count: Ints, shift: int, preemphasis: Real, window: Floats, cosines: Floats,
    sines: Floats, bit_reversed: Ints, filters: Floats, bands: Ints, scratch: Floats, out: Floats,
) -> None:  # fmt: skip
    first, stop = share(count[0], part)
    size, floor = 2 * len(bit_reversed), like(preemphasis, _FLOOR)
    for frame in range(first, stop):
        # A part uses one row of scratch, which stays in cache.
        x, y, energies = scratch[first, :size], scratch[first, size:], out[frame]
        _cut_frame(samples[frame * shift :], preemphasis, window, y)
        mel_energies(y, x, cosines, sines, bit_reversed, filters, bands, energies)
        for band in range(len(energies)):
            energy = floor if energies[band] < floor else energies[band]  # NaN stays
            energies[band] = log(energy) if energy < math.inf else energy


@kernel
def splice(
    part: Part,
    x: Floats,
    shift: Floats,
    scale: Floats,
    arrival: Ints,
    every: int,
    out: Floats,
    position: Ints,
) -> None:
    width, earlier = x.shape[1], len(position) - len(out)
    for i in range(*share(len(position), part)):
        frame = arrival[Arrival.POSITION] + i - earlier
        position[i] = frame if frame >= 0 and i - earlier < arrival[Arrival.FRAMES] else -1
    for i in range(*share(len(out), part)):
        if i >= arrival[Arrival.FRAMES]:
            zero(out[i])
            continue
        for k in range(out.shape[1] // width):
            row = min(
                max(arrival[Arrival.ROW] + i * every + k, arrival[Arrival.OLDEST]), arrival[Arrival.NEWEST]
            )
            source, target = x[row], out[i, k * width :]
            for j in range(width):
                target[j] = (source[j] - shift[j]) / scale[j]
