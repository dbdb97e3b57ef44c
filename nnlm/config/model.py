"""The `model` section: lists of layers, and named blocks of them."""

from typing import Annotated, Any, Literal, TypeAlias, final

from pydantic import BeforeValidator, Field, StrictFloat

from nnlm.layers.attention import Attention, Pointer
from nnlm.layers.base import Entry, Name
from nnlm.layers.ctc import Ctc
from nnlm.layers.embedding import Embedding
from nnlm.layers.fsmn import Dfsmn, Fofe, Fsmn, Memory
from nnlm.layers.glue import Add, Dropout, Multiply, Norm, SpecAugment
from nnlm.layers.linear import Linear
from nnlm.layers.recurrent import Gru, Lstm, Rnn
from nnlm.layers.regression import Regression
from nnlm.layers.softmax import MaxPool, Nce, Softmax
from nnlm.settings import Count, Natural, Settings

LayerType: TypeAlias = (
    Add
    | Attention
    | Ctc
    | Dfsmn
    | Dropout
    | Embedding
    | Fofe
    | Fsmn
    | Gru
    | Linear
    | Lstm
    | MaxPool
    | Memory
    | Multiply
    | Nce
    | Norm
    | Pointer
    | Regression
    | Rnn
    | Softmax
    | SpecAugment
)


@final
class BlockUse(Entry):
    type: Literal["block"] = Field(default="block", exclude=True)
    block: str
    repeat: Count = 1

    def default_name(self) -> str:
        return self.block


def _mark_block(entry: Any) -> Any:
    return {"type": "block"} | entry if isinstance(entry, dict) and "block" in entry else entry


Entries: TypeAlias = Annotated[
    list[Annotated[LayerType | BlockUse, Field(discriminator="type"), BeforeValidator(_mark_block)]],
    Field(min_length=1),
]


Frame: TypeAlias = Annotated[list[StrictFloat], Field(min_length=1)]


@final
class ModelSettings(Settings):
    blocks: dict[Name, Entries] = {}
    layers: Entries
    initial: dict[str, StrictFloat | Frame | Annotated[list[Frame], Field(min_length=1)] | str] = {}
    warmup: Natural = 0
