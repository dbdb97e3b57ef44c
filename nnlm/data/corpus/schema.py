"""What a model knows about its streams, and how that is learned from one or several training corpora."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from nnlm.data.batching.examples import TextExamples
from nnlm.data.corpus.reader import Corpus, Stream
from nnlm.data.text.units import Units
from nnlm.data.text.vocabulary import Vocabulary, VocabularyRule, read_symbols, saved_units
from nnlm.errors import InputError, first_few, suggest
from nnlm.formats.text import plain

TOKENS, FEATURES, TARGETS, WEIGHTS = "tokens", "features", "targets", "weights"
NEXT = "next"  # a chunk's name for `tokens` as a target
MASKS = ("train", "valid", "test")

_MAX_CLASSES = 1 << 24  # integers beyond this, and without a vocabulary, are taken for numbers
_GREATEST_RATIO = 1e8  # between two corpora's weights, so that weighted counts fit in 64 bits

Normalization: TypeAlias = Literal["none", "min-max", "mean-variance"]

MaybeStrings: TypeAlias = Sequence[str] | None


@final
@dataclass(frozen=True, eq=False)
class StreamSpec:
    width: int  # columns, or the number of symbols
    vocabulary: list[str] | None = None
    counts: NDArray[Any] | None = None  # of each symbol, in training
    columns: list[str] | None = None  # their names
    shift: NDArray[Any] | None = None  # the network sees (x - shift) / scale
    scale: NDArray[Any] | None = None
    span: NDArray[Any] | None = None  # maximum less minimum in training; 1 for a constant column
    missing: bool = False  # whether training had a NaN here
    per_sequence: bool = False  # whether it had one entry a sequence, beside longer streams
    frontend: str | None = None  # JSON: how recordings become these features, or words these symbols
    splice_left: int = 0  # neighbouring frames that the network sees beside each
    splice_right: int = 0
    subsample: int = 1  # the network sees every so many frames
    backward: bool = False  # whether each sentence is read from its last token to its first

    @property
    def input_width(self) -> int:
        return self.width * (self.splice_left + 1 + self.splice_right)

    @property
    def symbolic(self) -> bool:
        return self.counts is not None

    @property
    def symbols(self) -> list[str]:
        """The vocabulary or, without one, the ids as text."""
        return self.vocabulary or list(map(str, range(self.width)))

    @cached_property
    def units(self) -> Units:
        """The units of a text, which also name its unknown word."""
        return Units(self.frontend)

    @cached_property
    def transcript_units(self) -> Units:
        return saved_units(self.frontend, self.vocabulary or ())

    @cached_property
    def text_vocabulary(self) -> Vocabulary:
        return Vocabulary(self.vocabulary or (), self.units.unknown)

    @property
    def splice_offsets(self) -> range:
        return range(-self.splice_left, self.splice_right + 1)

    def spliced_frames(self, centres: NDArray[Any], lengths: NDArray[Any] | int) -> NDArray[Any]:
        """[n, spliced]: the frames seen around each centre. A sequence's edge frames repeat, as in Kaldi."""
        frames = centres[:, None] + np.arange(-self.splice_left, self.splice_right + 1)
        return np.asarray(np.minimum(np.maximum(frames, 0), np.asarray(lengths)[..., None] - 1))

    def spliced(self, values: NDArray[Any], centres: NDArray[Any]) -> NDArray[Any]:
        """The network's input at each centre. `values` has their neighbours, as far as the sequence does."""
        if self.input_width == self.width:  # symbols too, which have no columns
            return values.take(centres, axis=0)
        rows = self.spliced_frames(centres, len(values))
        return values.take(rows, axis=0).reshape(len(centres), self.input_width)

    def normalized(self, values: NDArray[Any]) -> NDArray[Any]:
        if self.shift is None or self.scale is None:
            return values
        return np.asarray((values - self.shift) / self.scale, values.dtype)

    def in_user_units(self, values: NDArray[Any]) -> NDArray[Any]:
        return values if self.shift is None or self.scale is None else values * self.scale + self.shift


Schema: TypeAlias = Mapping[str, StreamSpec]


class Weighted(NamedTuple):
    corpus: Corpus
    weight: float = 1.0


def _relative_weights(parts: Sequence[Weighted]) -> list[float]:
    """Scale the weights so that the lightest is 1, and whatever was seen counts at least once."""
    lightest = min(part.weight for part in parts)
    return [min(part.weight / lightest, _GREATEST_RATIO) for part in parts]


def _weighted_counts(parts: Sequence[Weighted], counts: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    """The sum of each corpus's counts of the same symbols."""
    scaled = [weight * each for weight, each in zip(_relative_weights(parts), counts, strict=True)]
    return np.asarray(np.rint(np.sum(scaled, axis=0)), np.int64)


def _content(stream: Stream) -> str:
    if stream.width is None:
        return "integers without a vocabulary" if stream.vocabulary is None else "symbols"
    return f"{stream.width} columns of numbers"


def _check_alike(first: Corpus, other: Corpus, index: int) -> None:
    """`other` is that entry of `data.train`. A text has the stream `oov` only if words were replaced."""

    def unlike(ours: str, theirs: str) -> InputError:
        return InputError(f"data.train.0 has {ours}, but data.train.{index} has {theirs}; prepare them alike")

    ours, theirs = ([name for name in corpus.streams if name != "oov"] for corpus in (first, other))
    if ours != theirs:
        raise unlike(f"the streams {', '.join(ours)}", ", ".join(theirs))
    for name in ours:
        one, two = first.streams[name], other.streams[name]
        if _content(one) != _content(two):
            raise unlike(f"{_content(one)} in '{name}'", _content(two))
        if one.vocabulary and two.vocabulary:
            units, others = (saved_units(each.frontend, each.vocabulary or ()) for each in (one, two))
            if not units.splits_like(others):
                raise unlike(f"the units {units.kind} in '{name}'", f"other units ({others.kind})")
            if units.text != others.text:
                raise unlike(f"the cleaning ({units.text})", f"another ({others.text})")


def _all_words(parts: Sequence[Weighted], unknown: str) -> Vocabulary:
    """The first corpus's words, in their order, then the others'. Each one's unknown word is `unknown`."""
    words: dict[str, None] = {}
    for corpus, _ in parts:
        tokens = corpus.streams[TOKENS]
        own = Vocabulary(tokens.vocabulary or (), Units(tokens.frontend).unknown)
        own.words[own.unknown] = unknown
        words |= dict.fromkeys(own.words)
    return Vocabulary(words, unknown)


def word_counts(parts: Sequence[Weighted], vocabulary: Vocabulary) -> NDArray[np.int64]:
    """Count the words in proportion to how often an epoch has each as its target."""
    return _weighted_counts(parts, [TextExamples(corpus, vocabulary).counts() for corpus, _ in parts])


def choose_words(parts: Sequence[Weighted], rule: VocabularyRule, kept: Sequence[str] = ()) -> Vocabulary:
    """Return `kept`, then the rule's other words. Weights count for their rank, but not for `min_count`."""
    words = _all_words(parts, rule.unknown)
    counts = [TextExamples(corpus, words).counts() for corpus, _ in parts]
    if rule.file:
        chosen = Units(parts[0].corpus.streams[TOKENS].frontend).clean_list(read_symbols(rule.file))
        used = np.flatnonzero(np.sum(counts, axis=0))
        used = np.setdiff1d(used, [words.end, words.unknown])
        if len(used) and not np.isin(words.ids([*kept, *chosen]), used).any():
            raise InputError(
                f"{rule.file} lists none of the text's words (it starts with {chosen[0]!r}); "
                "give one word a line, spelled as in the text"
            )
    else:
        ranking = np.where(np.sum(counts, axis=0) >= rule.min_count, _weighted_counts(parts, counts), 0)
        chosen = replace(rule, size=None).choose(words.words, ranking).words
    return Vocabulary(list(dict.fromkeys([*kept, *chosen]))[: rule.size], rule.unknown)


def training_mask(masks: Mapping[str, NDArray[Any]]) -> NDArray[np.bool_] | None:
    """The frames that make gradient: those of `train` or, without it, those in neither other mask."""
    if "train" in masks:
        return masks["train"].astype(bool)
    others = [masks[name].astype(bool) for name in MASKS if name in masks]
    return ~np.logical_or.reduce(others) if others else None


def _training_blocks(corpus: Corpus, stream: Stream) -> Iterator[tuple[NDArray[Any], NDArray[np.intp]]]:
    """Each block of a stream, and the indices of its training frames."""
    masks = {name: corpus.streams[name] for name in MASKS if name in corpus.streams}
    finest = max([stream, *masks.values()], key=lambda each: each.frames)
    trained = None
    if finest is not stream and stream.is_per_sequence:  # its entry counts if any frame does
        trained, start = np.zeros(corpus.sequences, bool), 0
        for block, kept in _training_blocks(corpus, finest):
            trained[np.searchsorted(finest.offsets, start + kept, side="right") - 1] = True
            start += len(block)
    start = 0
    for block in stream.blocks():
        frames, found = np.arange(start, start + len(block)), {}
        for name, mask in masks.items():
            if np.array_equal(mask.offsets, stream.offsets):
                found[name] = mask.take(frames).reshape(len(block), -1)[:, 0]
            elif mask.is_per_sequence:
                sequences = np.searchsorted(stream.offsets, frames, side="right") - 1
                found[name] = mask.take(sequences).reshape(len(block), -1)[:, 0]
        keep = training_mask(found) if trained is None else trained[frames]
        yield block, np.arange(len(block)) if keep is None else np.flatnonzero(keep)
        start += len(block)


def _symbol_counts(corpus: Corpus, stream: Stream) -> NDArray[np.int64] | None:
    """Count the training frames of each of the corpus's ids. Return None if the integers are not ids."""
    counts = np.zeros(len(stream.vocabulary or [0]), np.int64)
    for block, training in _training_blocks(corpus, stream):
        if block.min() < -1 or block.max() >= max(_MAX_CLASSES, len(counts)):
            return None
        counts = np.pad(counts, (0, max(0, int(block.max()) + 1 - len(counts))))
        ids = block[training]
        np.add.at(counts, ids[ids >= 0], 1)
    return counts


def _symbols(parts: Sequence[Weighted], name: str) -> StreamSpec | None:
    """List the first corpus's symbols, then the others'. Ids without a vocabulary stand for themselves."""
    ids: dict[str, int] = {}
    found = []
    for corpus, _ in parts:
        stream = corpus.streams[name]
        if (counts := _symbol_counts(corpus, stream)) is None:
            return None
        own = [ids.setdefault(word, len(ids)) for word in stream.vocabulary or ()]
        found.append((np.array(own) if own else np.arange(len(counts)), counts))
    width = max(int(places.max()) + 1 for places, _ in found)
    spread = np.zeros((len(parts), width), np.int64)
    for row, (places, counts) in zip(spread, found, strict=True):
        row[places] = counts
    return StreamSpec(width, list(ids) or None, _weighted_counts(parts, list(spread)))


def _weighted_blocks(
    parts: Sequence[Weighted], name: str
) -> Iterator[tuple[NDArray[Any], NDArray[np.intp], float]]:
    """Every corpus's `_training_blocks`, in the first one's order of columns, with its weight."""
    columns = parts[0].corpus.streams[name].columns
    for (corpus, _), weight in zip(parts, _relative_weights(parts), strict=True):
        stream = corpus.streams[name]
        reordered = match_columns(stream.columns, columns) is Match.REORDERED
        for block, training in _training_blocks(corpus, stream):
            yield block[:, column_order(stream.columns, columns)] if reordered else block, training, weight


def _numbers(parts: Sequence[Weighted], name: str, normalization: Normalization) -> StreamSpec:
    stream = parts[0].corpus.streams[name]
    width, missing = stream.width or 1, False
    count, mean, squares = np.zeros((3, width))
    low, high = np.full(width, np.inf), np.full(width, -np.inf)
    for block, training, weight in _weighted_blocks(parts, name):
        missing |= bool(np.isnan(block).any())
        values = block[training].reshape(-1, width).astype(np.float64)
        known = np.isfinite(values)
        low = np.minimum(low, values.min(0, initial=np.inf, where=known))
        high = np.maximum(high, values.max(0, initial=-np.inf, where=known))
        # Each block's own mean is taken off first, so that a large offset costs no precision.
        more = weight * known.sum(0)
        own_mean = values.sum(0, where=known) / np.maximum(known.sum(0), 1)
        step, share = own_mean - mean, more / np.maximum(count + more, 1)
        squares += weight * np.square(values - own_mean).sum(0, where=known) + step * step * count * share
        count, mean = count + more, mean + step * share
    low, high = np.where(count > 0, [low, high], 0)
    span = np.where(high > low, high - low, 1)
    shift, scale = {
        "none": (None, None),
        "min-max": ((low + high) / 2, np.where(high > low, span / 2, 1)),
        "mean-variance": (mean, np.where(high > low, np.sqrt(squares / np.maximum(count, 1)), 1)),
    }[normalization]
    return StreamSpec(width, columns=stream.columns, shift=shift, scale=scale, span=span, missing=missing)


def learn_schema(parts: Sequence[Weighted], normalize: Normalization | Mapping[str, Normalization]) -> Schema:
    """Describe the training data, in one pass over it. Counts and moments go by the corpora's weights."""
    corpora, schema = [part.corpus for part in parts], {}
    corpus = corpora[0]
    for index, other in enumerate(corpora[1:], 1):
        _check_alike(corpus, other, index)
    has_longer = any(stream.frames > each.sequences for each in corpora for stream in each.streams.values())
    for name, stream in corpus.streams.items():
        if name == TOKENS:
            vocabulary = _all_words(parts, Units(stream.frontend).unknown)
            counts = word_counts(parts, vocabulary)
            schema[name] = StreamSpec(len(vocabulary), vocabulary.words, counts, frontend=stream.frontend)
        elif name == NEXT and TOKENS in corpus.streams:
            raise InputError(f"{corpus.path}: beside 'tokens', no stream may be called '{NEXT}'; rename it")
        elif name not in (*MASKS, "oov"):
            chosen = normalize if isinstance(normalize, str) else normalize.get(name, "none")
            symbols = _symbols(parts, name) if stream.width is None else None
            per_sequence = has_longer and all(each.streams[name].is_per_sequence for each in corpora)
            spec = symbols or _numbers(parts, name, chosen)
            schema[name] = replace(spec, per_sequence=per_sequence, frontend=stream.frontend)
    real = [name for name, spec in schema.items() if not spec.symbolic]
    for name in () if isinstance(normalize, str) else normalize:
        if name not in real:
            raise InputError(
                f"data.normalize: there is no real-valued stream '{name}'; {suggest(name, real)}"
            )
    return schema


class Match(Enum):
    SAME = auto()  # or one side has no names
    REORDERED = auto()
    RENAMED = auto()  # some names differ, and those that both have are in the same places
    MIXED_UP = auto()  # neither names nor places can be trusted


def match_columns(given: MaybeStrings, trained: MaybeStrings) -> Match:
    if not given or not trained:
        return Match.SAME
    ours, theirs = list(map(plain, trained)), list(map(plain, given))
    if ours == theirs:
        return Match.SAME
    if sorted(ours) == sorted(theirs) and len(set(ours)) == len(ours):
        return Match.REORDERED
    shared = set(ours) & set(theirs)
    moved = any(one != other and {one, other} & shared for one, other in zip(ours, theirs, strict=False))
    return Match.MIXED_UP if moved or len(ours) != len(theirs) else Match.RENAMED


def column_order(given: MaybeStrings, trained: MaybeStrings) -> list[int]:
    """Where each of the model's columns is, among reordered ones."""
    places = {plain(name): place for place, name in enumerate(given or ())}
    return [places[plain(name)] for name in trained or ()]


def differences(given: MaybeStrings, trained: MaybeStrings) -> str:
    pairs = enumerate(zip(given or (), trained or (), strict=False), 1)
    found = [
        f"column {place} is '{name}', where the model has '{expected}'"
        for place, (name, expected) in pairs
        if plain(name) != plain(expected)
    ]
    return first_few(found, 3)
