"""The symbols that words are split into: none, characters, or SentencePiece's pieces."""

import base64
import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, Self, final

from numpy.typing import NDArray
from pydantic import model_validator

from nnlm.errors import InputError, import_extra
from nnlm.files import scratch_folder
from nnlm.formats.text import END, START, UNKNOWN
from nnlm.outputs import note_input
from nnlm.settings import Count, Settings

SPACE = "<space>"  # between words, when the symbols are characters
_WORD_START = "\u2581"  # SentencePiece's mark


@final
class Units:
    """`frontend` is the JSON that a corpus and a checkpoint keep; None for words."""

    def __init__(self, frontend: str | None = None) -> None:
        self.frontend = frontend
        try:
            saved = json.loads(frontend or '{"units": "words"}')
            self.kind: str = {name: name for name in ("words", "chars", "sentencepiece")}[saved["units"]]
            self._pieces = _load(base64.b64decode(saved["model"])) if self.kind == "sentencepiece" else None
        except InputError:
            raise
        except (KeyError, RuntimeError, TypeError, ValueError):
            raise InputError(
                "the text's units are not characters or a SentencePiece model; check the file"
            ) from None

    def inventory(self) -> list[str] | None:
        """All symbols, if they are known beforehand."""
        if self._pieces is None:
            return None
        return [self._pieces.id_to_piece(index) for index in range(self._pieces.get_piece_size())]

    def split(self, word: str) -> list[str]:
        """A word's symbols, as they are after another word."""
        whole = word in (UNKNOWN, START, END)
        if self._pieces is not None:
            return (
                [_WORD_START, word] if whole else list(self._pieces.encode(word, out_type=str)) or [UNKNOWN]
            )
        return [SPACE, *([word] if whole else word)] if self.kind == "chars" else [word]

    def encode(self, words: Sequence[str]) -> Sequence[str]:
        if self.kind == "words":
            return words
        return [symbol for word in words for symbol in self.split(word)][self.kind == "chars" :]

    def decode(self, symbols: Iterable[str]) -> str:
        return b" ".join(b"".join(map(self._spelling, symbols)).split()).decode(errors="replace")

    def _spelling(self, symbol: str) -> bytes:
        if self._pieces is None:
            symbol = f" {symbol}" if self.kind == "words" else " " if symbol == SPACE else symbol
        elif self._pieces.is_byte(self._pieces.piece_to_id(symbol)):
            return bytes.fromhex(symbol[3:-1])  # <0xC3>
        else:
            symbol = symbol.replace(_WORD_START, " ")
        return symbol.encode(errors="replace")


def _load(model: bytes) -> Any:
    return import_extra("sentencepiece", "subwords").SentencePieceProcessor(model_proto=model)


@final
class UnitSettings(Settings):
    """SentencePiece takes a trained `model`, or the `size` of one to train on the text."""

    type: Literal["words", "chars", "sentencepiece"] = "words"
    size: Count | None = None
    model: Path | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.size is not None) + (self.model is not None) != (self.type == "sentencepiece"):
            raise ValueError("'sentencepiece' takes either a size or a model, and other units take neither")
        return self

    def learn(self, words: Sequence[str], counts: NDArray[Any]) -> Units:
        if self.type != "sentencepiece":
            return Units(json.dumps({"units": self.type}) if self.type == "chars" else None)
        model = self._read() if self.model else self._train(words, counts)
        return Units(json.dumps({"units": self.type, "model": base64.b64encode(model).decode()}))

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

    def _train(self, words: Sequence[str], counts: NDArray[Any]) -> bytes:
        """From the word counts, on one thread to be repeatable, and without changing any character."""
        counted = zip(words, counts.tolist(), strict=True)
        lines = (f"{word}\t{count}" for word, count in counted if count and word not in (UNKNOWN, START, END))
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
                    num_threads=1,
                    minloglevel=2,
                )
            except RuntimeError as error:
                cause = str(error).rpartition("] ")[2]
                raise InputError(
                    f"cannot make {self.size} SentencePiece units of this text: {cause}"
                ) from None
        return model.getvalue()


def spell(symbols: Iterable[str], characters: bool) -> list[str]:
    """The words that the symbols make."""
    if not characters:
        return list(symbols)
    return list(filter(None, "".join(" " if symbol == SPACE else symbol for symbol in symbols).split(" ")))
