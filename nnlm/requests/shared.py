"""Groups of options that several requests inherit."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from nnlm.requests.base import Name, Request, setting

if TYPE_CHECKING:
    from nnlm.api.opening import Data
    from nnlm.lm.ngram import Ngram


class ThreadOptions(Request, kw_only=True):
    threads: int | None = setting(None, "CPU threads; by default, one a core.")


class DeviceOptions(ThreadOptions, kw_only=True):
    """For a job that is not a method of a `Model`, which has its device already."""

    device: str = setting("auto", "Where to compute; auto prefers a GPU.", "auto|cpu|cuda[:N]")


class TableOptions(Request, kw_only=True):
    """For Kaldi's tables and other lists of utterances."""

    skip_bad: bool = setting(False, "Leave out bad utterances, with a warning.")
    allow_pipes: bool = setting(False, "Run the shell commands that end in |.")


class SpeechOptions(TableOptions, kw_only=True):
    """For recordings as well as features."""

    segments: Name | None = setting(None, "Utterances: 'key recording start end' lines.")
    channel: int | None = setting(None, "From 0; by default, the mean of all.", least=0)


class ErrorOptions(Request, kw_only=True):
    """What counts as an error in a transcript."""

    error_unit: Literal["auto", "word", "char"] = setting(
        "auto", "auto counts characters in scripts without spaces, else words."
    )
    ignore: Sequence[str] = setting((), "Leave out a word such as [laugh].", "WORD")
    fold_case: bool = setting(False, "Letter case makes no error.")
    ignore_punctuation: bool = setting(False, "Punctuation makes no error.")


class NgramOptions(Request, kw_only=True):
    """An n-gram to interpolate a network with."""

    ngram: "Name | Ngram | None" = setting(None, "Interpolate with this ARPA or KenLM model.")
    ngram_weight: float | None = setting(
        None, "Its share of each probability; by default 0.5.", least=0, most=1, needs=["ngram"]
    )
    ngram_fit: "Data | None" = setting(
        None, "Fit that weight on this held-out text.", "TEXT", needs=["ngram"], excludes=["ngram_weight"]
    )
    ngram_unk: str | None = setting(None, "How the n-gram spells a literal <unk>.", "WORD", needs=["ngram"])


def frame_shift_setting(
    help: str = "Of features that nnlm did not make; by default 10.", needs: Sequence[str] = ()
) -> float | None:
    return setting(None, help, "MS", least=0.001, most=1000, needs=needs)
