"""Samples to log mel filterbanks, as Kaldi's compute-fbank-feats makes them."""

import atexit
import gc
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from nnlm.errors import InputError, import_extra
from nnlm.settings import NonNegative, Settings

INT16_SCALE = 32768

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

    def in_steps(self, samples: NDArray[np.float32]) -> NDArray[np.float32]:
        """Samples on the 16-bit scale, rounded as a 16-bit file's are, but not clipped.

        A band that resampling or a codec left empty would otherwise lie far below the noise of that rounding,
        which is the faintest that most models have heard.
        """
        return np.rint(samples) if self.round_samples else samples


@cache
def _collect_at_exit() -> None:
    """An error can leave a resampler in a cycle of references, which soxr would report as a leak."""
    atexit.register(gc.collect)


class Filterbank:
    """A frontend at its sample rate."""

    def __init__(self, frontend: Frontend) -> None:
        assert frontend.sample_rate
        self._library = import_extra("kaldi_native_fbank", "speech")
        self._soxr = import_extra("soxr", "speech")
        self.frontend, self.rate, self.width = frontend, frontend.sample_rate, frontend.mel_bins
        self.length, self.shift = map(frontend.samples_in, (frontend.frame_length, frontend.frame_shift))
        self._check()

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

    def extract(
        self, blocks: Iterable[NDArray[np.float32]], rate: int, seed: int
    ) -> Iterator[NDArray[np.float32]]:
        """Blocks of samples in [-1, 1] to blocks of frames. `seed` is for the dither."""
        extractor, taken = self._library.OnlineFbank(self.options()), 0
        dither = self.frontend.dither
        random = np.random.default_rng(seed) if dither else None

        def take_ready() -> NDArray[np.float32]:
            nonlocal taken
            ready = range(taken, extractor.num_frames_ready)
            frames = np.array([extractor.get_frame(index) for index in ready], np.float32)
            extractor.pop(len(ready))
            taken = ready.stop
            return frames.reshape(-1, self.width)

        for block in self.resampled(blocks, rate):
            with np.errstate(over="ignore"):  # the caller checks the frames
                samples: NDArray[np.floating] = self.frontend.in_steps(block * INT16_SCALE)
            if random:
                samples = samples + random.normal(0, dither, len(block))
            extractor.accept_waveform(self.rate, samples.tolist())  # thrice as fast as from an array
            yield take_ready()
        extractor.input_finished()
        yield take_ready()

    def resampled(self, blocks: Iterable[NDArray[np.float32]], rate: int) -> Iterator[NDArray[np.float32]]:
        if rate == self.rate:
            yield from blocks
            return
        _collect_at_exit()
        resampler = self._soxr.ResampleStream(rate, self.rate, 1)
        yield from map(resampler.resample_chunk, blocks)
        yield resampler.resample_chunk(np.empty(0, np.float32), last=True)

    def options(self) -> Any:
        """As kaldi-native-fbank takes them."""
        options, frontend = self._library.FbankOptions(), self.frontend
        frame, mel = options.frame_opts, options.mel_opts
        frame.samp_freq, frame.snip_edges = self.rate, frontend.snip_edges
        frame.frame_length_ms, frame.frame_shift_ms = frontend.frame_length, frontend.frame_shift
        frame.preemph_coeff, frame.window_type = frontend.preemphasis, frontend.window
        frame.dither = 0  # the library's own can't be seeded
        mel.num_bins, mel.low_freq, mel.high_freq = (
            self.width,
            frontend.low_frequency,
            frontend.high_frequency,
        )
        return options

    def _check(self) -> None:
        """The library ends the process on settings that it can't use."""
        if self.length < 2 or not 1 <= self.shift <= self.length:
            raise InputError(
                f"at {self.rate} Hz, frames of {self.length} samples would start every {self.shift}; "
                "give --frame-length and --frame-shift in milliseconds, the shift no longer than the length"
            )
        nyquist, low, high = self.rate / 2, self.frontend.low_frequency, self.frontend.high_frequency
        high += nyquist * (high <= 0)
        if not low < high <= nyquist:
            raise InputError(
                f"the filters would span {low:g} to {high:g} Hz, but audio at {self.rate} Hz reaches "
                f"{nyquist:g}; change --low-frequency, --high-frequency or --sample-rate"
            )
        half_size = 1 << (self.length - 1).bit_length() - 1
        spectrum = np.log1p(np.arange(half_size) * nyquist / half_size / 700)
        edges = np.linspace(np.log1p(low / 700), np.log1p(high / 700), self.width + 2)
        if (np.searchsorted(spectrum, edges[:-2], "right") >= np.searchsorted(spectrum, edges[2:])).any():
            raise InputError(
                f"with {self.width} mel bins and {self.length} samples a frame, some bins would be empty; "
                "lower --mel-bins or raise --frame-length"
            )
