"""Text to corpus. The text is read once, so it may be a pipe; its ids wait in a temporary file."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from nnlm.data.corpus.reader import Corpus, is_corpus
from nnlm.data.corpus.writer import CorpusWriter
from nnlm.data.text.cleaning import TextSettings, read_cleaned
from nnlm.data.text.units import AS_IT_IS, SPACE, Units, UnitSettings, tags_among
from nnlm.data.text.vocabulary import (
    Spacing,
    Vocabulary,
    VocabularyRule,
    own_unknown,
    read_symbols,
    refuse_character_list,
    refuse_piece_list,
)
from nnlm.errors import InputError, option
from nnlm.files import scratch_folder
from nnlm.formats.text import (
    BREAK_ID,
    END_ID,
    START_ID,
    STDIN,
    UNKNOWN,
    SentenceReader,
    WordNumbering,
    display_name,
)
from nnlm.outputs import check_hdf5_output, note_input
from nnlm.report import Report
from nnlm.requests.base import as_path, as_paths, takes
from nnlm.requests.preparing import PrepareTextRequest, TextRequest

SPOOL_BLOCK_BYTES = 1 << 20
_FEW_INNER_STARTS = 20  # which may be HTML

log = logging.getLogger("nnlm")


@dataclass(frozen=True)
class TextCorpusReport(Report):
    output: Path
    sentences: int
    words: int  # without the `</s>` of each sentence
    vocabulary_size: int
    oov: int  # the words, or smaller units, that became the unknown word
    units: int | None = None  # the characters or pieces that the words were split into
    unknown: str = UNKNOWN

    def summary(self) -> str:
        split, kind = (f" in {self.units:,} units", "units") if self.units else ("", "words")
        return (
            f"{self.output}: {self.sentences:,} sentences, {self.words:,} words{split}, "
            f"{self.vocabulary_size:,} symbols, "
            f"{self.oov:,} {kind} ({self.oov / (self.units or self.words):.2%}) replaced by {self.unknown}"
        )


@takes(PrepareTextRequest)
def prepare_text(request: PrepareTextRequest) -> TextCorpusReport:
    """Build a corpus from text files, or from `lines`, which may be any iterable of strings."""
    inputs, rule, units, text = text_rules(request)
    return write_text_corpus(inputs, Path(request.output), rule, {}, units, True, text, request.threads)


def text_rules(
    request: TextRequest,
) -> tuple[Sequence[Path | SentenceReader], VocabularyRule, UnitSettings, TextSettings]:
    pieces = request.trained_pieces
    size = None if pieces else request.vocab_size
    rule = VocabularyRule(size, request.min_count, as_path(request.vocab), request.unk)
    units = UnitSettings(type=request.unit_name, size=pieces, model=as_path(request.sentencepiece))
    inputs = as_paths(request.inputs) if request.lines is None else [SentenceReader(request.lines)]
    return inputs, rule, units, _text_settings(request)


def _text_settings(request: TextRequest) -> TextSettings:
    given = {name: getattr(request, name) for name in TextSettings.model_fields}
    try:
        return TextSettings.model_validate(given)
    except ValidationError as invalid:
        raise InputError(f"{option('language')}: {invalid.errors()[0]['ctx']['error']}") from None


@contextmanager
def open_data(
    inputs: Sequence[Path | SentenceReader],
    units: Units | UnitSettings,
    rule: VocabularyRule | None = None,
    text: TextSettings = AS_IT_IS,
    threads: int | None = None,
) -> Iterator[Corpus]:
    """Open a corpus, or prepare texts as a temporary one. A `rule` says that they are for training."""
    if corpora := [each for each in inputs if isinstance(each, Path) and is_corpus(each)]:
        if len(inputs) > 1:
            raise InputError(
                f"{corpora[0]} is a corpus, which can't be joined with other data; give it alone"
            )
        with Corpus(corpora[0]) as corpus:
            yield corpus
        return
    with scratch_folder() as folder:
        write_text_corpus(
            inputs, folder / "text.h5", rule or VocabularyRule(), {}, units, rule is not None, text, threads
        )
        with Corpus(folder / "text.h5") as corpus:
            yield corpus


def write_text_corpus(
    inputs: Sequence[Path | SentenceReader],
    output: Path,
    rule: VocabularyRule = VocabularyRule(),  # noqa: B008 (it is frozen)
    attributes: Mapping[str, str] = {},
    units: Units | UnitSettings | None = None,
    for_training: bool = True,
    text: TextSettings = AS_IT_IS,
    threads: int | None = None,
) -> TextCorpusReport:
    """Write the sentences of `inputs` as the stream `tokens`, and mark replaced words in `oov`.

    A text `for_training` is refused if it does not suit its units, and may name its own unknown word.
    `Units` bring their own cleaning, and `text` gives it for units that are still to be learned.
    """
    if not inputs:
        raise InputError("there is no text to prepare; give at least one file")
    check_paths([each for each in (*inputs, rule.file) if isinstance(each, Path)], output)
    listed = read_symbols(rule.file) if rule.file else None
    source = ", ".join(map(display_name, inputs))
    with CorpusWriter(output, attributes) as writer:
        spool = writer.new_spool()
        known = units if isinstance(units, Units) else Units.of("words", unknown=rule.unknown).cleaning(text)
        words, counts = _spool_ids(inputs, spool, known, threads)
        sentences, counts[BREAK_ID] = int(counts[BREAK_ID]), 0
        markers, word_count, blocks = counts[START_ID] + counts[END_ID], int(counts.sum()), _read_spool(spool)
        spacing = Spacing.of(zip(words, counts.tolist(), strict=True), sentences)
        if not isinstance(units, Units):  # otherwise they are a model's, as is the unknown word
            settings = (units or UnitSettings()).for_list(listed, rule.file)
            unknown = rule.unknown
            if unknown == UNKNOWN and for_training:
                unknown = own_unknown(dict(zip(words, counts.tolist(), strict=True)), listed or ())
                if unknown != UNKNOWN:
                    log.info("%s: the unknown word is %s", source, unknown)
            units = settings.learn(words, counts.tolist(), unknown).cleaning(text)
            units = units.keeping_whole(tags_among(listed or ()).intersection(compress(words, counts)))
        if listed and units.kind == "words" and for_training:
            refuse_piece_list(str(rule.file), listed, words)
        listed = listed and units.clean_list(listed)
        if for_training:
            spacing.check(source, units)
        if counts[START_ID] > _FEW_INNER_STARTS + word_count / 100 and for_training:
            raise InputError(
                f"{source} has {counts[START_ID]:,} <s> inside its lines; give one sentence a line"
            )
        if units.kind != "words":
            words, counts, blocks = _split(units, words, counts, sentences, blocks)
            if spacing.has_words:
                writer.attributes["words"] = str(word_count)
        vocabulary = _choose(replace(rule, unknown=units.unknown), listed, units, words, counts)
        final_ids = vocabulary.ids(words)
        oov = int(counts[final_ids < 0].sum())
        if listed and oov and not counts[~np.isin(final_ids, [-1, vocabulary.end, vocabulary.unknown])].any():
            raise InputError(
                f"{rule.file} lists none of the text's words (it starts with {listed[0]!r}); "
                "give one word a line, spelled as in the text, "
                f"or {option('units', 'chars')} for a list of characters"
            )
        if markers:
            log.warning("%d <s> or </s> stand inside lines; give one sentence a line", markers)
        if listed and units.kind == "words" and for_training:
            refuse_character_list(str(rule.file), listed, zip(words, counts.tolist(), strict=True))
        _write_streams(blocks, writer, vocabulary, units, final_ids, mark_oov=oov > 0)
    split = None if units.kind == "words" else int(counts.sum())
    return TextCorpusReport(output, sentences, word_count, len(vocabulary), oov, split, units.unknown)


def _choose(
    rule: VocabularyRule, listed: list[str] | None, units: Units, words: list[str], counts: NDArray[np.int64]
) -> Vocabulary:
    if pieces := units.inventory():
        if rule != VocabularyRule(unknown=rule.unknown):
            raise InputError("a SentencePiece model sets the vocabulary; give no size, count or list with it")
        cased = [piece for piece in pieces if piece.lower() != piece.upper() and not tags_among([piece])]
        if units.cleans and 10 * sum(units.clean_symbol(piece) != [piece] for piece in cased) > 9 * len(
            cased
        ):
            raise InputError(
                f"the text is cleaned to {units.text.case} case, but the SentencePiece model's pieces are in "
                f"the other; change {option('case')}, or data.text.case in a config"
            )
        return Vocabulary(pieces, rule.unknown)
    return Vocabulary(listed, rule.unknown) if listed else rule.choose(words, counts)


def check_paths(inputs: Sequence[Path], output: Path) -> None:
    """Refuse now what would otherwise fail only after the earlier files have been read."""
    check_hdf5_output(output)
    check_inputs(inputs)


def check_inputs(inputs: Sequence[Path]) -> None:
    for path in inputs:
        if str(path) == STDIN:
            continue
        if not path.exists():
            raise InputError(f"{path} does not exist; check the path")
        if path.is_dir():
            raise InputError(f"{path} is a folder; name the text files in it, as in {path}/*.txt")
        note_input(path)


def _spool_ids(
    inputs: Sequence[Path | SentenceReader], spool: IO[bytes], units: Units, threads: int | None
) -> tuple[list[str], NDArray[np.int64]]:
    """Write provisional ids. Return the word and the count of each."""
    numbering = WordNumbering()
    counts = np.zeros(BREAK_ID + 1, np.int64)
    for path in inputs:
        sentences_before = counts[BREAK_ID]
        for ids in numbering.number(read_cleaned(path, units.text, units.unknown, threads)):
            if ids.max(initial=0) >= len(counts):
                counts = np.pad(counts, (0, int(ids.max())))
            np.add.at(counts, ids, 1)
            spool.write(ids.tobytes())
        if counts[BREAK_ID] == sentences_before:
            after = " after cleaning" * units.cleans
            raise InputError(
                f"{display_name(path)} is empty: it has no words{after}; give one sentence a line"
            )
    words = numbering.words()
    return words, counts[: len(words)]


def _read_spool(spool: IO[bytes]) -> Iterator[NDArray[np.int32]]:
    spool.seek(0)
    while block := spool.read(SPOOL_BLOCK_BYTES):
        yield np.frombuffer(block, np.int32)


def _split(
    units: Units,
    words: list[str],
    counts: NDArray[np.int64],
    sentences: int,
    blocks: Iterable[NDArray[np.int32]],
) -> tuple[list[str], NDArray[np.int64], Iterator[NDArray[np.int32]]]:
    """The same three things, in smaller units. The reserved ids keep their meaning."""
    numbers = {word: index for index, word in enumerate(words[: BREAK_ID + 1])}
    parts = [[numbers.setdefault(symbol, len(numbers)) for symbol in units.split(word)] for word in words]
    parts[BREAK_ID] = [BREAK_ID]
    lengths, flat = np.array(list(map(len, parts))), np.concatenate(parts).astype(np.int32)
    symbol_counts = np.bincount(flat, np.repeat(counts, lengths), len(numbers)).astype(np.int64)
    leading = units.kind == "chars"  # whether a sentence's first word loses its first symbol, the space
    if leading:
        symbol_counts[numbers[SPACE]] -= sentences

    def expanded() -> Iterator[NDArray[np.int32]]:
        before, ends = BREAK_ID, np.cumsum(lengths)
        for ids in blocks:
            taken = lengths[ids] - leading * (np.append(before, ids[:-1]) == BREAK_ID)
            yield flat[np.repeat(ends[ids] - np.cumsum(taken), taken) + np.arange(taken.sum())]
            before = ids[-1]

    return list(numbers), symbol_counts, expanded()


def _write_streams(
    blocks: Iterable[NDArray[np.int32]],
    writer: CorpusWriter,
    vocabulary: Vocabulary,
    units: Units,
    final_ids: NDArray[np.int32],
    mark_oov: bool,
) -> None:
    tokens = writer.add_stream("tokens", np.int32, vocabulary=vocabulary.words, frontend=units.frontend)
    oov = writer.add_stream("oov", np.uint8) if mark_oov else None
    for provisional in blocks:
        breaks = np.flatnonzero(provisional == BREAK_ID)
        ends = breaks - np.arange(len(breaks))
        ids = final_ids[np.delete(provisional, breaks)]
        tokens.append(np.where(ids < 0, vocabulary.unknown, ids), ends)
        if oov:
            oov.append((ids < 0).view(np.uint8), ends)
