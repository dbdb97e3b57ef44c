"""Groups of options that several requests inherit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from nnlm.requests.base import Choice, Count, File, Name, Number, Option, Request, Switch

if TYPE_CHECKING:
    from nnlm.api.opening import Data
    from nnlm.lm.ngram import Ngram


@dataclass(frozen=True, kw_only=True)
class DeviceOptions(Request):
    """For a job that is not a method of a `Model`, which has its device already."""

    device: Annotated[str, Option("Where to compute; auto prefers a GPU.", "auto|cpu|cuda[:N]")] = "auto"
    threads: Annotated[int | None, Count("CPU threads; by default, one a core.")] = None


@dataclass(frozen=True, kw_only=True)
class TableOptions(Request):
    """For Kaldi's tables and other lists of utterances."""

    skip_bad: Annotated[bool, Switch("Leave out bad utterances, with a warning.")] = False
    allow_pipes: Annotated[bool, Switch("Run the shell commands that end in |.")] = False


@dataclass(frozen=True, kw_only=True)
class SpeechOptions(TableOptions):
    """For recordings as well as features."""

    segments: Annotated[Name | None, File("Utterances: 'key recording start end' lines.")] = None
    channel: Annotated[int | None, Count("From 0; by default, the mean of all.", least=0)] = None


@dataclass(frozen=True, kw_only=True)
class ErrorOptions(Request):
    """What counts as an error in a transcript."""

    error_unit: Annotated[
        Literal["auto", "word", "char"],
        Choice("auto counts characters in scripts without spaces, else words.", of=("auto", "word", "char")),
    ] = "auto"
    ignore: Annotated[Sequence[str], Option("Leave out a word such as [laugh].", "WORD", many=True)] = ()
    fold_case: Annotated[bool, Switch("Letter case makes no error.")] = False


@dataclass(frozen=True, kw_only=True)
class NgramOptions(Request):
    """An n-gram to interpolate a network with."""

    ngram: Annotated[
        "Name | Ngram | None", File("Interpolate with this ARPA or KenLM model.", objects=True)
    ] = None
    ngram_weight: Annotated[
        float | None,
        Number("Its share of each probability; by default 0.5.", least=0, most=1, needs=["ngram"]),
    ] = None
    ngram_fit: Annotated[
        "Data | None",
        File(
            "Fit that weight on this held-out text.",
            "TEXT",
            objects=True,
            needs=["ngram"],
            excludes=["ngram_weight"],
        ),
    ] = None
    ngram_unk: Annotated[
        str | None, Option("How the n-gram spells a literal <unk>.", "WORD", needs=["ngram"])
    ] = None


Normalized = Annotated[
    bool, Switch("Trust an NCE model to normalize itself; far faster.", flags=["--unnormalized"])
]
