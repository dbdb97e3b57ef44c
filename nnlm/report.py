"""What a job returns."""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Report(dict[str, Any], ABC):
    """Its attributes are typed. It is also the dictionary that the command prints with --json."""

    def __post_init__(self) -> None:
        self.update(self.plain())

    def plain(self) -> dict[str, Any]:
        """The keys and values of that dictionary."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: str(value) if isinstance(value, Path) else value for name, value in values.items()}

    @abstractmethod
    def summary(self) -> str:
        """The text that the command prints without --json."""


def table_lines(rows: Sequence[Sequence[str]], numbers: Container[int] = ()) -> list[str]:
    """Align rows of cells. The columns whose indexes are in `numbers` are aligned on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = ([(c.rjust if i in numbers else c.ljust)(widths[i]) for i, c in enumerate(row)] for row in rows)
    return ["  ".join(cells).rstrip() for cells in aligned]
