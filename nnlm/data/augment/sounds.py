"""The audio that augmentation uses: the training corpora's own, and folders of noises or impulse responses.

Such a folder is decoded once, into a file that any part can be read from.
"""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import final

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from nnlm.data.corpus.reader import Corpus, Waveforms
from nnlm.data.corpus.schema import FEATURES
from nnlm.data.corpus.writer import waveform_writer
from nnlm.data.speech.encoder import featurizer_for
from nnlm.data.speech.frontend import Featurizer, Frontend
from nnlm.data.speech.sound import open_sound
from nnlm.data.speech.sources import audio_files
from nnlm.errors import InputError
from nnlm.formats.problems import BadUtterance
from nnlm.hdf5 import read_hdf5, reading, write_hdf5
from nnlm.progress import ProgressBar

_FLOAT16 = np.finfo(np.float16)  # unlike integers, it keeps the precision of a faint recording


log = logging.getLogger("nnlm")


@final
class SoundFolder:
    def __init__(self, path: Path, key: str, featurizer: Featurizer) -> None:
        """`key` is the path's in the config."""
        self._path, self._key, self._featurizer = path, key, featurizer
        if not path.is_dir():
            cause = "is a file" if path.exists() else "does not exist"
            raise InputError(f"{key}: {path} {cause}; give a folder of recordings, relative to the config")
        self._files = list(audio_files(path))
        if not self._files:
            raise InputError(f"{key}: {path} has no recordings; put WAV, FLAC or other audio files in it")

    def fingerprint(self) -> str:
        """Of all that `decode` depends on."""
        digest = hashlib.sha256(str(self._featurizer.rate).encode())
        for path in self._files:
            with self._naming(path), path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def decode(self, output: Path, fingerprint: str) -> None:
        silent = []
        with write_hdf5(output) as file:
            file.attrs["source"] = fingerprint
            writer = waveform_writer(file, np.float16)
            for path in ProgressBar(self._files, unit=" recordings", disable=None, leave=False):
                with self._naming(path):
                    if any(block.any() for block in self._blocks(path, output.parent)):
                        writer.append_buffered(self._blocks(path, output.parent))
                    else:
                        silent.append(path)
            if len(silent) == len(self._files):
                raise InputError(f"{self._key}: {self._path} has only silent recordings; give others")
            writer.flush()
        if silent:
            log.warning(
                "%s: silent recordings are left out, such as %s (%d in all)",
                self._key,
                silent[0],
                len(silent),
            )

    def _blocks(self, path: Path, scratch: Path) -> Iterator[NDArray[np.float16]]:
        """Of the first channel, since the mean of several microphones would be no room's response."""
        with open_sound(str(path), False, scratch) as sound:
            first = (np.ascontiguousarray(block[:, 0]) for block in sound.blocks())
            for block in self._featurizer.resampled(first, sound.rate):
                if not (np.abs(block) <= _FLOAT16.max).all():
                    raise BadUtterance("it has samples that are NaN or huge")
                yield block.astype(np.float16)

    @contextmanager
    def _naming(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (BadUtterance, FileNotFoundError, PermissionError) as error:
            cause = getattr(error, "strerror", error)
            raise InputError(f"{self._key}: {path}: {cause}; fix it or remove it") from None


def decoded_from(path: Path) -> str | None:
    """The fingerprint that `decode` was given. Empty for a missing or damaged file; None for a user's."""
    with suppress(InputError), read_hdf5(path, "file") as file, reading(str(path)):
        source: str | None = file.attrs.get("source")
        return source
    return ""


@contextmanager
def open_decoded(path: Path) -> Iterator[Waveforms]:
    with read_hdf5(path, "decoded recordings") as file:
        yield Waveforms(file, path)


def original_audio(corpora: Sequence[Corpus]) -> tuple[Featurizer, list[Waveforms]]:
    frontends = list(map(_frontend, corpora))
    featurizer, audio = featurizer_for(frontends[0]), []
    for corpus, frontend in zip(corpora, frontends, strict=True):
        if not (waveforms := corpus.waveforms()):
            raise _lacks_audio(corpus)
        if frontend != frontends[0]:
            raise InputError(
                f"the features of {corpus.path} and {corpora[0].path} were made in different ways; "
                "prepare them alike"
            )
        frames = np.diff(corpus.streams[FEATURES].offsets)
        if not np.array_equal(featurizer.frames_in(waveforms.lengths), frames):
            raise InputError(f"{corpus.path}: its audio does not go with its features; prepare it again")
        audio.append(waveforms)
    return featurizer, audio


def _frontend(corpus: Corpus) -> Frontend:
    features = corpus.streams.get(FEATURES)
    with suppress(ValidationError):
        if features and (frontend := Frontend.model_validate_json(features.frontend or "{}")).sample_rate:
            return frontend
    raise _lacks_audio(corpus)


def _lacks_audio(corpus: Corpus) -> InputError:
    return InputError(
        f"data.augment needs the audio of {corpus.path}; make it with `nnlm prepare audio --keep-audio`"
    )
