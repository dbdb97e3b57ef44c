"""A cache for searches in context: what a recording has said, it is likelier to say again."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TypeAlias, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.text.units import UNSPACED, Units
from nnlm.formats.text import UNSPACED_SCRIPT
from nnlm.lm.base import LanguageModel, Tree

_RETURNS = 1e-3  # about how often a word or pair that was seen comes back

# The symbols and pairs of neighbours in the recording's earlier sentences, and this one's last symbol.
_State: TypeAlias = tuple[frozenset[str | tuple[str, str]], str | None]


@final
class RecordingCache(LanguageModel):
    """A score is the log of how much likelier the cache makes a symbol of `model`, so it is never negative.

    Rare symbols gain most, also those that the model lacks.
    """

    def __init__(self, model: LanguageModel) -> None:
        self._model, self.name, self.units, self.symbols = model, "the cache", model.units, model.symbols
        if self.units.kind == "chars" and UNSPACED_SCRIPT.search("".join(self.symbols)):
            self.units = Units.of(UNSPACED, unknown=self.units.unknown)  # there, spaces are optional

    @property
    def cleans(self) -> bool:
        return self._model.cleans

    def clean(self, words: Sequence[str]) -> Sequence[str]:
        return self._model.clean(words)

    def start(self) -> _State:
        return frozenset(), None

    def score(self, tree: Tree, keep: Sequence[int] = ()) -> tuple[HostArray, list[_State]]:
        states, hits = list(tree.roots), []
        for parent, symbol in zip(tree.parents, tree.labels, strict=True):
            seen, last = states[parent]
            hits.append(symbol in seen and 1 + ((last, symbol) in seen))
            states.append((seen, symbol))
        gains = np.log1p(_RETURNS * np.array(hits) / self._model.frequencies(tree.labels))
        return gains, [states[node] for node in keep]

    def after(self, states: Sequence[_State], sentences: Sequence[Sequence[str]]) -> list[_State]:
        spelled = (self.spell_sentence(words)[:-1] for words in sentences)
        return [
            (seen.union(each, pairwise(each)), None) for (seen, _), each in zip(states, spelled, strict=True)
        ]
