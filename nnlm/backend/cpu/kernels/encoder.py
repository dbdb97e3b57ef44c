"""openWakeWord's embedding, as one convolution over time. `nnlm/data/speech/encoder.py` makes its tables."""

import math
from typing import Any

import numpy as np

from nnlm.backend.codes import Stage
from nnlm.backend.cpu.kernels.features import mel_energies
from nnlm.backend.cpu.kernels.jit import Floats, Ints, Part, copy, kernel
from nnlm.backend.cpu.kernels.native import larger, stack_array
from nnlm.backend.cpu.kernels.products import tile_function
from nnlm.backend.cpu.kernels.scalar import log
from nnlm.backend.cpu.kernels.tiles import TILE_ROWS, TILE_VECTORS
from nnlm.backend.cpu.kernels.vectors import I32, I64, VECTOR_BYTES, VectorCode
from nnlm.compiler.library import helper

_HOP, _MELS_A_STEP = 160, 8
_FLOOR, _RANGE = np.float32(1e-10), np.float32(1e-8)  # of an energy; the second is a share of a step's peak
_TO_BELS, _OFFSET = np.float32(1 / math.log(10)), np.float32(2)
_SLOPE, _LEAST = 0.2, -0.4  # of the activation, below zero
_LANES = VECTOR_BYTES // 4


def convolve_tile(
    code: VectorCode, rows: Any, vectors: Any, x: Any, places: Any, taps: Any, terms: Any, weights: Any,
    weights_step: Any, out: Any, activates: Any,
) -> None:  # fmt: skip
    """For each (source, target) of `places`: out[target:] = bias + the sum of x[source + tap] * its weights.

    The bias is the first row of `weights`. Missing rows repeat the last, so all are summed in one order.
    """
    builder = code.builder

    def entry(address: Any) -> Any:
        return builder.sext(builder.load(code.pointer(address, I32)), I64)

    def at_least(value: Any, floor: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", floor, value), floor, value)  # NaN stays

    pairs = code.rows(places, 8, I64(0), rows, TILE_ROWS)
    sources = [code.at(x, entry(pair), 4) for pair in pairs]
    slope, least = (
        code.spread(builder.select(code.is_set(activates), code.real(value), code.real(neutral)))
        for value, neutral in ((_SLOPE, 1.0), (_LEAST, -math.inf))
    )
    for width in range(1, TILE_VECTORS + 1):
        with builder.if_then(builder.icmp_signed("==", vectors, I64(width))):
            bias = [code.load(code.at(weights, v, VECTOR_BYTES)) for v in range(width)]
            totals = [list(map(code.variable, bias)) for _ in sources]
            with code.loop(terms) as k:
                tap, row = entry(code.at(taps, k, 4)), code.at(weights, builder.add(k, I64(1)), weights_step)
                right = [code.load(code.at(row, v, VECTOR_BYTES)) for v in range(width)]
                for source, own in zip(sources, totals, strict=True):
                    left = code.spread(code.load_one(code.at(source, tap, 4)))
                    for total, vector in zip(own, right, strict=True):
                        code.multiply_add(total, left, vector)
            for pair, own in zip(pairs, totals, strict=True):
                target = code.at(out, entry(code.at(pair, 1, 4)), 4)
                for v, value in enumerate(map(builder.load, own)):
                    value = at_least(at_least(value, builder.fmul(value, slope)), least)
                    code.store(value, code.at(target, v, VECTOR_BYTES))


_convolve_tile = tile_function(convolve_tile)


@helper
def _convolve(
    x: Floats, places: Ints, taps: Ints, weights: Floats, channels: int, step: int, last: bool
) -> None:
    for first in range(0, channels, TILE_VECTORS * _LANES):
        vectors = min(TILE_VECTORS, (channels - first + _LANES - 1) // _LANES)
        start = np.int64(x.ctypes.data)
        terms = np.int64(taps.ctypes.data), len(taps), np.int64(weights.ctypes.data) + 4 * first, 4 * step
        for row in range(0, len(places), TILE_ROWS):
            tile = len(places) - row, vectors, start, np.int64(places.ctypes.data) + 8 * row
            _convolve_tile(x, tile + terms + (start + 4 * first, 0 if last else 1))


@helper
def _pool(x: Floats, places: Ints, taps: Ints, channels: int) -> None:
    for i in range(len(places)):
        source, out = x[places[i, 0] :], x[places[i, 1] : places[i, 1] + channels]
        copy(out, source[taps[0] :])
        for k in range(1, len(taps)):
            other = source[taps[k] :]
            for j in range(len(out)):
                out[j] = larger((out[j], other[j]))


@kernel
def encode(
    part: Part, samples: Floats, window: Floats, cosines: Floats, sines: Floats, bit_reversed: Ints,
    filters: Floats, bands: Ints, stages: Ints, places: Ints, taps: Ints, weights: Floats, at_once: int,
    signals: Floats, out: Floats,
) -> None:  # fmt: skip
    """Take a step of 80 ms for each row of `out`. `signals` keeps what the next call looks back on."""
    size, bins = len(window), len(filters)
    scratch, mels = stack_array(samples, 2 * size), stack_array(samples, _MELS_A_STEP * bins)
    x, y = scratch[:size], scratch[size:]
    for first in range(0, len(out), at_once):
        steps = min(at_once, len(out) - first)

        # 1. Log mel energies, with a floor that depends on the step's loudest.
        for step in range(steps):
            for mel in range(_MELS_A_STEP):
                frame = samples[((first + step) * _MELS_A_STEP + mel) * _HOP :]
                for j in range(size):
                    y[j] = frame[j] * window[j]
                energies = mels[mel * bins : (mel + 1) * bins]
                mel_energies(y, x, cosines, sines, bit_reversed, filters, bands, energies)
            floor = _FLOOR
            for j in range(len(mels)):
                floor = larger((floor, _RANGE * mels[j]))
            for j in range(len(mels)):
                energy = floor if mels[j] < floor else mels[j]
                mels[j] = log(energy) * _TO_BELS + _OFFSET if energy < math.inf else energy
            for mel in range(_MELS_A_STEP):
                at = stages[0, Stage.INPUT] + stages[0, Stage.HISTORY] + 1
                at += (step * _MELS_A_STEP + mel) * (bins + 2)
                copy(signals[at : at + bins], mels[mel * bins :])

        # 2. The layers, each of which then moves the end of its input to the front.
        for index in range(len(stages)):
            stage, last = stages[index], index == len(stages) - 1
            own = places[stage[Stage.PLACES] : stage[Stage.PLACES] + steps * stage[Stage.PLACES_A_STEP]]
            terms = taps[stage[Stage.TAPS] : stage[Stage.TAPS] + stage[Stage.TERMS]]
            if stage[Stage.WEIGHTS] < 0:
                _pool(signals, own, terms, stage[Stage.WIDTH])
            else:
                filter_ = weights[stage[Stage.WEIGHTS] :]
                _convolve(signals, own, terms, filter_, stage[Stage.CHANNELS], stage[Stage.WIDTH], last)
            earlier = signals[stage[Stage.INPUT] :]
            copy(earlier[: stage[Stage.HISTORY]], earlier[steps * stage[Stage.INPUT_A_STEP] :])

        for step in range(steps):
            copy(out[first + step], signals[places[stages[-1, Stage.PLACES] + step, 1] :])
