"""From a caller's samples to features and probabilities, a block at a time."""

import zlib
from collections.abc import Iterator
from typing import TypeAlias, final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnlm.data.speech.extraction import LOUDEST
from nnlm.data.speech.frontend import INT16_SCALE, Filterbank
from nnlm.data.speech.sound import RATES
from nnlm.detection.outputs import DetectorOutput, Heard
from nnlm.errors import InputError
from nnlm.formats.pcm import PcmDecoder
from nnlm.runtime.live import LiveSequence

Samples: TypeAlias = ArrayLike | bytes | bytearray | memoryview
Floats: TypeAlias = NDArray[np.float32]

_BLOCK_SECONDS = 5  # more at once would only take more memory


@final
class Listener:
    """The frames are those that `prepare audio` makes of the same samples, however they are cut."""

    def __init__(self, filterbank: Filterbank, rate: int, key: str) -> None:
        if np.ndim(rate) or rate not in RATES:
            raise InputError(
                f"the sample rate is {rate!r:.40}; give whole hertz from {RATES[0]} to {RATES[-1]}"
            )
        self._decoder, self._block_samples = PcmDecoder(), _BLOCK_SECONDS * int(rate)
        self._waiting: list[Floats] = []
        self._frames = filterbank.extract(_taken(self._waiting), int(rate), zlib.crc32(key.encode()))

    def feed(self, samples: Samples) -> Iterator[Floats]:
        """One or more blocks of frames. Samples that are refused leave no trace."""
        values = self._checked(samples)
        for first in range(0, max(1, len(values)), self._block_samples):
            block = values[first : first + self._block_samples].astype(np.float32)
            if values.dtype.kind != "f":
                block /= INT16_SCALE
            self._waiting.append(block)
            yield next(self._frames)  # the filterbank answers each block with one

    def finish(self) -> Floats:
        return np.concatenate(list(self._frames))

    def _checked(self, samples: Samples) -> NDArray[np.int16] | NDArray[np.floating]:
        if isinstance(samples, memoryview) and samples.format not in ("B", "b", "c"):
            samples = np.asarray(samples)
        if isinstance(samples, bytes | bytearray | memoryview):
            return self._decoder.decode(bytes(samples))
        if self._decoder.left_over:
            raise InputError("the last bytes ended in the middle of a sample; give the rest of it first")
        values = np.asarray(samples)
        if values.ndim == 2 and values.shape[1] == 1:  # as sound cards' libraries give one channel
            values = values[:, 0]
        if values.ndim != 1 or not (values.dtype.kind == "f" or values.dtype.str[1:] == "i2"):
            raise InputError(
                "samples are one channel of int16 or of floats, or bytes of 16-bit PCM, "
                f"not {values.dtype} {values.shape}"
            )
        if values.dtype.kind == "f" and not (peak := np.abs(values).max(initial=0)) <= LOUDEST:
            raise InputError(f"a sample is {peak:g}; floats are within ±1, so divide 16-bit ones by 32768")
        return values


def _taken(waiting: list[Floats]) -> Iterator[Floats]:
    """Ends when it is asked for a block and none waits."""
    while waiting:
        yield waiting.pop()


@final
class Hearing:
    """Runs the model on what a listener makes of one recording. Features are `shift` seconds apart."""

    def __init__(
        self, key: str, listener: Listener, sequence: LiveSequence, output: DetectorOutput, shift: float
    ) -> None:
        self._key, self._listener, self._sequence = key, listener, sequence
        self._output, self._shift = output, shift

    def feed(self, samples: Samples) -> Heard:
        return self._heard([self._sequence.feed(each) for each in self._listener.feed(samples)], last=False)

    def finish(self) -> Heard:
        return self._heard([self._sequence.feed(self._listener.finish(), final=True)], last=True)

    def _heard(self, log_probs: list[Floats], last: bool) -> Heard:
        probabilities = self._output.probabilities(np.concatenate(log_probs))
        return Heard(self._key, probabilities, self._sequence.received * self._shift, last)
