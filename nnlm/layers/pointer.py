"""A trained pointer, which lets a language model repeat recent words."""

from typing import Literal, final

from nnlm.layers.attention import Heads, Reach
from nnlm.layers.base import Entry, reads_from
from nnlm.layers.glue import Multiply
from nnlm.layers.linear import Dense
from nnlm.settings import NonNegative


@final
class Pointer(Entry):
    """Finds the earlier frames that are like this one, and gives the vectors of the words that followed them.

    Added to the input of a tied output layer, that raises those words' scores.
    """

    type: Literal["pointer"] = "pointer"
    order: Reach
    words: str  # the layer that has each frame's own word vector
    init_std: NonNegative = 0.03

    def expand(self) -> list[Entry]:
        # Queries and keys share a projection: a key in the history gets no gradient of its own.
        compared = reads_from("match", "match@-1", self.words)
        return [
            Dense(name="match", init_std=self.init_std),
            Heads(name="heads", heads=1, order=self.order, far_sighted=True, **compared),
            Dense(name="gate", activation="sigmoid", init_std=self.init_std, **reads_from("input")),
            Multiply(name="gated", **reads_from("heads", "gate")),
        ]
