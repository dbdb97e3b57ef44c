"""The symbols that words are split into: none, characters, or SentencePiece's pieces."""

import base64
import io
import json
import logging
from collections.abc import Container, Iterable, Iterator, Sequence, Set
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Final, Literal, Self, TypeAlias, final, get_args

from pydantic import model_validator

from nnlm.data.text.cleaning import TextSettings, clean_text, speller
from nnlm.errors import InputError, import_extra
from nnlm.files import scratch_folder
from nnlm.formats.protobuf import fields, sized_field
from nnlm.formats.text import END, START, UNKNOWN
from nnlm.outputs import note_input
from nnlm.settings import Count, Settings

SPACE = "<space>"  # between words, when the symbols are characters
UNSPACED: Final = "unspaced-chars"  # characters without it, as Chinese is written
WORD_START = "\u2581"  # SentencePiece's mark
_MARKERS = frozenset((UNKNOWN, START, END))
_SENTENCES_AT_ONCE = 2000
AS_IT_IS = TextSettings.model_construct()
_DAMAGED = "the text's units or its cleaning are damaged, or unknown to this nnlm; check the file"

UnitKind: TypeAlias = Literal["words", "chars", "unspaced-chars", "sentencepiece"]


# By the field numbers of sentencepiece_model.proto: the trainer's input, model_prefix and
# seed_sentencepieces_file, and the normalizer's and denormalizer's normalization_rule_tsv.
_PATHS = {2: (1, 2, 54), 3: (6,), 5: (6,)}

log = logging.getLogger("nnlm")


@final
class Units:
    """How words are cleaned and become symbols, and which one is unknown. Files keep this as `frontend`."""

    def __init__(self, frontend: str | None = None) -> None:
        self.frontend = frontend
        try:
            saved = json.loads(frontend or '{"units": "words"}')
            self.kind: UnitKind = {name: name for name in get_args(UnitKind)}[saved["units"]]
            self.model: str | None = saved["model"] if self.kind == "sentencepiece" else None  # in base64
            self.unknown: str = saved.get("unknown", UNKNOWN).strip()  # the word for all that a model lacks
            self._whole = _MARKERS.union([self.unknown], saved.get("tags", ()))
            self.text = TextSettings.model_validate(saved["text"]) if "text" in saved else AS_IT_IS
            self.cleans = "text" in saved and self.text.cleans
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InputError(_DAMAGED) from None

    @cached_property
    def _pieces(self) -> Any:
        """Loaded late, so that work on symbols alone does not need SentencePiece."""
        try:
            return _load(base64.b64decode(self.model or "")) if self.kind == "sentencepiece" else None
        except InputError:
            raise
        except (RuntimeError, TypeError, ValueError):
            raise InputError(_DAMAGED) from None

    @classmethod
    def of(cls, kind: UnitKind, model: bytes | None = None, unknown: str = UNKNOWN) -> "Units":
        saved: dict[str, str] = {"units": kind}
        if model:
            saved["model"] = base64.b64encode(model).decode()
        if unknown != UNKNOWN:
            saved["unknown"] = unknown
        return cls(None if saved == {"units": "words"} else json.dumps(saved))

    def cleaning(self, text: TextSettings) -> "Units":
        """The same units, of text that is cleaned in this way."""
        if not text.cleans and not self.cleans:
            return self
        saved = json.loads(self.frontend or '{"units": "words"}') | {"text": text.changes()}
        if not text.cleans:
            del saved["text"]
        return Units(None if saved == {"units": "words"} else json.dumps(saved))

    def keeping_whole(self, words: Set[str]) -> "Units":
        """The same units, in which each of these words is one symbol."""
        if self.kind not in ("chars", UNSPACED) or not (tags := words - self._whole - {SPACE}):
            return self
        return Units(json.dumps(json.loads(self.frontend or "{}") | {"tags": sorted(tags)}))

    def without_paths(self) -> "Units":
        """The same units, which do not say what their SentencePiece model was trained from."""
        if not self.model:
            return self
        try:
            model = base64.b64encode(_without_file_names(base64.b64decode(self.model))).decode()
        except (TypeError, ValueError):
            raise InputError(_DAMAGED) from None
        return Units(json.dumps(json.loads(self.frontend or "{}") | {"model": model}))

    def splits_like(self, other: "Units") -> bool:
        """Smaller units keep the unknown word whole, so for them its spelling matters."""
        alike = self.kind == other.kind and (
            self.model == other.model or self.without_paths().model == other.without_paths().model
        )
        return alike and (self.kind == "words" or self.unknown == other.unknown)

    def is_clean(self, sentences: Iterator[Sequence[str]]) -> bool:
        """Whether cleaning would neither change nor split any of these sentences of symbols."""
        while batch := list(map(self.words, islice(sentences, _SENTENCES_AT_ONCE))):
            paragraphs = "".join(f"{' '.join(words)}\n\n" for words in batch)
            cleaned = clean_text(paragraphs, self.text, self.unknown).split("\n")
            if list(filter(None, map(str.split, cleaned))) != list(filter(None, batch)):
                return False
        return True

    def inventory(self) -> list[str] | None:
        """All symbols, if they are known beforehand."""
        if self._pieces is None:
            return None
        return [self._pieces.id_to_piece(index) for index in range(self._pieces.get_piece_size())]

    def clean(self, words: Sequence[str]) -> Sequence[str]:
        """A sentence's words after cleaning, which may be more or fewer. It stays one sentence."""
        return speller(self.text, self.unknown).sentence(words) if self.cleans else words

    def clean_symbol(self, symbol: str) -> Sequence[str]:
        """What a symbol becomes. Of characters and pieces, only the case is changed."""
        if self.kind == "words":
            return self.clean([symbol])
        if not self.cleans or symbol in self._whole or tags_among([symbol]):
            return [symbol]
        return [speller(self.text, self.unknown).in_case(symbol)]

    def clean_list(self, listed: list[str]) -> list[str]:
        """A list of symbols as the cleaned text has them, and with their ids.

        An entry that becomes another entry, or not one symbol, stays unused. New symbols are appended.
        """
        if not self.cleans:
            return listed
        taken, kept, further = set(listed), [], list[str]()
        for entry in listed:
            cleaned = self.clean_symbol(entry)
            new = [symbol for symbol in dict.fromkeys(cleaned) if symbol not in taken]
            kept.append(new.pop() if new and len(cleaned) == 1 else entry)
            taken.update([kept[-1], *new])
            further += new
        return kept + further

    def split(self, word: str, whole: Container[str] | None = None) -> list[str]:
        """A clean word's symbols, as after another word. Markers and tags, or those in `whole`, are one."""
        whole = self._whole if whole is None else whole
        if self._pieces is not None:
            if word in whole:
                return [WORD_START, word]
            return list(self._pieces.encode(word, out_type=str)) or [self.unknown]
        if self.kind == "words":
            return [word]
        characters = [word] if word in whole else list(word)
        if self.kind == UNSPACED:  # without the ideographic space, too
            return [character for character in characters if not character.isspace()]
        return [SPACE, *characters]

    def encode(self, words: Sequence[str], whole: Container[str] | None = None) -> Sequence[str]:
        """The symbols of a sentence, which is cleaned first."""
        return self.symbols(self.clean(words) if self.cleans else words, whole)

    def symbols(self, words: Sequence[str], whole: Container[str] | None = None) -> Sequence[str]:
        """The symbols of a clean sentence."""
        if self.kind == "words":
            return words
        symbols = [symbol for word in words for symbol in self.split(word, whole)]
        return symbols[1:] if self.kind == "chars" else symbols

    def words(self, symbols: Iterable[str]) -> list[str]:
        """The words that the symbols spell."""
        if self.kind == "words":
            return list(symbols)
        return [word.decode(errors="replace") for word in b"".join(map(self._spelling, symbols)).split()]

    def decode(self, symbols: Iterable[str]) -> str:
        return " ".join(self.words(symbols))

    def _spelling(self, symbol: str) -> bytes:
        if self._pieces is not None:
            if self._pieces.is_byte(self._pieces.piece_to_id(symbol)):
                return bytes.fromhex(symbol[3:-1])  # <0xC3>
            symbol = symbol.replace(WORD_START, " ")
        elif symbol == SPACE:
            symbol = "" if self.kind == UNSPACED else " "
        elif self.kind == UNSPACED and len(symbol) > 1:  # a tag such as <unk> stays a word
            symbol = f" {symbol} "
        return symbol.encode(errors="replace")


def tags_among(symbols: Iterable[str]) -> frozenset[str]:
    """Those such as [noise] and <spk>."""
    return frozenset(each for each in symbols if len(each) > 2 and each[0] + each[-1] in ("<>", "[]"))


def _load(model: bytes) -> Any:
    return import_extra("sentencepiece", "subwords").SentencePieceProcessor(model_proto=model)


@final
class UnitSettings(Settings):
    """SentencePiece takes a trained `model`, or the `size` of one to train on the text."""

    type: UnitKind = "words"
    size: Count | None = None
    model: Path | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.size is not None) + (self.model is not None) != (self.type == "sentencepiece"):
            raise ValueError("'sentencepiece' takes either a size or a model, and other units take neither")
        return self

    def for_list(self, listed: Sequence[str] | None, path: Path | None) -> Self:
        """Characters go without spaces if the list of symbols has none."""
        if self.type != "chars" or listed is None or SPACE in listed:
            return self
        log.info("%s has no %s, so the units are %s: spaces are left out", path, SPACE, UNSPACED)
        return self.model_copy(update={"type": UNSPACED})

    def learn(self, words: Sequence[str], counts: Iterable[int], unknown: str = UNKNOWN) -> Units:
        if self.type != "sentencepiece":
            return Units.of(self.type, unknown=unknown)
        return Units.of(
            self.type, self._read() if self.model else self._train(words, counts, unknown), unknown
        )

    def _read(self) -> bytes:
        assert self.model
        note_input(self.model)
        try:
            model = self.model.read_bytes()
            if not model or not _load(model).get_piece_size():
                raise RuntimeError
        except (OSError, RuntimeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not one"
            raise InputError(f"cannot read the SentencePiece model {self.model}: {cause}") from None
        return model

    def _train(self, words: Sequence[str], counts: Iterable[int], unknown: str) -> bytes:
        """From the word counts, on one thread to be repeatable, and without changing any character."""
        markers = _MARKERS | {unknown}
        counted = zip(words, counts, strict=True)
        lines = (f"{word}\t{count}" for word, count in counted if count and word not in markers)
        model, trainer = io.BytesIO(), import_extra("sentencepiece", "subwords").SentencePieceTrainer
        with scratch_folder() as folder, (folder / "counts").open("w", encoding="utf-8") as file:
            print(*lines, sep="\n", file=file, flush=True)
            try:
                trainer.train(
                    input=[file.name],
                    input_format="tsv",
                    model_writer=model,
                    model_type="bpe",
                    vocab_size=self.size,
                    character_coverage=1.0,
                    normalization_rule_name="identity",
                    bos_id=-1,
                    unk_piece=unknown,
                    num_threads=1,
                    minloglevel=2,
                )
            except RuntimeError as error:
                cause = str(error).rpartition("] ")[2]
                raise InputError(
                    f"cannot make {self.size} SentencePiece units of this text: {cause}"
                ) from None
        return model.getvalue()


def _without_file_names(model: bytes) -> bytes:
    """Take out of a SentencePiece model the paths of the files that it was trained from.

    A damaged model is a ValueError. SentencePiece's own parser needs protobuf, which it does not install.
    """
    parts = []
    for number, whole, content in fields(model):
        if number in _PATHS:
            kept = b"".join(field for inner, field, _ in fields(content) if inner not in _PATHS[number])
            parts.append(sized_field(number, kept))
        else:
            parts.append(whole)
    return b"".join(parts)
