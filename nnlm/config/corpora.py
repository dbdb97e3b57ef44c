"""The forms of `data.train` and `data.valid`: one path, or several."""

from pathlib import Path
from typing import Annotated, Any, TypeAlias, final

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag

from nnlm.layers.base import Name
from nnlm.settings import Positive, Settings


@final
class TrainingCorpus(Settings):
    path: Path
    weight: Annotated[Positive, Field(le=10_000)] = 1.0  # how many times an epoch sees it


def _one_or(several: type, expected: str) -> Discriminator:
    """So that a mistake is explained for the form that was meant."""

    def form(value: Any) -> str | None:
        if isinstance(value, several):
            return "(several)"
        return "(one)" if isinstance(value, str | Path) else None

    return Discriminator(form, custom_error_type="form", custom_error_message=f"should be {expected}")


def _as_mapping(entry: Any) -> Any:
    return {"path": entry} if isinstance(entry, str | Path) else entry


def _plain_if_alone(train: Path | list[TrainingCorpus]) -> Path | list[TrainingCorpus]:
    return train[0].path if isinstance(train, list) and [each.weight for each in train] == [1] else train


def _not_empty(several: Any) -> Any:
    if not several:
        raise ValueError("is empty; give at least one path")
    return several


_One: TypeAlias = Annotated[Path, Tag("(one)")]
_Entry: TypeAlias = Annotated[TrainingCorpus, BeforeValidator(_as_mapping)]

TrainingData: TypeAlias = Annotated[
    _One | Annotated[list[_Entry], AfterValidator(_not_empty), Tag("(several)")],
    _one_or(list, "a path, or a list of paths or of {path, weight}"),
    AfterValidator(_plain_if_alone),
]
ValidationData: TypeAlias = Annotated[
    _One | Annotated[dict[Name, Path], AfterValidator(_not_empty), Tag("(several)")],
    _one_or(dict, "a path, or a mapping of names to paths"),
]
