"""Cutting a flat vector into the runs that one thread, or one CUDA block, takes at a time."""

from collections.abc import Iterable

_PIECE = 8192


def cut(places: Iterable[slice]) -> list[tuple[int, int, int]]:
    """Rows as in `Piece`, whose parameter is the number of the place."""
    return [
        (start, min(start + _PIECE, place.stop), index)
        for index, place in enumerate(places)
        for start in range(place.start, place.stop, _PIECE)
    ]
