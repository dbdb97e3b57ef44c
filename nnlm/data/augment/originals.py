"""What augmentation needs of the training corpora: their audio, and one way to make features of it."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from pydantic import ValidationError

from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import FEATURES
from nnlm.data.corpus.waveforms import Waveforms
from nnlm.data.speech.frontend import Filterbank, Frontend
from nnlm.errors import InputError


def original_audio(corpora: Sequence[Corpus]) -> tuple[Filterbank, list[Waveforms]]:
    frontends = list(map(_frontend, corpora))
    filterbank, audio = Filterbank(frontends[0]), []
    for corpus, frontend in zip(corpora, frontends, strict=True):
        if not (waveforms := corpus.waveforms()):
            raise _lacks_audio(corpus)
        if frontend != frontends[0]:
            raise InputError(
                f"the features of {corpus.path} and {corpora[0].path} were made in different ways; "
                "prepare them alike"
            )
        frames = np.diff(corpus.streams[FEATURES].offsets)
        if not np.array_equal(filterbank.frames_in(waveforms.lengths), frames):
            raise InputError(f"{corpus.path}: its audio does not go with its features; prepare it again")
        audio.append(waveforms)
    return filterbank, audio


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
