"""The requests of the jobs that train a model, or describe a config or a run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, Literal, TypeAlias, final

from nnlm.requests.base import Name, Names, Request, required, setting
from nnlm.requests.shared import DeviceOptions

ConfigSource: TypeAlias = Name | Mapping[str, Any]
KeyValues: TypeAlias = Sequence[str] | Mapping[str, object]  # "training.epochs=3", or {"training.epochs": 3}


def _key_values() -> KeyValues:
    return setting((), "Change one key of the config.", "KEY=VALUE", flag="--set")


@final
class TrainRequest(DeviceOptions):
    """Train a model. The same command again resumes.

    Examples:
      nnlm train config.yaml --output exp/wide --set model.layers.1.size=1024
      mpiexec -n 4 nnlm train config.yaml
    """

    config: ConfigSource = required(metavar="CONFIG")
    settings: KeyValues = _key_values()
    _: KW_ONLY
    output: Name | None = setting(None, "The run folder, in place of the config's.", "DIR", short="-o")
    # Python may give a function such as `print`, which gets the table before training starts.
    profile: bool | Callable[[str], object] = setting(
        False, "First print a step's time, by layer and by operation."
    )


@final
class InfoRequest(Request):
    """Describe a config, a corpus, a checkpoint, a run folder or an n-gram model, or compare several runs.

    Examples:
      nnlm info config.yaml --json
      nnlm info exp/*
    """

    path: ConfigSource | Sequence[Name] = required(metavar="PATH...")
    settings: KeyValues = _key_values()


@final
class PlotRequest(Request):
    """Draw the validation figure and the training loss of runs, finished or not.

    Given reports of `nnlm detect --json` instead, it draws their misses against their false alarms.

    Examples:
      nnlm plot exp/fsmn exp/lstm --by time -o curves.png
      nnlm plot small.json large.json -o misses.png
    """

    runs: Names = required(metavar="RUN...")
    _: KW_ONLY
    output: Name | None = setting(None, "The image: .png, .svg, .pdf and so on.", short="-o")
    by: Literal["epoch", "time", "step"] = setting("epoch", "The x axis.")
    metric: str | None = setting(None, "A field of metrics.jsonl, for the validation figure.", "NAME")


@final
class SchemaRequest(Request):
    """Print the config's JSON Schema, with which an editor completes and checks keys.

    Example:
      nnlm schema > nnlm.schema.json
    """
