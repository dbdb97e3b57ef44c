"""Samples to log mel filterbanks, as Kaldi's compute-fbank-feats makes them."""

import atexit
import gc
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Annotated, Literal, NamedTuple, TypeAlias, final

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from nnlm.errors import InputError, import_extra, option
from nnlm.settings import NonNegative, Settings

INT16_SCALE = 32768
NO_SAMPLES = np.empty(0, np.float32)

# NumPy takes longer to convert a number than to scale a live block.
_TO_INT16 = np.array(INT16_SCALE, np.float32)

Floats: TypeAlias = NDArray[np.float32]
Milliseconds = Annotated[float, Field(gt=0, le=1000)]


class Frontend(Settings):
    sample_rate: Annotated[int, Field(ge=100, le=768_000)] | None = None  # None: the first recording's
    mel_bins: Annotated[int, Field(ge=3, le=4096)] = 40
    frame_length: Milliseconds = 25.0
    frame_shift: Milliseconds = 10.0
    low_frequency: NonNegative = 20.0
    high_frequency: float = 0.0  # 0 or less counts down from half the sample rate
    preemphasis: Annotated[float, Field(ge=0, le=1)] = 0.97
    window: Literal["povey", "hamming", "hanning", "blackman", "rectangular"] = "povey"
    snip_edges: bool = True
    dither: NonNegative = 0.0
    round_samples: bool = False  # `prepare audio` sets it; a file that does not say so was made without

    def samples_in(self, milliseconds: float) -> int:
        """Rounded as kaldi-native-fbank does."""
        return int(np.float32(self.sample_rate) * np.float32(0.001) * np.float32(milliseconds))

    @property
    def shift_seconds(self) -> float:
        """Frames are whole samples apart. At 22,050 Hz, a nominal 10 ms would be 8 s off in an hour."""
        if not self.sample_rate:
            return self.frame_shift / 1000
        return self.samples_in(self.frame_shift) / self.sample_rate

    @classmethod
    def input_shift(cls, saved: str | None, frame_shift: float | None) -> float:
        """Return the seconds between a model's input frames. `frame_shift`, in ms, overrules its frontend."""
        return frame_shift / 1000 if frame_shift else cls.model_validate_json(saved or "{}").shift_seconds

    def in_steps(self, samples: Floats) -> Floats:
        """Samples on the 16-bit scale, rounded as a 16-bit file's are, but not clipped.

        A band that resampling or a codec left empty would otherwise lie far below the noise of that rounding,
        which is the faintest that most models have heard.
        """
        return np.rint(samples) if self.round_samples else samples


@cache
def _collect_at_exit() -> None:
    """An error can leave a resampler in a cycle of references, which soxr would report as a leak."""
    atexit.register(gc.collect)


class Tables(NamedTuple):
    """What the operation `filterbank` takes. Its FFT of size n is one of n / 2 complex numbers."""

    window: Floats  # [length]
    cosines: Floats  # [stages + 1, n / 2]: for each stage, and then for parting odd samples from even
    sines: Floats
    bit_reversed: NDArray[np.int32]  # [n / 2]: the order in which the first stage takes them
    filters: Floats  # [width, n / 2 + 1]
    bands: NDArray[np.int32]  # [width, 2]: where each filter starts and stops


class Filterbank:
    """A frontend at its sample rate.

    The window and the filters are kaldi-native-fbank's. The kernel that live audio replays applies them,
    which is several times faster than that library's frame-by-frame calls, and lets other threads run.
    """

    def __init__(self, frontend: Frontend) -> None:
        from nnlm.backend.cpu.team import KERNELS  # reading a frontend's settings need not load LLVM
        from nnlm.compiler import library

        assert frontend.sample_rate
        self._soxr = import_extra("soxr", "speech")
        self.frontend, self.rate, self.width = frontend, frontend.sample_rate, frontend.mel_bins
        self.length, self.shift = map(frontend.samples_in, (frontend.frame_length, frontend.frame_shift))
        self.fft_size = 1 << (self.length - 1).bit_length()
        self._check()
        self.tables = self._tables()
        self._packed = library.Packed(*self.tables)
        self._bind = partial(library.bind, KERNELS, "filterbank", parts=1, real="float32")
        self.features(NO_SAMPLES)  # so that any compiling is done before other threads start

    def count_frames(self, samples: int, rate: int) -> int:
        """0 for less than one whole frame."""
        return int(self.frames_in(int(samples * self.rate / rate + 0.5)))

    def frames_in(self, samples: int | NDArray[np.int64]) -> NDArray[np.int64]:
        """The same, at its own rate."""
        spare = self.shift - self.length if self.frontend.snip_edges else self.shift // 2
        return np.where(samples < self.length, 0, (samples + spare) // self.shift)

    def first_sample(self, frame: int) -> int:
        """Without snip_edges, that of the first frames is negative."""
        return frame * self.shift + (0 if self.frontend.snip_edges else self.shift // 2 - self.length // 2)

    def whole_frames(self, samples: int) -> int:
        """How many fit into so many samples, from the first one on."""
        return 0 if samples < self.length else (samples - self.length) // self.shift + 1

    def samples_of(self, frames: int) -> int:
        return frames and (frames - 1) * self.shift + self.length

    def extract(self, blocks: Iterable[Floats], rate: int, seed: int) -> Iterator[Floats]:
        """Turn a recording's blocks of samples within ±1 into the frames that each completes."""
        stream = SampleStream(self, rate, seed)
        feed = np.errstate(over="ignore", invalid="ignore")(stream.feed)  # the caller checks the frames
        yield from map(self.features, map(feed, blocks))
        yield self.features(feed(NO_SAMPLES, last=True))

    def resampler(self, rate: int) -> Callable[[Floats, bool], Floats]:
        """A function of a recording's next samples at this rate, and of whether they are its last."""
        if rate == self.rate:
            return lambda block, last: block
        _collect_at_exit()
        stream = self._soxr.ResampleStream(rate, self.rate, 1)
        return lambda block, last: stream.resample_chunk(block, last)

    def resampled(self, blocks: Iterable[Floats], rate: int) -> Iterator[Floats]:
        resample = self.resampler(rate)
        yield from (resample(block, False) for block in blocks)
        if rate != self.rate:
            yield resample(NO_SAMPLES, True)

    def features(self, samples: Floats) -> Floats:
        """[frames, width] for the whole frames in these samples, which are on the 16-bit scale."""
        count = self.whole_frames(len(samples))
        scratch, out = np.empty((1, 2 * self.fft_size), np.float32), np.empty((count, self.width), np.float32)
        samples, emphasis = np.ascontiguousarray(samples, np.float32), float(self.frontend.preemphasis)
        self._bind(samples, np.array([count], np.int32), self.shift, emphasis, self._packed, scratch, out)()
        return out

    def _tables(self) -> Tables:
        library = import_extra("kaldi_native_fbank", "speech")
        options, frontend = library.FbankOptions(), self.frontend
        frame, mel = options.frame_opts, options.mel_opts
        frame.samp_freq, frame.window_type = self.rate, frontend.window
        frame.frame_length_ms, mel.num_bins = frontend.frame_length, self.width
        mel.low_freq, mel.high_freq = frontend.low_frequency, frontend.high_frequency
        window = np.array(library.FeatureWindowFunction(frame).window, np.float32)
        filters = np.array(library.MelBanks(mel, frame).get_matrix(), np.float32)
        bands = np.array([np.flatnonzero(weights)[[0, -1]] for weights in filters], np.int32)
        bands[:, 1] += 1

        half = self.fft_size // 2
        numbers, stages = np.arange(half), np.arange(half.bit_length() - 1)[:, None]
        angles = np.pi / half * np.vstack([2 * (numbers >> stages[::-1] << stages[::-1]), numbers])
        bit_reversed = ((numbers >> stages & 1) << stages[::-1]).sum(0, np.int32)
        cosines, sines = (function(angles).astype(np.float32) for function in (np.cos, np.sin))
        return Tables(window, cosines, sines, bit_reversed, filters, bands)

    def _check(self) -> None:
        """The library ends the process on settings that it can't use."""
        if self.length < 2 or not 1 <= self.shift <= self.length:
            raise InputError(
                f"at {self.rate} Hz, frames of {self.length} samples would start every {self.shift}; "
                f"give {option('frame_length')} and {option('frame_shift')} in milliseconds, "
                "the shift no longer than the length"
            )
        nyquist, low, high = self.rate / 2, self.frontend.low_frequency, self.frontend.high_frequency
        high += nyquist * (high <= 0)
        if not low < high <= nyquist:
            raise InputError(
                f"the filters would span {low:g} to {high:g} Hz, but audio at {self.rate} Hz reaches "
                f"{nyquist:g}; change {option('low_frequency')}, {option('high_frequency')} "
                f"or {option('sample_rate')}"
            )
        half_size = self.fft_size // 2
        spectrum = np.log1p(np.arange(half_size) * nyquist / half_size / 700)
        edges = np.linspace(np.log1p(low / 700), np.log1p(high / 700), self.width + 2)
        if (np.searchsorted(spectrum, edges[:-2], "right") >= np.searchsorted(spectrum, edges[2:])).any():
            raise InputError(
                f"with {self.width} mel bins and {self.length} samples a frame, some bins would be empty; "
                f"lower {option('mel_bins')} or raise {option('frame_length')}"
            )


@final
class SampleStream:
    """Makes one recording's samples ready for the filterbank, however they are cut. `seed` is for dither."""

    def __init__(self, filterbank: Filterbank, rate: int, seed: int) -> None:
        self._bank, self._resample = filterbank, filterbank.resampler(rate)
        self._random = np.random.default_rng(seed) if filterbank.frontend.dither else None
        self._pending = NO_SAMPLES  # from the start of the next frame
        self._before = -filterbank.first_sample(0)  # the samples to mirror at the start, until that is done

    def feed(self, block: Floats, last: bool = False) -> Floats:
        """Take samples within ±1. Return those of the frames that they complete, on the 16-bit scale."""
        bank = self._bank
        samples = bank.frontend.in_steps(self._resample(block, last) * _TO_INT16)
        if self._random:
            samples += self._random.normal(0, bank.frontend.dither, len(samples))
        if len(self._pending):
            samples = np.concatenate([self._pending, samples])
        if not bank.frontend.snip_edges:
            samples = self._mirrored(samples, last)
        frames = bank.whole_frames(len(samples))
        self._pending = samples[frames * bank.shift :]
        return samples[: bank.samples_of(frames)]

    def _mirrored(self, samples: Floats, last: bool) -> Floats:
        """Without snip_edges, the outer frames reach past the recording, which is reflected there."""
        bank, before, after = self._bank, self._before, 0
        if last:
            # As far as the last frame whose middle is within the recording.
            after = bank.length - bank.length // 2 - bank.shift % 2
        elif before + len(samples) < bank.length:
            return samples
        self._before = 0
        return np.pad(samples, (before, after), "symmetric") if len(samples) and before + after else samples
