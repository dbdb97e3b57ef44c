"""How transcripts become a CTC model's symbols."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import final

from nnlm.data.text.units import SPACE, UNSPACED, Units, UnitSettings, tags_among
from nnlm.data.text.vocabulary import read_symbols
from nnlm.errors import InputError
from nnlm.formats.text import UNKNOWN, each_line, split_words

BLANKS = ("<blank>", "<blk>", "<pad>", "[pad]", "<eps>")  # as recognizers spell it, the likeliest first

log = logging.getLogger("nnlm")


@final
@dataclass(frozen=True)
class TranscriptUnits:
    units: Units
    listed: Sequence[str] | None = None  # the only symbols, in the order of their ids, without the blank
    whole: frozenset[str] = frozenset()  # words such as [noise] that are not split

    @classmethod
    def chosen(cls, settings: UnitSettings, symbols: Path | None) -> "TranscriptUnits":
        """For a new corpus. A list of `symbols` fixes the ids; without one, a SentencePiece model does."""
        listed = read_recognizer_symbols(symbols) if symbols else None
        units = settings.for_list(listed, symbols).learn([], [])
        listed = listed or units.inventory()
        if listed is None:
            return cls(units)
        return cls(units, _without_blank(listed, symbols or settings.model), tags_among(listed))

    @classmethod
    def trained(cls, frontend: str | None, symbols: Sequence[str]) -> "TranscriptUnits":
        """For a model's references. Symbols that it lacks stay as they are, and count as errors."""
        units = saved_units(frontend, symbols)
        if units.kind == "chars" and SPACE not in symbols:  # it can never write one
            units = Units.of(UNSPACED)
        return cls(units, whole=tags_among(symbols))

    @cached_property
    def unknown(self) -> str | None:
        """The listed symbol that stands for all others."""
        return next((symbol for symbol in self.listed or () if symbol.lower() in (UNKNOWN, "[unk]")), None)

    def encode(self, words: Sequence[str]) -> Sequence[str]:
        return self.units.encode(words, self.whole)


def read_recognizer_symbols(path: Path) -> list[str]:
    """If nothing else separates words, a list's only line of spaces is a symbol too."""
    symbols = read_symbols(path)
    if not path.is_file() or SPACE in symbols or any(symbol[0] in "|\u2581" for symbol in symbols):
        return symbols
    rows = [split_words(line) for line in each_line(path) if line]
    if rows.count([]) == 1 and max(map(len, rows)) == 1:  # a table's space has an id beside it
        symbols.insert(rows.index([]), SPACE)
    return symbols


def saved_units(frontend: str | None, symbols: Sequence[str]) -> Units:
    """Transcripts that were saved without their units are characters if one symbol is a space."""
    return Units.of("chars") if not frontend and SPACE in symbols else Units(frontend)


def _without_blank(listed: Sequence[str], source: Path | None) -> list[str]:
    """A CTC output's column 0 is the blank, so a list that starts with its own keeps its ids as columns."""
    spellings = [symbol.lower() for symbol in listed]
    blanks = [spellings.index(blank) for blank in BLANKS if blank in spellings]
    if not blanks:
        log.warning("%s lists no blank, so a model's column 0 is the blank, and id N is column N+1", source)
        return list(listed)
    blank = blanks[0]
    if len(listed) == 1:
        raise InputError(f"{source} lists only the blank; give all the symbols, one a line")
    if blank:
        log.warning(
            "%s has %s at id %d, but a model's column 0 is the blank; a lower id N is column N+1",
            source,
            listed[blank],
            blank,
        )
    return [*listed[:blank], *listed[blank + 1 :]]
