"""The `model` section: lists of layers, and named blocks of them."""

from typing import Annotated, Any, Literal, TypeAlias, final

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, SerializeAsAny, StrictFloat

from nnlm.layers.base import Block, Entry, Identifier
from nnlm.layers.registry import layer_type
from nnlm.settings import Natural, Settings


@final
class BlockUse(Block):
    type: Literal["block"] = Field(default="block", exclude=True)
    block: str

    def default_name(self) -> str:
        return self.block


@final
class _Typed(BaseModel, defer_build=True):
    """An entry's `type` alone, so that a mistake in it is blamed on that key."""

    type: Annotated[str, AfterValidator(lambda name: layer_type(name) and name)]


def _as_its_type(entry: Any) -> Any:
    if isinstance(entry, Entry):
        return entry
    if isinstance(entry, dict) and "block" in entry:
        entry = {"type": "block"} | entry
    return layer_type(_Typed.model_validate(entry).type).model_validate(entry)


Entries: TypeAlias = Annotated[
    list[Annotated[Entry, BeforeValidator(_as_its_type), SerializeAsAny()]], Field(min_length=1)
]
Frame: TypeAlias = Annotated[list[StrictFloat], Field(min_length=1)]


@final
class ModelSettings(Settings):
    blocks: dict[Identifier, Entries] = {}
    layers: Entries
    initial: dict[str, StrictFloat | Frame | Annotated[list[Frame], Field(min_length=1)] | str] = {}
    warmup: Natural = 0
