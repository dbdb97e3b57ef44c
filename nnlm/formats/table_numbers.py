"""Numbers as spreadsheets spell them: with either decimal mark, and with thousands grouped or not."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

MISSING = frozenset(["", "na", "nan", "n/a", "#n/a"])
NOT_A_NUMBER = math.inf  # no cell may be infinite, so this can stand for a bad one


def _spelling(decimal: str, grouping: str) -> re.Pattern[str]:
    """Its groups are the sign, the whole part, the fraction and the exponent."""
    mark = f"[{grouping}'\u2019 \u00a0\u2009\u202f]"  # also apostrophes, and spaces of any width
    thousands = rf"[1-9]\d{{0,2}}(?:{mark}\d{{3}})+"  # 1,234,567
    lakhs = rf"[1-9]\d?(?:,\d\d)+{mark}\d{{3}}"  # 12,34,567, as in India
    has_a_digit = rf"(?=[{decimal}]?\d)"
    return re.compile(rf"([-+]?){has_a_digit}(\d*|{thousands}|{lakhs})(?:[{decimal}](\d*))?([eE][-+]?\d+)?")


_SPELLINGS = {".": _spelling(".", ","), ",": _spelling(",", ".")}


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def is_number(cell: str) -> bool:
    return any(math.isfinite(read_number(cell, decimal)) for decimal in _SPELLINGS)


def read_number(cell: str, decimal: str) -> float:
    """NaN if the cell is empty, and NOT_A_NUMBER if it is not a number with this decimal mark."""
    match = _SPELLINGS[decimal].fullmatch(cell.strip().replace("\N{MINUS SIGN}", "-"))
    if not match:
        return math.nan if is_missing(cell) else NOT_A_NUMBER
    sign, whole, fraction, exponent = match.groups("")
    digits = whole if whole.isdigit() else re.sub(r"\D", "", whole)
    return float(f"{sign}{digits}.{fraction}{exponent}")


def read_numbers(cells: Sequence[str], decimal: str) -> NDArray[np.float64]:
    """`read_number` of each cell, several times faster where they are plain."""
    joined = "\0".join(cells)
    float_would_misread = "_" in joined or (decimal == "," and "." in joined)
    if not float_would_misread:
        with suppress(ValueError):
            return np.array([float(cell or "nan") for cell in joined.replace(decimal, ".").split("\0")])
    return np.array([read_number(cell, decimal) for cell in cells])


def possible_decimals(cell: str) -> str:
    """The marks under which a cell with a point or comma is a number: both for 1.234, one for 1.23."""
    if "." not in cell and "," not in cell:
        return ""
    return "".join(decimal for decimal in _SPELLINGS if math.isfinite(read_number(cell, decimal)))
