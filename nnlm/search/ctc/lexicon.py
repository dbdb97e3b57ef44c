"""The words that the search expects, as a tree of their spellings."""

from collections.abc import Mapping, Sequence
from typing import final

import numpy as np

from nnlm.compiler.library import bind
from nnlm.search.ctc import kernels


@final
class Lexicon:
    """It guesses a word's cost before the word ends. If it `is_closed`, no other word may be spelled."""

    def __init__(
        self, words: Sequence[str], costs: Sequence[float], boosts: Mapping[str, float], is_closed: bool
    ) -> None:
        self.words, self.is_closed = words, is_closed
        spellings = [word.encode() for word in words]
        ends = np.cumsum([0, *map(len, spellings)])
        values = np.column_stack([costs, [boosts.get(word, 0.0) for word in words]]).astype(np.float64)
        tree, outlook = np.full((ends[-1] + 1, 4), -1, np.int32), np.zeros((ends[-1] + 1, 2), np.float32)
        text, used = np.frombuffer(b"".join(spellings), np.uint8), np.ones(1, np.int64)
        bind(kernels.__name__, "build_tree", text, ends, values, tree, outlook, used)()
        self.tree, self.outlook = tree[: used[0]].copy(), outlook[: used[0]].copy()
