"""The whole config, and its `data` and `training` sections."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias, final

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from nnlm.backend.device import Precision
from nnlm.config.model import ModelSettings
from nnlm.data.augment.settings import Augment
from nnlm.data.corpus.schema import Normalization
from nnlm.data.text.cleaning import TextSettings
from nnlm.data.text.units import AS_IT_IS, UnitSettings
from nnlm.data.text.vocabulary import VocabularyRule
from nnlm.formats.text import UNKNOWN
from nnlm.layers.base import Identifier
from nnlm.settings import Clipping, Count, Fraction, Natural, NonNegative, Positive, Settings

FEWEST_STEPS = 100  # a shorter run is a trial, which need not learn


@final
class TrainingCorpus(Settings):
    path: Path
    weight: Annotated[Positive, Field(le=10_000)] = 1.0  # how many times an epoch sees it


def _one_or(several: type, expected: str) -> Discriminator:
    """Tell one path from several, so that a mistake is explained for the form that was meant."""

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
    _One | Annotated[dict[Identifier, Path], AfterValidator(_not_empty), Tag("(several)")],
    _one_or(dict, "a path, or a mapping of names to paths"),
]


def _default_type(name: str) -> BeforeValidator:
    """`type` may be left out, or stand alone: `schedule: cosine`."""

    def complete(value: Any) -> Any:
        if isinstance(value, str):
            return {"type": value}
        return {"type": name} | value if isinstance(value, dict) else value

    return BeforeValidator(complete)


@final
class Sgd(Settings):
    type: Literal["sgd"] = "sgd"
    learning_rate: NonNegative = 0.4
    momentum: Fraction = 0.0
    weight_decay: NonNegative = 0.0


class Adaptive(Settings):
    learning_rate: NonNegative = 3e-3
    betas: tuple[Fraction, Fraction] = (0.9, 0.99)
    epsilon: Positive = 1e-8
    weight_decay: NonNegative = 0.1

    @property
    def momentum(self) -> float:
        return self.betas[0]


@final
class AdamW(Adaptive):
    type: Literal["adamw"] = "adamw"


@final
class Muon(Adaptive):
    """Orthogonalized momentum for the hidden layers' matrices, and AdamW for all else."""

    type: Literal["muon"] = "muon"
    matrix_momentum: Fraction = 0.9
    iterations: Annotated[Count, Field(le=20)] = 4


@final
class Rprop(Settings):
    """`learning_rate` is each weight's first step."""

    type: Literal["rprop"] = "rprop"
    learning_rate: Positive = 0.01
    increase: Annotated[float, Field(gt=1)] = 1.2
    decrease: Annotated[float, Field(gt=0, lt=1)] = 0.5
    min_step: Positive = 1e-6
    max_step: Positive = 50.0
    momentum: ClassVar[float] = 0.0
    weight_decay: ClassVar[float] = 0.0


@final
class Constant(Settings):
    type: Literal["constant"] = "constant"
    warmup_steps: Natural = 0


@final
class Decay(Settings):
    """Warm up, stay flat, and fall to `final_scale` of the rate over the last `decay_fraction` of the run."""

    type: Literal["linear", "cosine"] = "linear"
    warmup_steps: Natural | None = None  # by default 100, or a tenth of a shorter run
    decay_fraction: Annotated[float, Field(gt=0, le=1)] = 0.6
    final_scale: Fraction = 0.0


@final
class Newbob(Settings):
    type: Literal["newbob"] = "newbob"
    warmup_steps: Natural = 0
    min_improvement: Fraction = 0.005  # of the validation figure, in one epoch
    halvings: Count = 6


OptimizerSettings: TypeAlias = Annotated[
    Sgd | AdamW | Muon | Rprop, Field(discriminator="type"), _default_type("adamw")
]
ScheduleSettings: TypeAlias = Annotated[
    Constant | Decay | Newbob, Field(discriminator="type"), _default_type("linear")
]


@final
class TrainingSettings(Settings):
    mode: Literal["unordered", "streamed"] = "unordered"
    reset: Literal["epoch", "never"] = "epoch"
    random_offset: bool = False
    reset_share: Fraction = 0.0  # of the sequence starts, at which a streamed lane jumps and is reset
    batch_size: Count = 32
    batch_frames: Count | None = None  # the most in a batch of whole sequences, holes included
    chunk_size: Count | None = 32  # None for whole sequences
    accumulate: Count | Literal["epoch"] = 1
    gradient: Literal["bptt", "rtrl"] = "bptt"
    error_clip: Positive | None = None
    precision: Precision = "float32"
    hole_value: Annotated[float, Field(ge=-1e38, le=1e38)] = 0.0
    epochs: Count = 10
    max_steps: Count | None = None
    patience: Count | None = None
    recoveries: Annotated[Natural, Field(le=20)] = 3  # from divergence or collapse
    check_learning: bool = True
    checkpoint_every: Count | None = 1000
    validate_every: Count | None = None
    validate_epochs: Count = 1
    log_every: Count = 200
    tensorboard: bool = False
    seed: Natural = 0
    optimizer: OptimizerSettings = AdamW()
    clip: Annotated[Clipping | None, _default_type("norm")] = Clipping()
    schedule: ScheduleSettings = Decay()

    def chunks_a_step(self, chunks_in_epoch: int) -> int:
        return chunks_in_epoch if self.accumulate == "epoch" else self.accumulate

    @model_validator(mode="after")
    def _check_mode(self) -> Self:
        if self.mode != "streamed" and (self.reset == "never" or self.random_offset):
            raise ValueError("'reset' and 'random_offset' apply only with mode: streamed")
        if self.reset_share and (self.mode != "streamed" or self.reset == "never"):
            raise ValueError("'reset_share' applies only with mode: streamed, and not with reset: never")
        if self.error_clip and self.gradient == "rtrl":
            raise ValueError(
                "'error_clip' bounds errors passed back through time, and rtrl passes none; use 'clip'"
            )
        if self.batch_frames and self.gradient == "rtrl":
            raise ValueError("'batch_frames' applies only with gradient: bptt")
        return self


@final
class VocabularySettings(Settings):
    """Which words of a training text are kept."""

    size: Count | None = None
    min_count: Count = 1
    file: Path | None = None
    unknown: str = UNKNOWN  # the word that stands for all others
    extend: bool = False  # whether they are added to those of init_from

    @property
    def chooses_words(self) -> bool:
        return self.extend or self.size is not None or self.min_count > 1 or self.file is not None

    def rule(self) -> VocabularyRule:
        return VocabularyRule(self.size, self.min_count, self.file, self.unknown)


@final
class Splice(Settings):
    left: Annotated[Natural, Field(le=1000)] = 0
    right: Annotated[Natural, Field(le=1000)] = 0


@final
class DataSettings(Settings):
    train: TrainingData
    valid: ValidationData | None = None
    test: Path | None = None
    text: TextSettings = AS_IT_IS
    vocabulary: VocabularySettings = VocabularySettings()
    splice: Splice = Splice()
    subsample: Count = 1
    units: Annotated[UnitSettings, _default_type("words")] = UnitSettings()
    normalize: Normalization | dict[str, Normalization] = "none"
    reverse: bool = False  # a backward language model
    augment: Augment | None = None

    @property
    def is_mixture(self) -> bool:
        return isinstance(self.train, list)

    @property
    def training(self) -> dict[str, TrainingCorpus]:
        """The training corpora by their keys: `train`, or `train.0` and so on."""
        if isinstance(self.train, list):
            return {f"train.{index}": each for index, each in enumerate(self.train)}
        return {"train": TrainingCorpus(path=self.train)}

    @property
    def validation(self) -> dict[str, Path]:
        """The validation sets by their keys: `valid`, or `valid.NAME`. The first steers the run."""
        if isinstance(self.valid, dict):
            return {f"valid.{name}": path for name, path in self.valid.items()}
        return {"valid": self.valid} if self.valid else {}

    @property
    def validated_key(self) -> str:
        """The key of the first validation set, or else of the corpus whose mask may stand in for one."""
        return next(iter(self.validation or self.training))

    @property
    def paths(self) -> dict[str, Path]:
        """The paths of all corpora and texts by their keys, the first training corpus first."""
        training = {key: each.path for key, each in self.training.items()}
        return training | self.validation | ({"test": self.test} if self.test else {})


@final
class Config(Settings):
    model: ModelSettings
    data: DataSettings
    training: TrainingSettings = TrainingSettings()
    init_from: Path | None = None
    output: Path
