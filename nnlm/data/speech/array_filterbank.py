"""A `Filterbank`'s features from operations on whole arrays.

This is for training, which can't wait for kaldi-native-fbank's frame-by-frame calls, nor share Python's lock
with them. The window and the filters are that library's.
"""

from typing import final

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import fft, sparse

from nnlm.data.speech.frontend import Filterbank
from nnlm.errors import import_extra

_FRAMES_AT_ONCE = 128  # which stay in the processor's cache
_FLOOR = np.finfo(np.float32).eps  # of an energy, as in Kaldi


@final
class ArrayFilterbank:
    def __init__(self, filterbank: Filterbank) -> None:
        library, options = import_extra("kaldi_native_fbank", "speech"), filterbank.options()
        self._length, self._shift = filterbank.length, filterbank.shift
        self._preemphasis = filterbank.frontend.preemphasis
        self._size = 1 << (self._length - 1).bit_length()
        self._window = np.array(library.FeatureWindowFunction(options.frame_opts).window, np.float32)
        filters = library.MelBanks(options.mel_opts, options.frame_opts).get_matrix()
        self._filters = sparse.csr_array(filters)  # a dense product would start BLAS's threads

    def features(self, samples: NDArray[np.float32]) -> NDArray[np.float32]:
        """Of each whole frame. The samples are on the 16-bit scale."""
        # Kaldi takes off each frame's mean and then emphasizes it. The other order does the second only once.
        emphasized = samples.copy()
        emphasized[1:] -= self._preemphasis * samples[:-1]
        plain, frames = (sliding_window_view(x, self._length)[:: self._shift] for x in (samples, emphasized))
        means = np.einsum("ij->i", plain) / self._length
        offsets, firsts = (1 - self._preemphasis) * means, (1 - self._preemphasis) * (plain[:, 0] - means)

        energies = np.empty((len(frames), self._filters.shape[0]), np.float32)
        buffer = np.zeros((min(len(frames), _FRAMES_AT_ONCE), self._size), np.float32)
        for start in range(0, len(frames), _FRAMES_AT_ONCE):
            rows = slice(start, start + _FRAMES_AT_ONCE)
            padded = buffer[: len(frames) - start]
            windowed = padded[:, : self._length]
            np.subtract(frames[rows], offsets[rows, None], out=windowed)
            windowed[:, 0] = firsts[rows]
            windowed *= self._window
            power = np.abs(fft.rfft(padded))
            power *= power
            energies[rows] = (self._filters @ power.T).T
        return np.log(np.maximum(energies, _FLOOR))
