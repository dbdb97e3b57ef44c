"""The config's `data.augment`."""

from pathlib import Path
from typing import Annotated, Any, Self, TypeAlias, final

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from nnlm.settings import NonNegative, Positive, Settings


def _as_range(value: Any) -> Any:
    if isinstance(value, bool) or (isinstance(value, list | tuple) and len(value) != 2):
        raise ValueError(f"should be a range, [lowest, highest], or one number (found {value!r:.60})")
    return value if isinstance(value, list | tuple) else (value, value)


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"should have its lower end first: [{bounds[1]:g}, {bounds[0]:g}]")
    return bounds


_RANGE, _RISING = BeforeValidator(_as_range), AfterValidator(_rising)
_Speed: TypeAlias = Annotated[Positive, Field(ge=0.5, le=2)]
_Decibels: TypeAlias = Annotated[float, Field(ge=-100, le=100)]
_Seconds: TypeAlias = Annotated[Positive, Field(ge=0.01, le=4)]
_Probability: TypeAlias = Annotated[NonNegative, Field(le=1)]


@final
class Noise(Settings):
    path: Path  # a folder of recordings
    snr: Annotated[tuple[_Decibels, _Decibels], _RANGE, _RISING] = (0.0, 20.0)
    probability: _Probability = 0.8


@final
class Reverb(Settings):
    path: Path | None = None  # a folder of impulse responses; without it they are made up
    rt60: Annotated[tuple[_Seconds, _Seconds], _RANGE, _RISING] = (0.2, 0.8)  # of those made up
    probability: _Probability = 0.5

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if self.path and self.rt60 != Reverb.model_fields["rt60"].default:
            raise ValueError("'rt60' is for made-up rooms, and 'path' gives recorded ones; leave one out")
        return self


@final
class Augment(Settings):
    speed: Annotated[tuple[_Speed, _Speed], _RANGE, _RISING] = (1.0, 1.0)
    reverb: Reverb | None = None
    noise: Noise | None = None
    gain: Annotated[tuple[_Decibels, _Decibels], _RANGE, _RISING] = (0.0, 0.0)

    @property
    def folders(self) -> dict[str, Path]:
        """By their effects' keys."""
        effects = {"reverb": self.reverb, "noise": self.noise}
        return {key: effect.path for key, effect in effects.items() if effect and effect.path}
