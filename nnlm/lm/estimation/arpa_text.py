"""Writing an estimated model as an ARPA file, with its lines spelled on several threads."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from nnlm.compiler.library import bind, helper
from nnlm.lm.estimation.kneser_ney import KneserNey
from nnlm.lm.estimation.sorting import Rows
from nnlm.progress import ProgressBar

Array = Any

_TAB, _NEWLINE, _MINUS, _POINT, _ZERO = b"\t\n-.0"
_DECIMALS = 6  # those of `kernels.COST_UNITS`
_NUMBER_BYTES = len("-99.000000\t")
_MOST_THREADS = 8  # that spell lines; the file takes them no faster


@helper
def _spell_cost(cost: int, out: Array, at: int) -> int:
    if not cost:
        out[at] = _ZERO
        return at + 1
    out[at] = _MINUS
    point = at + (2 if cost < 10 ** (_DECIMALS + 1) else 3)
    for place in range(point + _DECIMALS, point, -1):
        out[place] = _ZERO + cost % 10
        cost //= 10
    out[point] = _POINT
    for place in range(point - 1, at, -1):
        out[place] = _ZERO + cost % 10
        cost //= 10
    return point + _DECIMALS + 1


def _spell_lines(
    rows: Array, backoffs: Array, letters: Array, starts: Array, out: Array, used: Array
) -> None:
    """Each word's letters end with a space."""
    order, at = rows.shape[1] - 1, 0
    for row in range(len(rows)):
        at = _spell_cost(rows[row, order], out, at)
        out[at] = _TAB
        at += 1
        for column in range(order - 1, -1, -1):
            for letter in range(starts[rows[row, column]], starts[rows[row, column] + 1]):
                out[at] = letters[letter]
                at += 1
        if len(backoffs):
            out[at - 1] = _TAB
            at = _spell_cost(backoffs[row], out, at) + 1
        out[at - 1] = _NEWLINE
    used[0] = at


def write_model(
    model: KneserNey, words: Sequence[str], comment: str, file: IO[bytes], pool: Executor, threads: int
) -> None:
    spelled = [word.encode() + b" " for word in model.in_own_order(words)]
    letters, lengths = np.frombuffer(b"".join(spelled), np.uint8), np.array(list(map(len, spelled)))
    starts = np.append(0, lengths.cumsum())

    def spell(rows: Rows, backoffs: Rows) -> NDArray[np.uint8]:
        room = lengths.take(rows[:, :-1]).sum() + 2 * _NUMBER_BYTES * len(rows)
        out, used = np.empty(room, np.uint8), np.zeros(1, np.int64)
        bind(__name__, _spell_lines.__name__, rows, backoffs, letters, starts, out, used)()
        return out[: used[0]]

    sizes = "".join(f"ngram {order}={size}\n" for order, size in enumerate(model.sizes, 1))
    file.write(f"{comment}\\data\\\n{sizes}".encode())
    pending: deque[Future[NDArray[np.uint8]]] = deque()
    total = sum(model.sizes)
    with ProgressBar(total=total, unit=" n-grams", unit_scale=True, leave=False, disable=None) as bar:
        for order in range(1, model.order + 1):
            file.write(f"\n\\{order}-grams:\n".encode())
            for rows, backoffs in model.blocks(order):
                pending.append(pool.submit(spell, rows, backoffs))
                if len(pending) > 2 * min(threads, _MOST_THREADS):
                    file.write(pending.popleft().result().data)
                bar.update(len(rows))
            while pending:
                file.write(pending.popleft().result().data)
    file.write(b"\n\\end\\\n")
