"""Matching a stream's columns to a model's by name, as `prepare table` matches one file's to another's."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import TypeAlias

from nnlm.formats.table_layout import plain

Names: TypeAlias = Sequence[str] | None


class Match(Enum):
    SAME = auto()  # or one side has no names
    REORDERED = auto()
    RENAMED = auto()  # some names differ, and those that both have are in the same places
    MIXED_UP = auto()  # neither names nor places can be trusted


def match_columns(given: Names, trained: Names) -> Match:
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


def column_order(given: Names, trained: Names) -> list[int]:
    """Where each of the model's columns is, among reordered ones."""
    places = {plain(name): place for place, name in enumerate(given or ())}
    return [places[plain(name)] for name in trained or ()]


def differences(given: Names, trained: Names) -> str:
    pairs = enumerate(zip(given or (), trained or (), strict=False), 1)
    found = [
        f"column {place} is '{name}', where the model has '{expected}'"
        for place, (name, expected) in pairs
        if plain(name) != plain(expected)
    ]
    return "; ".join(found[:3]) + (f"; and {len(found) - 3} more" if len(found) > 3 else "")
