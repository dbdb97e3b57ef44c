"""The config's `data.augment`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias, final, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from nnlm.settings import NonNegative, Positive, Settings


def _as_range(value: Any) -> Any:
    if isinstance(value, bool) or (isinstance(value, list | tuple) and len(value) != 2):
        raise ValueError(f"should be a range, [lowest, highest], or one number (found {value!r:.60})")
    return value if isinstance(value, list | tuple) else (value, value)


def _some_names(value: Any) -> Any:
    if not (value and isinstance(value, list | tuple)):
        raise ValueError(f"should be a list of one or more names, in brackets (found {value!r:.60})")
    return value


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"should have its lower end first: [{bounds[1]:g}, {bounds[0]:g}]")
    return bounds


_RANGE, _RISING = BeforeValidator(_as_range), AfterValidator(_rising)
_Speed: TypeAlias = Annotated[Positive, Field(ge=0.5, le=2)]
_Decibels: TypeAlias = Annotated[float, Field(ge=-100, le=100)]
_Seconds: TypeAlias = Annotated[Positive, Field(ge=0.01, le=4)]
_Probability: TypeAlias = Annotated[NonNegative, Field(le=1)]
_Drop: TypeAlias = Annotated[NonNegative, Field(le=40)]  # decibels
_Rate: TypeAlias = Annotated[Positive, Field(ge=2000, le=192_000)]
_LowEdge: TypeAlias = Annotated[Positive, Field(ge=20, le=1000)]
_HighEdge: TypeAlias = Annotated[Positive, Field(ge=1500, le=4000)]
_Kilobits: TypeAlias = Annotated[Positive, Field(ge=6, le=128)]
_Margin: TypeAlias = Annotated[NonNegative, Field(le=10)]  # seconds
_SOME = BeforeValidator(_some_names)

CodecName: TypeAlias = Literal["opus", "mp3", "aac"]
ToneKind: TypeAlias = Literal["call", "dtmf", "beep", "sweep", "siren", "hum", "melody", "noise"]


@final
class Placement(Settings):
    longest: Annotated[Positive, Field(le=10)] = 3.0  # seconds, of a clip that is placed
    before: Annotated[tuple[_Margin, _Margin], _RANGE, _RISING] = (0.0, 1.5)
    after: Annotated[tuple[_Margin, _Margin], _RANGE, _RISING] = (0.3, 0.8)
    speech: _Probability = 0.5  # that a side has other speech, and not a pause


class Effect(Settings):
    probability: _Probability = 0.2


@final
class Reverb(Effect):
    path: Path | None = None  # a folder of impulse responses; without it they are made up
    rt60: Annotated[tuple[_Seconds, _Seconds], _RANGE, _RISING] = (0.2, 0.8)  # of those made up
    probability: _Probability = 0.5

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if self.path and self.rt60 != Reverb.model_fields["rt60"].default:
            raise ValueError("'rt60' is for made-up rooms, and 'path' gives recorded ones; leave one out")
        return self


@final
class Noise(Effect):
    path: Path  # a folder of recordings
    snr: Annotated[tuple[_Decibels, _Decibels], _RANGE, _RISING] = (0.0, 20.0)
    probability: _Probability = 0.8


class Background(Effect):
    snr: Annotated[tuple[_Decibels, _Decibels], _RANGE, _RISING] = (0.0, 20.0)
    alone: _Probability = 0.5  # that it sounds only in the pauses, as loud as the speech


@final
class Music(Background):
    path: Path  # a folder of recordings


@final
class Tones(Background):
    kinds: Annotated[tuple[ToneKind, ...], _SOME] = get_args(ToneKind)


@final
class Equalizer(Effect):
    decibels: _Drop = 8.0  # the most by which a band is raised or lowered
    probability: _Probability = 0.5


@final
class PeakClipping(Effect):
    decibels: Annotated[tuple[_Drop, _Drop], _RANGE, _RISING] = (0.0, 12.0)  # below the peak
    probability: _Probability = 0.1


@final
class Resample(Effect):
    rate: Annotated[tuple[_Rate, _Rate], _RANGE, _RISING] = (6000.0, 14000.0)
    probability: _Probability = 0.1


@final
class Telephone(Effect):
    band: _Probability = 0.7  # that the band is cut to the edges below, and not only to 4 kHz
    low: Annotated[tuple[_LowEdge, _LowEdge], _RANGE, _RISING] = (150.0, 400.0)
    high: Annotated[tuple[_HighEdge, _HighEdge], _RANGE, _RISING] = (3000.0, 3800.0)


@final
class Codec(Effect):
    names: Annotated[tuple[CodecName, ...], _SOME] = get_args(CodecName)
    kbps: Annotated[tuple[_Kilobits, _Kilobits], _RANGE, _RISING] = (8.0, 32.0)


@final
class Augment(Settings):
    """The effects apply in this order."""

    speed: Annotated[tuple[_Speed, _Speed], _RANGE, _RISING] = (1.0, 1.0)
    placement: Placement | None = None
    reverb: Reverb | None = None
    noise: Noise | None = None
    music: Music | None = None
    tones: Tones | None = None
    equalizer: Equalizer | None = None
    gain: Annotated[tuple[_Decibels, _Decibels], _RANGE, _RISING] = (0.0, 0.0)
    clipping: PeakClipping | None = None
    resample: Resample | None = None
    telephone: Telephone | None = None
    codec: Codec | None = None

    @property
    def folders(self) -> dict[str, Path]:
        """By their effects' keys."""
        effects = {"reverb": self.reverb, "noise": self.noise, "music": self.music}
        return {key: effect.path for key, effect in effects.items() if effect and effect.path}
