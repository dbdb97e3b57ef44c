"""Filters, telephone lines and codecs. Samples are on the 16-bit scale, and none is delayed."""

from functools import cache
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from nnlm.data.augment.settings import CodecName
from nnlm.data.speech.frontend import INT16_SCALE
from nnlm.errors import InputError, import_extra

Waveform: TypeAlias = NDArray[np.float32]
Law: TypeAlias = Literal["mu", "a"]

TELEPHONE_RATE = 8000
_TAPS = 512  # of a filter
_CODEC_RATES = (8000, 12000, 16000, 24000, 48000)  # which all the codecs take


def convolved(signal: Waveform, response: Waveform) -> Waveform:
    """Overlap-add uses three pieces, since SciPy transforms four rows in about the time of one."""
    step = -(-len(signal) // 3)
    size = fft.next_fast_len(step + len(response) - 1, real=True)
    rows = np.zeros((4, size), np.float32)
    for row, piece in zip(rows, [response, *np.split(signal, [step, 2 * step])], strict=True):
        row[: len(piece)] = piece
    spectra = fft.rfft(rows)
    spectra[1:] *= spectra[0]
    whole = np.zeros(2 * step + size, np.float32)
    for index, piece in enumerate(fft.irfft(spectra, size)[1:]):
        whole[index * step : index * step + size] += piece
    return whole


def filter_frequencies(rate: int) -> NDArray[np.float64]:
    """The frequencies at which `filtered` takes its gains. The first is 1 Hz, so that it has a logarithm."""
    return np.linspace(0, rate / 2, _TAPS // 2 + 1).clip(1)


def filtered(signal: Waveform, gains: NDArray[np.float64]) -> Waveform:
    response = fft.fftshift(fft.irfft(gains)) * np.hanning(_TAPS + 1)[:-1]
    return convolved(signal, response.astype(np.float32))[_TAPS // 2 :][: len(signal)]


def band_passed(signal: Waveform, rate: int, low: float, high: float, order: int) -> Waveform:
    """The slopes are Butterworth's. The upper is three times as steep, as on a telephone line."""
    hertz = filter_frequencies(rate)
    return filtered(
        signal, ((1 + (low / hertz) ** (2 * order)) * (1 + (hertz / high) ** (6 * order))) ** -0.5
    )


def resampled(signal: Waveform, rate: int, new_rate: int) -> Waveform:
    return signal if rate == new_rate else import_extra("soxr", "speech").resample(signal, rate, new_rate)


def fitted(signal: Waveform, length: int) -> Waveform:
    """Cut the end, or add zeros to it."""
    return signal[:length] if len(signal) >= length else np.pad(signal, (0, length - len(signal)))


def stored(signal: Waveform) -> Waveform:
    """Round and clip, as a 16-bit file does."""
    return np.asarray(np.rint(signal).clip(-INT16_SCALE, INT16_SCALE - 1))


@cache
def _g711_table(law: Law) -> Waveform:
    """What each 16-bit value becomes: the middle of its step. Each octave has 16 steps."""
    values = np.arange(-INT16_SCALE, INT16_SCALE)
    bias, finest = (132, 8) if law == "mu" else (0, 16)
    size = np.minimum(np.abs(values) + bias, INT16_SCALE - 1)
    step = np.maximum(2.0 ** (np.frexp(size)[1] - 5), finest)
    return np.asarray(np.copysign((size // step + 0.5) * step - bias, values), np.float32)


def companded(signal: Waveform, law: Law) -> Waveform:
    """Encode and decode by G.711."""
    return _g711_table(law).take(stored(signal).astype(np.intp) + INT16_SCALE)


class _Codec(NamedTuple):
    encoder: str
    decoder: str
    options: dict[str, str]  # each encoder's fastest search, which is two to six times as fast as its default


_CODECS: dict[CodecName, _Codec] = {
    "opus": _Codec("libopus", "opus", {"compression_level": "0", "frame_duration": "60"}),
    "mp3": _Codec("libmp3lame", "mp3float", {"compression_level": "9"}),
    "aac": _Codec("aac", "aac", {"aac_coder": "fast"}),
}


def codec_rate(rate: int) -> int:
    """The lowest rate at which a codec keeps the whole band."""
    return next((each for each in _CODEC_RATES if each >= rate), _CODEC_RATES[-1])


def _round_trip(signal: Waveform, rate: int, name: CodecName, bit_rate: int) -> Waveform:
    av, codec = import_extra("av", "speech"), _CODECS[name]
    encoder, decoder = av.CodecContext.create(codec.encoder, "w"), av.CodecContext.create(codec.decoder, "r")
    for context in encoder, decoder:
        context.sample_rate, context.layout, context.thread_count = rate, "mono", 1
    encoder.format = next(each for each in encoder.codec.audio_formats if each.name.startswith("flt"))
    encoder.bit_rate, encoder.options = bit_rate, dict(codec.options)
    encoder.open()
    decoder.extradata = encoder.extradata
    frame = av.AudioFrame.from_ndarray(signal[None] / INT16_SCALE, encoder.format.name, "mono")
    frame.sample_rate, frame.pts = rate, 0
    packets = [*encoder.encode(frame), *encoder.encode(None), None]
    frames = [each for packet in packets for each in decoder.decode(packet)]
    decoded = np.concatenate([np.frombuffer(each.planes[0], np.float32, each.samples) for each in frames])
    return resampled(decoded, frames[0].sample_rate, rate) * INT16_SCALE


@cache
def codec_delay(name: CodecName, rate: int) -> int:
    """It is measured on a click, since FFmpeg's versions differ in how much of it their decoders drop."""
    click, at = np.zeros(rate // 2, np.float32), rate // 4
    click[at] = INT16_SCALE / 2
    try:
        return max(0, int(np.abs(_round_trip(click, rate, name, 64_000)).argmax()) - at)
    except import_extra("av", "speech").codec.codec.UnknownCodecError:
        raise InputError(
            f"data.augment.codec.names: this build of PyAV lacks {name}; leave it out, or use PyAV's wheel"
        ) from None


def coded(signal: Waveform, rate: int, name: CodecName, bit_rate: int) -> Waveform:
    """Encode and decode, at one of the rates that `codec_rate` gives."""
    padded = fitted(signal, len(signal) + rate // 20)  # a decoder may drop all of a few samples
    return stored(fitted(_round_trip(padded, rate, name, bit_rate)[codec_delay(name, rate) :], len(signal)))
