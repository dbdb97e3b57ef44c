"""What `decode` and `align` know of a recognizer: its model or its symbols, and its frame rate."""

import logging
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

from nnlm.api.model import Model, load
from nnlm.data.speech.recognizer_files import read_tokens, stated_frame_shift
from nnlm.errors import InputError, option
from nnlm.layers.softmax import BLANK
from nnlm.outputs import note_input
from nnlm.requests.base import Name, as_paths
from nnlm.requests.searching import (
    AlignRequest,
    DecodeRequest,
    RecognizerOptions,
)
from nnlm.requests.shared import DeviceOptions
from nnlm.search.align import ctc_output, frame_seconds
from nnlm.search.ctc.alphabet import Alphabet

log = logging.getLogger(__name__)

_WAV2VEC2_FRAME_SHIFT = 20.0  # milliseconds


def loaded(given: Name | Model, options: DeviceOptions) -> Model:
    model = given if isinstance(given, Model) else load(given, device=options.device, threads=options.threads)
    note_input(model._file)
    return model


def model_and_inputs(request: DecodeRequest | AlignRequest) -> tuple[Name | Model | None, list[Path]]:
    """With `tokens` there is no model, and the first argument is one more file of scores."""
    if not request.tokens:
        return request.checkpoint, as_paths(request.data)
    if isinstance(request.checkpoint, Model):
        raise InputError(f"a model knows its own symbols; leave out {option('tokens')}")
    return None, [Path(request.checkpoint), *as_paths(request.data)]


def read_alphabet(
    recognizer: Model | Sequence[str] | Mapping[str, int] | Name, options: RecognizerOptions
) -> Alphabet:
    blank, boundary = options.blank, options.word_boundary
    if isinstance(recognizer, str | PathLike):
        tokens = read_tokens(Path(recognizer), options.target_lang)
        blank = tokens.blank if blank is None else blank
        return Alphabet(
            tokens.symbols, str(recognizer), blank, tokens.word_boundary if boundary is None else boundary
        )
    if options.target_lang:
        raise InputError(
            f"the language {options.target_lang!r} needs a vocab.json that holds it; leave it out"
        )
    if isinstance(recognizer, Model):
        graph = recognizer.graph
        target = graph.target(ctc_output(graph))
        return Alphabet(
            [BLANK, *target.symbols], str(recognizer.path), blank, boundary, target.transcript_units
        )
    if isinstance(recognizer, Mapping):  # a tokenizer's vocabulary, whose keys may come in any order
        if set(recognizer.values()) != set(range(len(recognizer))):
            raise InputError(f"give each symbol its own column, from 0 to {len(recognizer) - 1}")
        recognizer = sorted(recognizer, key=recognizer.__getitem__)
    return Alphabet(recognizer, "the list of symbols", blank, boundary)


def output_seconds(model: Model | None, alphabet: Alphabet, request: DecodeRequest | AlignRequest) -> float:
    if model:
        return frame_seconds(model.graph, request.frame_shift)
    if request.frame_shift:
        return request.frame_shift / 1000
    if stated := stated_frame_shift(Path(request.tokens or "")):
        log.info("the frames are %g ms apart, as the model's config.json says", stated)
        return stated / 1000
    if "|" not in alphabet.symbols:
        raise InputError(
            f"the scores do not say how far apart their frames are, which word times need; give "
            f"{option('frame_shift')} in milliseconds, such as 40 for a model that subsamples 10 ms by 4"
        )
    log.info(
        "taking the frames to be %g ms apart, as wav2vec2's; else give %s",
        _WAV2VEC2_FRAME_SHIFT,
        option("frame_shift"),
    )
    return _WAV2VEC2_FRAME_SHIFT / 1000
