"""A corpus as one model sees it: the streams that it needs, frame by frame, in its own ids and units."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from nnlm.data.batching.examples import Examples, TextExamples, Transcripts, corpus_sentences
from nnlm.data.batching.lanes import Indices
from nnlm.data.batching.mixture import Excerpts
from nnlm.data.corpus.reader import Corpus, Stream
from nnlm.data.corpus.schema import (
    FEATURES,
    MASKS,
    TOKENS,
    Match,
    Schema,
    StreamSpec,
    column_order,
    differences,
    match_columns,
)
from nnlm.data.text.units import Units
from nnlm.errors import InputError, option
from nnlm.formats.text import UNKNOWN, as_one_word

Reader: TypeAlias = Callable[[Indices, Indices], NDArray[Any]]  # of sequences and frames

_VALUES_AT_ONCE = 1 << 15

log = logging.getLogger(__name__)


class InitialStream(NamedTuple):
    name: str
    frames: int  # the longest delay
    units: StreamSpec  # of the signal that it starts


@final
@dataclass
class Needs:
    """The streams that a model uses, by role."""

    inputs: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    weights: list[str] = field(default_factory=list)
    transcripts: list[str] = field(default_factory=list)  # the targets of CTC outputs
    initial: dict[str, InitialStream] = field(default_factory=dict)  # by their names in a chunk


@final
class AlignedExamples:
    """A stream has an entry a frame, or one a sequence, which then stands for all its frames.

    Beside a language model's tokens it may also have one a word. Without `scoring`, targets may be absent.
    """

    def __init__(self, corpus: Corpus, schema: Schema, needs: Needs, scoring: bool = True) -> None:
        self.corpus, self._schema = corpus, schema
        present = [name for name in needs.targets if name in corpus.streams and name not in needs.transcripts]
        for name in needs.inputs + (needs.targets if scoring else []):
            self._stream(name)
        self._text = None
        if TOKENS in needs.targets:
            self._text = TextExamples(corpus, schema[TOKENS].text_vocabulary, schema[TOKENS].backward)
            self.offsets: Indices = self._text.offsets
            self._check_units(schema[TOKENS].units)
        else:
            streams = map(self._stream, needs.inputs + present or needs.targets)
            self.offsets = max(streams, key=lambda stream: stream.frames).offsets
        self._lengths = np.diff(self.offsets)  # before subsampling
        self._subsample = schema[FEATURES].subsample if FEATURES in needs.inputs else 1
        if self._subsample > 1:
            self.offsets = np.append(0, np.cumsum(-(-self._lengths // self._subsample)))
        if not self.offsets[-1]:
            raise InputError(f"{corpus.path} has no frames; give a corpus with at least one")

        self.transcripts: dict[str, Transcripts] = {}
        self._rows: dict[str, Reader] = {}
        self._orders: dict[str, list[int]] = {}  # of the streams whose columns are not in the model's order
        self.readers: dict[str, Reader] = {}
        for name in dict.fromkeys(needs.inputs + needs.targets):
            if name not in corpus.streams or (
                schema[name].symbolic and not scoring and name not in needs.inputs
            ):
                self.readers[name] = partial(_repeated, _nothing(schema[name]))
            elif name in needs.transcripts:
                self.transcripts[name] = self._transcripts(name)
                self.readers[name] = self.transcripts[name].read
            elif not (self._text and name == TOKENS):
                self.readers[name] = self._values(name, is_input=name in needs.inputs)
        self.masks = [name for name in MASKS if name in corpus.streams and scoring]
        for name in self.masks:
            self.readers[name] = self._mask(name)
        for name in needs.weights if scoring else ():
            self.readers[name] = self._weights(name)
        for key, initial in needs.initial.items():
            if initial.name in self._rows and np.diff(self._stream(initial.name).offsets).max() > 1:
                cause = "as an initial state it would give away the sequence's end; use model.warmup instead"
                raise self._error(initial.name, cause)
            self.readers[key] = self._initial(*initial)

    def fetch(self, sequence: Indices, frame: Indices) -> dict[str, NDArray[Any]]:
        streams = self._text.fetch(sequence, frame) if self._text else {}
        return streams | {key: read(sequence, frame) for key, read in self.readers.items()}

    def rows(self, name: str, sequence: Indices, frame: Indices) -> Indices:
        """Where in a stream's data these frames' entries are: [n, spliced frames]; -1 for none."""
        return self._rows[name](sequence, frame).reshape(len(frame), -1)

    def columns(self, name: str) -> list[int] | slice:
        """Which of a stream's columns the model's are."""
        return self._orders.get(name, slice(None))

    def _check_units(self, units: Units) -> None:
        """Refuse a corpus of text that the model would have split or cleaned in another way."""
        theirs = Units(self.corpus.streams[TOKENS].frontend)
        if not units.splits_like(theirs):
            raise self._error(
                TOKENS, "its words were split into other units than the model's; give the text itself"
            )
        if not units.cleans or units.text == theirs.text:
            return
        cause = f"it was not cleaned as the model's text is ({units.text})"
        if "oov" in self.corpus.streams:  # `The,` may have become the unknown word, which is easy to predict
            raise self._error(TOKENS, f"{cause} before its rare words were replaced; give the text itself")
        if not units.is_clean(corpus_sentences(self.corpus)):
            raise self._error(TOKENS, f"{cause}; give the text itself")

    def _error(self, name: str, cause: str) -> InputError:
        return InputError(f"{self.corpus.path}, stream '{name}': {cause}")

    def _stream(self, name: str) -> Stream:
        if name not in self.corpus.streams:
            raise self._error(
                name, f"the model needs it, but there are only: {', '.join(self.corpus.streams)}"
            )
        return self.corpus.streams[name]

    def _check(self, name: str, is_bad: Callable[[NDArray[Any]], NDArray[Any]], cause: str) -> None:
        """Find a bad frame now, not in the middle of a run."""
        stream, start = self._stream(name), 0
        for block in stream.blocks():
            bad = is_bad(block).reshape(len(block), -1).any(axis=1)
            if bad.any():
                first = int(bad.argmax())
                sequence = int(np.searchsorted(stream.offsets, start + first, side="right")) - 1
                value = block[first] if stream.vocabulary is None else stream.vocabulary[block[first]]
                where = f"{self.corpus.name_of(sequence)}, frame {start + first - stream.offsets[sequence]}"
                raise self._error(name, f"{where} holds {value!s:.60}; {cause}")
            start += len(block)

    def _locate(self, name: str, lag: int, clamp: bool) -> Reader:
        """With an entry a word, frame t gets word t - lag; if there is none, -1 or else the nearest."""
        offsets = self._stream(name).offsets
        lengths, frames = np.diff(offsets), np.diff(self.offsets)
        spec = self._schema.get(name, StreamSpec(0))
        if self._text and self._schema[TOKENS].backward and (lengths != 1).any():
            raise self._error(name, "data.reverse turns only the tokens; give one entry for every sequence")
        if np.array_equal(lengths, self._lengths) and spec.input_width > spec.width:
            return lambda sequence, frame: (
                offsets[sequence, None] + spec.spliced_frames(frame * self._subsample, lengths[sequence])
            ).ravel()
        if np.array_equal(lengths, self._lengths):
            return lambda sequence, frame: offsets[sequence] + frame * self._subsample
        if np.array_equal(lengths, frames):
            return lambda sequence, frame: offsets[sequence] + frame
        if (lengths == 1).all():
            return lambda sequence, frame: sequence
        expected = np.maximum(frames - 1, 0) if self._text else self._lengths
        if not np.array_equal(lengths, expected):
            at = int((lengths != expected).argmax())
            found = f"{self.corpus.name_of(at)} has {lengths[at]} entries, for {expected[at]} frames"
            raise self._error(name, f"{found}; give one a frame, or one for every sequence")

        def by_word(sequence: Indices, frame: Indices) -> Indices:
            word = np.clip(frame - lag, 0, lengths[sequence] - 1)
            return np.where(clamp | (word == frame - lag), offsets[sequence] + word, -1)

        return by_word

    def _aligned(self, name: str, lag: int = 0, missing: float | None = None) -> Reader:
        stream, locate = self._stream(name), self._locate(name, lag, clamp=missing is None)
        self._rows[name] = locate

        def read(sequence: Indices, frame: Indices) -> NDArray[Any]:
            rows = locate(sequence, frame)
            values = self._in_model_order(name, stream.take(np.maximum(rows, 0)))
            return np.where(rows < 0, missing, values.T).T if (rows < 0).any() else values  # type: ignore[arg-type]

        return read

    def _in_model_order(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        return values.take(self._orders[name], axis=1) if name in self._orders else values

    def _values(self, name: str, is_input: bool) -> Reader:
        spec, stream = self._schema[name], self._stream(name)
        if spec.symbolic:
            if spec.per_sequence and not is_input and not stream.is_per_sequence:
                raise self._error(name, "the model was trained on one label a sequence; give that here too")
            read, ids = self._aligned(name, is_input, -1), self._model_ids(name)
            return lambda sequence, frame: ids[read(sequence, frame)]
        self._check_columns(name, spec)
        if is_input:
            self._check(name, lambda block: ~np.isfinite(block), "an input must be finite in every frame")
        else:
            self._check(name, np.isinf, "a target must be finite, or NaN where it does not matter")
        read = self._aligned(name, is_input, 0 if is_input else np.nan)
        real = np.result_type(stream.dtype, np.float32)

        def read_normalized(sequence: Indices, frame: Indices) -> NDArray[Any]:
            values = read(sequence, frame).reshape(-1, spec.width).astype(real, copy=False)
            normalize_in_place(values, spec)
            return values.reshape(-1, spec.input_width)

        return read_normalized

    def _check_columns(self, name: str, spec: StreamSpec) -> None:
        stream = self._stream(name)
        made, wanted = (json.loads(each.frontend or "{}") for each in (stream, spec))
        if made and wanted and (encoder := wanted.get("encoder")) != made.get("encoder"):
            how = f"with {option('encoder', encoder)}" if encoder else f"without {option('encoder')}"
            raise self._error(name, f"the model's features were made {how}; prepare it that way too")
        if (stream.width or 1) != spec.width or stream.vocabulary:
            found = "symbols" if stream.vocabulary else f"{stream.width or 1} columns"
            raise self._error(name, f"it has {found}, but the model takes {spec.width} columns of numbers")
        for key in (key for key in made if made[key] != wanted.get(key, made[key])):
            cause = f"it was made with {key} {made[key]}, and the model's features with {wanted[key]}"
            how = "" if key == "encoder_fingerprint" else f"with {option(key, wanted[key])}, or "
            advice = f"prepare it {how}with the model as {option('like')}, or give the recordings themselves"
            raise self._error(name, f"{cause}; {advice}")
        self._match_columns(name)

    def _match_columns(self, name: str) -> None:
        given, trained = self._stream(name).columns, self._trained_columns(name)
        match = match_columns(given, trained)
        if match is Match.REORDERED:
            self._orders[name] = column_order(given, trained)
        elif match is Match.RENAMED:
            log.warning("%s", self._error(name, f"{differences(given, trained)}; they are taken by position"))
        elif match is Match.MIXED_UP:
            raise self._error(name, f"{differences(given, trained)}; prepare it with the model's columns")

    def _trained_columns(self, name: str) -> list[str] | None:
        return self._schema[name].columns if name in self._schema else None

    def _check_companion(self, name: str) -> None:
        """Weights and initial states go with another stream's columns, so they must move when those do."""
        stream = self._stream(name)
        if stream.columns and self._trained_columns(name):
            return
        for other, order in self._orders.items():
            if len(order) == stream.width:
                cause = f"its columns can't be matched by name, and those of '{other}' are in another order"
                raise self._error(name, f"{cause}; prepare it with the model's order")

    def _model_ids(self, name: str) -> NDArray[np.int32]:
        """The model's id for each of the corpus's, and a last entry that maps -1 to itself."""
        spec, stream = self._schema[name], self._stream(name)
        if stream.width is not None:
            raise self._error(name, "it holds real numbers, but the model takes integers [frames] here")
        if spec.vocabulary is None and stream.vocabulary is None:
            cause = (
                f"the training data had ids from 0 to {spec.width - 1}; "
                f"for more, prepare it with {option('classes')}"
            )
            self._check(name, lambda block: (block < -1) | (block >= spec.width), cause)
            return np.append(np.arange(spec.width), -1).astype(np.int32)
        ids = self._ids_by_spelling(name)
        self._check(name, lambda block: ids[block] == -2, "the training data had no such symbol")
        return ids

    def _transcripts(self, name: str) -> Transcripts:
        spec, stream = self._schema[name], self._stream(name)
        if stream.width is not None:
            raise self._error(name, "it holds real numbers, but a transcript is integers")
        ids = self._ids_by_spelling(name) if spec.vocabulary or stream.vocabulary else None
        return Transcripts(stream, ids, spec.width, np.diff(self.offsets))

    def _ids_by_spelling(self, name: str) -> NDArray[np.int32]:
        """-2 for a symbol that the model lacks."""
        spec, stream = self._schema[name], self._stream(name)
        if stream.vocabulary is None:
            raise self._error(name, "it has no vocabulary, and symbols are matched by spelling; add one")
        # `predict` writes a symbol that has spaces as one word.
        known = {as_one_word(word): index for index, word in enumerate(spec.symbols)}
        known |= {word: index for index, word in enumerate(spec.symbols)}
        unknown = known.get(spec.units.unknown if name == TOKENS else UNKNOWN, -2)
        return np.array([*(known.get(word, unknown) for word in stream.vocabulary), -1], np.int32)

    def _mask(self, name: str) -> Reader:
        if (self._stream(name).width or 1) != 1:
            raise self._error(name, "a mask has one column")
        self._check(name, lambda block: (block != 0) & (block != 1), "a mask holds only 0 and 1")
        read = self._aligned(name)
        return lambda sequence, frame: read(sequence, frame).ravel() != 0

    def _weights(self, name: str) -> Reader:
        spec = self._schema[name]
        width = 1 if spec.symbolic else spec.width
        if name not in self.corpus.streams:
            return partial(_repeated, np.ones(width))
        self._check_columns(name, StreamSpec(width))
        self._check_companion(name)
        self._check(name, lambda block: ~np.isfinite(block) | (block < 0), "a weight must be 0 or more")
        read = self._aligned(name)
        return lambda sequence, frame: read(sequence, frame).reshape(-1, width).astype(np.float64)

    def _initial(self, name: str, frames: int, units: StreamSpec) -> Reader:
        """A sequence's last initial frames, side by side; the first stands in for any that it lacks."""
        stream = self._stream(name)
        self._check_columns(name, StreamSpec(units.width))
        self._check_companion(name)
        self._check(name, lambda block: ~np.isfinite(block), "an initial state must be finite")
        lengths = np.diff(stream.offsets)
        if not lengths.all():
            raise self._error(
                name, f"{self.corpus.name_of(int(lengths.argmin()))} has no initial frame; give one"
            )

        def read(sequence: Indices, frame: Indices) -> NDArray[Any]:
            rows = np.maximum(
                stream.offsets[sequence + 1, None] - np.arange(frames, 0, -1), stream.offsets[sequence, None]
            )
            values = self._in_model_order(name, stream.take(rows.ravel()))
            values = values.reshape(-1, units.width).astype(np.float64)
            return units.normalized(values).reshape(-1, frames * units.width)

        return read


def longest_transcript(examples: Examples) -> int | None:
    if isinstance(examples, Excerpts):
        return max(
            (each for each in map(longest_transcript, examples.parts) if each is not None), default=None
        )
    transcripts = examples.transcripts.values() if isinstance(examples, AlignedExamples) else ()
    return max((each.longest for each in transcripts), default=None)


def normalize_in_place(values: NDArray[Any], spec: StreamSpec) -> None:
    """A few rows at a time, so that the float64 intermediates stay in the processor's cache."""
    if spec.shift is None:
        return
    rows = max(1, _VALUES_AT_ONCE // spec.width)
    for start in range(0, len(values), rows):
        values[start : start + rows] = spec.normalized(values[start : start + rows])


def _nothing(spec: StreamSpec) -> NDArray[Any]:
    return np.array(-1, np.int32) if spec.symbolic else np.full(spec.width, np.nan)


def _repeated(value: NDArray[Any], sequence: Indices, frame: Indices) -> NDArray[Any]:
    return np.broadcast_to(value, (len(sequence), *value.shape))
