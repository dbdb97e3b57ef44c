"""The base of all settings, and those that both a layer and a whole run may have."""

from types import NoneType
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.fields import FieldInfo
from pydantic_core import PydanticCustomError

from nnlm.errors import suggest


def _refuse_booleans(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number (found {str(value).lower()})")
    return value


_NUMBER = BeforeValidator(_refuse_booleans)
Count = Annotated[int, Field(ge=1, lt=2**31), _NUMBER]
Natural = Annotated[int, Field(ge=0, lt=2**31), _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
Fraction = Annotated[float, Field(ge=0, lt=1), _NUMBER]


def _is_section(field: FieldInfo) -> bool:
    """Whether it has keys of its own, and null does not switch it off."""
    return isinstance(field.default, Settings) and NoneType not in get_args(field.annotation)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        valid = [field.alias or name for name, field in cls.model_fields.items()]
        for key in data:
            if key not in valid:
                context = {"key": str(key), "hint": suggest(str(key), valid)}
                raise PydanticCustomError("unknown_key", "unknown key; {hint}", context)
        # An empty section, as in `vocabulary:` or `--set data.vocabulary=null`, has its defaults.
        sections = [name for name, field in cls.model_fields.items() if _is_section(field)]
        return {key: value for key, value in data.items() if value is not None or key not in sections}

    def plain(self) -> dict[str, Any]:
        """As YAML or JSON would hold it."""
        return self.model_dump(mode="json", by_alias=True)


class Clipping(Settings):
    type: Literal["norm", "value", "none"] = "norm"
    threshold: Positive = 1.0
    scope: Literal["global", "tensor"] = "global"


class UpdateOverrides(Settings):
    """How a layer's parameters are updated, where that differs from the block or run around it."""

    learning_rate_scale: NonNegative | None = None
    momentum: Fraction | None = None
    weight_decay: NonNegative | None = None
    clip: Clipping | None = None
    frozen: bool | None = None

    def overrides(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in UpdateOverrides.model_fields}
        return {name: value for name, value in values.items() if value is not None}

    def within(self, outer: "UpdateOverrides") -> Self:
        return self.model_copy(update=outer.overrides() | self.overrides())
