"""The requests of the jobs that train a model, or describe a config or a run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal, TypeAlias, final

from nnlm.errors import InputError
from nnlm.requests.base import Choice, File, Name, Names, Option, Request, Switch
from nnlm.requests.shared import DeviceOptions

ConfigSource: TypeAlias = Name | Mapping[str, Any]
KeyValues: TypeAlias = Sequence[str] | Mapping[str, object]  # "training.epochs=3", or {"training.epochs": 3}

_Settings = Annotated[
    KeyValues, Option("Change one key of the config.", "KEY=VALUE", flags=["--set"], many=True, mapping=True)
]


@final
@dataclass(frozen=True)
class TrainRequest(DeviceOptions):
    """Train a model. The same command again resumes.

    Examples:
      nnlm train config.yaml --output exp/wide --set model.layers.1.size=1024
      mpiexec -n 4 nnlm train config.yaml
    """

    config: Annotated[ConfigSource, File(metavar="CONFIG", mapping=True)]
    settings: _Settings = ()
    _: KW_ONLY
    output: Annotated[
        Name | None, File("The run folder, in place of the config's.", "DIR", flags=["-o", "--output"])
    ] = None
    # Python may give a function such as `print`, which gets the table before training starts.
    profile: Annotated[
        bool | Callable[[str], object],
        Switch("First print a step's time, by layer and by operation.", objects=True),
    ] = False


@final
@dataclass(frozen=True)
class InfoRequest(Request):
    """Describe a config, a corpus, a checkpoint or a run folder.

    Example:
      nnlm info config.yaml --json
    """

    path: Annotated[ConfigSource, File(metavar="PATH", mapping=True)]
    settings: _Settings = ()


@final
@dataclass(frozen=True)
class PlotRequest(Request):
    """Draw the validation figure and the training loss of runs, finished or not.

    Given reports of `nnlm detect --json` instead, it draws their misses against their false alarms.

    Examples:
      nnlm plot exp/fsmn exp/lstm --by time -o curves.png
      nnlm plot small.json large.json -o misses.png
    """

    runs: Annotated[Names, File(metavar="RUN...", many=True)]
    _: KW_ONLY
    output: Annotated[
        Name | None, File("The image: .png, .svg, .pdf and so on.", flags=["-o", "--output"])
    ] = None
    by: Annotated[Literal["epoch", "time", "step"], Choice("The x axis.", of=("epoch", "time", "step"))] = (
        "epoch"
    )
    metric: Annotated[str | None, Option("A field of metrics.jsonl, for the validation figure.", "NAME")] = (
        None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.runs:
            raise InputError("there is nothing to plot; give at least one run")


@final
@dataclass(frozen=True)
class SchemaRequest(Request):
    """Print the config's JSON Schema, with which an editor completes and checks keys.

    Example:
      nnlm schema > nnlm.schema.json
    """
