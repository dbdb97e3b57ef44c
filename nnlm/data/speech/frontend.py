"""Samples to frames of features, and to log mel filterbanks as Kaldi's compute-fbank-feats makes them."""

import atexit
import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, final

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from nnlm.errors import InputError, import_extra, option
from nnlm.settings import NonNegative, Settings

INT16_SCALE = 32768
SHORT_CLIP = 1.5  # seconds; a clip of this length has little beside its word
CLOSING_PAUSE = 0.5  # seconds; an encoder hears a sound best 0.3 s later
NO_SAMPLES = np.empty(0, np.float32)

# NumPy takes longer to convert a number than to scale a live block.
_TO_INT16 = np.array(INT16_SCALE, np.float32)

Floats: TypeAlias = NDArray[np.float32]
Milliseconds = Annotated[float, Field(gt=0, le=1000)]

_ENCODER_KEYS = "encoder", "encoder_fingerprint"
_ENCODER_FRAMES = {"sample_rate": 16_000, "frame_shift": 80.0}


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
    encoder: Literal["openwakeword"] | None = None  # in place of the filterbank
    encoder_fingerprint: str | None = None  # of its weights

    @model_validator(mode="before")
    @classmethod
    def _take_encoders_frames(cls, data: Any) -> Any:
        return data | _ENCODER_FRAMES if isinstance(data, dict) and data.get("encoder") else data

    @model_serializer(mode="wrap")
    def _only_what_applies(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        values = dump(self)
        if self.encoder:
            return {key: values[key] for key in (*_ENCODER_KEYS, *_ENCODER_FRAMES, "dither", "round_samples")}
        return {key: value for key, value in values.items() if key not in _ENCODER_KEYS}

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

    @classmethod
    def of(cls, window: Floats, filters: Floats) -> "Tables":
        bands = np.array([np.flatnonzero(weights)[[0, -1]] for weights in filters], np.int32)
        bands[:, 1] += 1
        half = filters.shape[1] - 1
        numbers, stages = np.arange(half), np.arange(half.bit_length() - 1)[:, None]
        angles = np.pi / half * np.vstack([2 * (numbers >> stages[::-1] << stages[::-1]), numbers])
        bit_reversed = ((numbers >> stages & 1) << stages[::-1]).sum(0, np.int32)
        cosines, sines = (function(angles).astype(np.float32) for function in (np.cos, np.sin))
        return cls(window.copy(), cosines, sines, bit_reversed, filters.copy(), bands)


class Featurizer(ABC):
    """A frontend at its sample rate: a `Filterbank` or an `Encoder`. Its sizes count samples."""

    width: int  # features a frame
    length: int  # of a frame
    shift: int
    lead: int  # by how much the first frame starts before the recording
    spare: int  # a recording has (samples + spare) // shift frames,
    fewest_samples: int  # or none if it is shorter than this
    middle: float  # the time that the first frame stands for

    def __init__(self, frontend: Frontend) -> None:
        assert frontend.sample_rate
        self._soxr = import_extra("soxr", "speech")
        self.frontend, self.rate = frontend, frontend.sample_rate

    @abstractmethod
    def features(self, samples: Floats) -> Floats:
        """[frames, width] for the whole frames in these samples, which are on the 16-bit scale."""

    def continuing(self) -> Callable[[Floats], Floats]:
        """`features` for one recording's frames in their order, which may reuse its work on earlier ones."""
        return self.features

    def padded(self, samples: Floats, before: int, after: int) -> Floats:
        """Add what the outer frames hear beyond a recording: its reflection."""
        return np.pad(samples, (before, after), "symmetric") if len(samples) and before + after else samples

    def count_frames(self, samples: int, rate: int) -> int:
        """0 for less than one whole frame."""
        return int(self.frames_in(int(samples * self.rate / rate + 0.5)))

    def frames_in(self, samples: int | NDArray[np.int64]) -> NDArray[np.int64]:
        """The same, at its own rate."""
        return np.where(samples < self.fewest_samples, 0, (samples + self.spare) // self.shift)

    def first_sample(self, frame: int) -> int:
        """That of the first frames may be negative."""
        return frame * self.shift - self.lead

    def whole_frames(self, samples: int) -> int:
        """How many fit into so many samples, from the first one on."""
        return 0 if samples < self.length else (samples - self.length) // self.shift + 1

    def samples_of(self, frames: int) -> int:
        return frames and (frames - 1) * self.shift + self.length

    def extract(self, blocks: Iterable[Floats], rate: int, seed: int) -> Iterator[Floats]:
        """Turn a recording's blocks of samples within ±1 into the frames that each completes."""
        stream = SampleStream(self, rate, seed)
        feed = np.errstate(over="ignore", invalid="ignore")(stream.feed)  # the caller checks the frames
        features = self.continuing()
        yield from map(features, map(feed, blocks))
        yield features(feed(NO_SAMPLES, last=True))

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


@final
class Filterbank(Featurizer):
    """The window and the filters are kaldi-native-fbank's.

    The kernel that live audio replays applies them, which is several times faster than that library's
    frame-by-frame calls, and lets other threads run.
    """

    def __init__(self, frontend: Frontend) -> None:
        from nnlm.backend.cpu.team import KERNELS  # reading a frontend's settings need not load LLVM
        from nnlm.compiler import library

        super().__init__(frontend)
        length, shift = map(frontend.samples_in, (frontend.frame_length, frontend.frame_shift))
        self.width, self.length, self.shift, self.fewest_samples = frontend.mel_bins, length, shift, length
        self.lead = 0 if frontend.snip_edges else length // 2 - shift // 2
        self.spare = shift - length if frontend.snip_edges else shift // 2
        self.middle = length / 2 - self.lead
        self.fft_size = 1 << (length - 1).bit_length()
        self._check()
        self.tables = self._tables()
        self._packed = library.Packed(*self.tables)
        self._bind = partial(library.bind, KERNELS, "filterbank", parts=1, real="float32")
        self.features(NO_SAMPLES)  # so that any compiling is done before other threads start

    def features(self, samples: Floats) -> Floats:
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
        return Tables.of(window, np.array(library.MelBanks(mel, frame).get_matrix(), np.float32))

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
    """Makes one recording's samples ready for a featurizer, however they are cut. `seed` is for dither."""

    def __init__(self, featurizer: Featurizer, rate: int, seed: int) -> None:
        self._bank, self._resample = featurizer, featurizer.resampler(rate)
        self._random = np.random.default_rng(seed) if featurizer.frontend.dither else None
        self._pending = NO_SAMPLES  # from the start of the next frame
        self._before = featurizer.lead  # the samples to add at the start, until that is done

    def feed(self, block: Floats, last: bool = False) -> Floats:
        """Take samples within ±1. Return those of the frames that they complete, on the 16-bit scale."""
        bank = self._bank
        samples = bank.frontend.in_steps(self._resample(block, last) * _TO_INT16)
        if self._random:
            samples += self._random.normal(0, bank.frontend.dither, len(samples))
        if len(self._pending):
            samples = np.concatenate([self._pending, samples])
        if self._before or last:
            samples = self._padded(samples, last)
        frames = bank.whole_frames(len(samples))
        self._pending = samples[frames * bank.shift :]
        return samples[: bank.samples_of(frames)]

    def _padded(self, samples: Floats, last: bool) -> Floats:
        bank, before, after = self._bank, self._before, 0
        if last:
            after = bank.length - bank.lead + bank.spare - bank.shift  # as far as a last frame may reach
        elif before + len(samples) < bank.length:
            return samples
        self._before = 0
        return bank.padded(samples, before, after)
