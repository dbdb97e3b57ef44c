"""The requests of the jobs that run a trained model."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias, final, get_args

from nnlm.errors import InputError, option
from nnlm.outputs import EVENT_FORMATS, choose_format
from nnlm.requests.base import Choice, Count, File, Name, Names, Number, Option, Request, Switch, as_paths
from nnlm.requests.shared import ErrorOptions, NgramOptions, SpeechOptions

if TYPE_CHECKING:
    from nnlm.api.model import Model
    from nnlm.api.opening import Data
    from nnlm.lm.cache import Cache
    from nnlm.lm.dynamic import Dynamic

_DATA = File(metavar="DATA...", many=True, objects=True)
_AUDIO = File(metavar="AUDIO...", many=True, objects=True)


@dataclass(frozen=True, kw_only=True)
class SweepOptions(SpeechOptions):
    """These say how a model is run over a corpus."""

    batch_size: Annotated[int | None, Count("Lanes; streamed data is always read on one.")] = None
    chunk_size: Annotated[int | None, Count("Frames a lane at a time.")] = None
    closed_loop: Annotated[bool, Switch("Feed predictions back in place of past targets.")] = False
    warmup: Annotated[
        int | None,
        Count(
            "Close the loop after N frames; by default, once the delay lines are full.",
            least=0,
            most=2**30,
            needs=["closed_loop"],
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class CacheOptions(Request):
    """These ask for a continuous cache. `Cache` checks their ranges."""

    cache: Annotated[
        "int | Cache | None",
        Count("Also give the perplexity with a cache of N states.", objects=True, excludes=["ngram"]),
    ] = None
    cache_weight: Annotated[
        float | None, Number("Its share of each probability; by default 0.1.", needs=["cache"])
    ] = None
    cache_sharpness: Annotated[
        float | None, Number("How much it favours similar states; by default 10.", needs=["cache"])
    ] = None
    cache_fit: Annotated[
        "Data | None",
        File(
            "Fit those two on this held-out text.",
            "TEXT",
            objects=True,
            needs=["cache"],
            excludes=["cache_weight", "cache_sharpness"],
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class DynamicOptions(Request):
    """These ask for dynamic evaluation. `Dynamic` checks their ranges."""

    dynamic: Annotated[
        "bool | Dynamic | None",
        Switch("Also give the perplexity of a model that learns as it reads.", objects=True),
    ] = None
    dynamic_rate: Annotated[float | None, Number("Its learning rate; by default 5e-5.")] = None
    dynamic_decay: Annotated[
        float | None, Number("The share of what it has learned that a token undoes; by default 3e-4.")
    ] = None
    dynamic_segment: Annotated[int | None, Count("Tokens between updates; by default 10.")] = None
    dynamic_fit: Annotated[
        "Data | None",
        File(
            "Fit the rate and decay on this held-out text.",
            "TEXT",
            objects=True,
            excludes=["dynamic_rate", "dynamic_decay"],
        ),
    ] = None


@final
@dataclass(frozen=True)
class EvaluateRequest(SweepOptions, ErrorOptions, NgramOptions, CacheOptions, DynamicOptions):
    """Measure a model on a corpus, text or speech; without DATA, on the run's validation set.

    Perplexity is exactly normalized and counts one </s> a sentence. Log-probabilities are natural logs.
    The batch and chunk size change speed and memory, never the result.

    Examples:
      nnlm eval exp/ptb ptb.test.txt --json
      nnlm eval exp/ctc data/test/wav.scp --references data/test/text
    """

    data: Annotated["Data | None", File(metavar="[DATA]...", many=True, objects=True)] = None
    _: KW_ONLY
    references: Annotated[Names, File("The targets of recordings or Kaldi features.", many=True)] = ()
    folder_labels: Annotated[bool, Switch("A recording's class is its folder's name.")] = False
    mode: Annotated[
        Literal["unordered", "streamed"] | None,
        Choice("By default, as in training.", of=("unordered", "streamed")),
    ] = None
    oov_penalty: Annotated[float, Number("Take this natural log off each OOV, as score does.")] = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.dynamic and self.dynamic_fit is None:
            for name in filter(self.is_given, ("dynamic_rate", "dynamic_decay", "dynamic_segment")):
                raise InputError(f"{option(name)} needs {option('dynamic', True)}")
        elif self.ngram:
            raise InputError(
                f"{option('ngram')} and {option('dynamic')} cannot be combined; give one of them"
            )


@dataclass(frozen=True, kw_only=True)
class PredictionOptions(SweepOptions):
    """These hold for predictions in arrays and in files alike."""

    probabilities: Annotated[bool, Switch("Give posteriors, not their logs (hdf5, csv, tsv).")] = False
    input_rate: Annotated[bool, Switch("Repeat a subsampling model's frames, to one an input frame.")] = False


@final
@dataclass(frozen=True)
class PredictArraysRequest(PredictionOptions):
    """Return one of a model's outputs as arrays."""

    data: Annotated["Data", _DATA]
    _: KW_ONLY
    output: Annotated[str | None, Option("Which output, if not the first.")] = None


@final
@dataclass(frozen=True)
class PredictRequest(PredictionOptions):
    """Write a model's outputs for a corpus, recordings or Kaldi features.

    Speech is any input of `prepare audio` or `prepare kaldi`, or several.

    The formats:
      hdf5, csv, tsv  each frame's values in the targets' units, or its natural-log posteriors
      text            `key words`: a transcript, an utterance's label, or each frame's best class
      ark             log-posteriors less log priors, as Kaldi's decoders take them

    Examples:
      nnlm predict exp/narx test.h5 --closed-loop -o forecast.csv
      nnlm predict exp/ctc recordings/ -o - --format text
      nnlm predict exp/dfsmn feats.scp --input-rate -o ark:- | latgen-faster-mapped MDL FST ark:- ark:lat
    """

    data: Annotated["Data", _DATA]
    output: Annotated[
        Name, File("A file, - for standard output, or ark:FILE as in Kaldi.", "OUT", flags=["-o", "--output"])
    ]
    _: KW_ONLY
    format: Annotated[
        Literal["ark", "csv", "hdf5", "text", "tsv"] | None,
        Choice("By default, OUT's suffix.", of=("ark", "csv", "hdf5", "text", "tsv")),
    ] = None
    layer: Annotated[str | None, Option("For text and ark: which output, if not the first.", "NAME")] = None
    prior_scale: Annotated[float, Number("For ark; 0 gives log-posteriors.", least=0)] = 1
    prior_floor: Annotated[float, Number("For ark: rarer classes are suppressed.", least=0, most=1)] = 1e-6


@final
@dataclass(frozen=True)
class GenerateRequest(Request):
    """Sample sentences from a language model, one a line.

    Example:
      nnlm generate exp/ptb --prompt "the market" --top-p 0.9 --seed 1
    """

    count: Annotated[int, Count("Sentences.", flags=["-n", "--count"])] = 1
    _: KW_ONLY
    prompt: Annotated[str, Option("What each sentence starts with.", "TEXT")] = ""
    seed: Annotated[int | None, Count("It fixes the text; by default, a new one.", least=0)] = None
    temperature: Annotated[float, Number("Below 1 favours likely words; 0 takes the likeliest.", least=0)] = 1
    top_k: Annotated[int | None, Count("Draw from the K likeliest symbols.", "K")] = None
    top_p: Annotated[float, Number("Draw from the likeliest symbols that together reach P.", "P")] = 1
    max_tokens: Annotated[int, Count("Cut a sentence after N symbols.")] = 200

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.top_p <= 1:
            raise InputError(f"{option('top_p')} is {self.top_p:g}; give a number above 0, up to 1")


ExportFormat: TypeAlias = Literal["onnx", "safetensors", "sherpa", "sherpa-ctc", "sherpa-online", "word2vec"]
_EXPORT_SUFFIXES = {".onnx": "onnx", ".safetensors": "safetensors", ".vec": "word2vec", ".txt": "word2vec"}


@final
@dataclass(frozen=True)
class ExportRequest(Request):
    """Write a model for other programs: ONNX, safetensors or word vectors.

    An ONNX model is first run in onnxruntime, and is written only if it gives nnlm's own outputs.
    For sherpa-onnx, the format sherpa is an offline LM, sherpa-online an LM for shallow fusion, and
    sherpa-ctc a streaming recognizer.

    Example:
      nnlm export exp/ptb model.onnx
    """

    output: Annotated[Name, File(metavar="OUT")]
    _: KW_ONLY
    format: Annotated[
        ExportFormat | None, Choice("By default, the one for OUT's suffix.", of=get_args(ExportFormat))
    ] = None
    sherpa: Annotated[bool, Switch("ONNX as sherpa-onnx's offline LM; short for --format sherpa.")] = False
    int8: Annotated[bool, Switch("For ONNX and sherpa-onnx: store the weights in 8 bits.")] = False
    write_tokens: Annotated[
        Name | None, File("For sherpa-ctc; by default, OUT with the suffix .tokens.txt.")
    ] = None
    chunk_size: Annotated[
        int | None, Count("For sherpa-ctc: input frames a call; by default, about 16.", most=10_000)
    ] = None
    layer: Annotated[str | None, Option("For word vectors: one of several embeddings.", "NAME")] = None

    @property
    def chosen_format(self) -> str:
        given = "sherpa" if self.sherpa else self.format
        return choose_format(Path(self.output), given, _EXPORT_SUFFIXES, streamed="onnx")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sherpa and self.format not in (None, "onnx", "sherpa"):
            raise InputError(
                f"{option('sherpa')} is short for {option('format', 'sherpa')}; "
                f"leave it out, or {option('format', self.format)}"
            )
        kind = self.chosen_format
        if self.int8 and kind in ("safetensors", "word2vec"):
            raise InputError(f"{option('int8')} is for ONNX files, and not for {kind}; leave it out")
        for name, own in ("layer", "word2vec"), ("write_tokens", "sherpa-ctc"), ("chunk_size", "sherpa-ctc"):
            if self.is_given(name) and kind != own:
                raise InputError(
                    f"{option(name, getattr(self, name))} is not for {kind}; "
                    f"leave it out, or give {option('format', own)}"
                )


@final
class _Unchecked(Option):
    """A field that takes several kinds of values, which are checked where they are read."""

    def wanted(self, value: object) -> None:
        return None


def _amount(text: str, metavar: str = "SECONDS") -> Number:
    return Number(text, metavar, least=0, most=1e9)


@dataclass(frozen=True, kw_only=True)
class EventOptions(Request):
    """These say how each frame's probabilities become events."""

    threshold: Annotated[
        float | Mapping[str, float] | Sequence[str],
        _Unchecked(
            "An event starts at this probability; by default 0.5.", "[LABEL=]P", many=True, objects=True
        ),
    ] = ()
    hysteresis: Annotated[float, Number("It goes on down to so much less.", "P", least=0, most=1)] = 0.15
    min_gap: Annotated[float, _amount("Bridge shorter gaps.")] = 0.1
    min_duration: Annotated[float, _amount("Drop shorter events.")] = 0.0
    background: Annotated[str | int, _Unchecked("The label of no event.", "LABEL")] = "<none>"
    frame_shift: Annotated[
        float | None,
        Number("Of features that nnlm did not make; by default 10.", "MS", least=1e-3, most=1000),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.thresholds()

    def thresholds(self) -> tuple[float, dict[str, float]]:
        """Return the threshold of most labels, and those of the labels that have their own."""
        given = self.threshold
        if isinstance(given, Mapping):
            own = {str(label): _probability(value, label) for label, value in given.items()}
        elif isinstance(given, list | tuple) and all(isinstance(each, str) for each in given):
            parts = (each.rpartition("=") for each in given)
            own = {label: _probability(number, label) for label, _, number in parts}
        else:
            own = {"": _probability(given, "")}
        return own.pop("", 0.5), own


def _probability(given: Any, label: str) -> float:
    with suppress(TypeError, ValueError):
        if 0 <= (number := float(given)) <= 1:
            return number
    whose = f" of '{label}'" if label else ""
    raise InputError(f"{option('threshold')}{whose} is {given!r:.60}; give a number from 0 to 1")


@dataclass(frozen=True, kw_only=True)
class TruthOptions(Request):
    """These give the right answers, and say how events are scored against them."""

    references: Annotated[
        Names,
        File(
            "Score against RTTM, CTM, STM, UEM or 'key start end label' lines.",
            flags=["--references", "--ref"],
            many=True,
        ),
    ] = ()
    labels: Annotated[
        Names, File("Score against 'key label' lines.", many=True, excludes=["references"])
    ] = ()
    region_label: Annotated[
        str | None, Option("Count all of the references' regions as this.", "LABEL", needs=["references"])
    ] = None
    allow_unmarked: Annotated[bool, Switch("A recording that they do not name holds nothing.")] = False
    collar: Annotated[float, _amount("An event may reach so far from its reference.")] = 0.5
    false_alarm_limit: Annotated[float, _amount("Report the best threshold with at most N an hour.", "N")] = (
        1.0
    )


@final
@dataclass(frozen=True)
class DetectRequest(EventOptions, TruthOptions, SpeechOptions):
    """Find speech or keywords, and print each event as `key start end label score`, in seconds.

    AUDIO is as `predict`'s DATA. With --sample-rate it is raw PCM, and `-` is then read live.

    Examples:
      nnlm detect exp/vad meeting.flac --min-duration 0.25
      arecord -q -t raw -f S16_LE -r 16000 | nnlm detect exp/wake - --sample-rate 16000
      nnlm detect exp/vad test/ --references test.rttm --json > report.json
    """

    data: Annotated["Data", _AUDIO]
    _: KW_ONLY
    sample_rate: Annotated[
        int | None, Count("AUDIO is raw 16-bit mono PCM.", "HZ", least=1000, most=768_000)
    ] = None
    output: Annotated[Name | None, File("Where the events go.", "OUT", flags=["-o", "--output"])] = None
    format: Annotated[
        Literal["plain", "rttm", "ctm", "csv", "tsv"] | None,
        Choice("By default, that of OUT's suffix, or plain.", of=EVENT_FORMATS, needs=["output"]),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        is_one = not isinstance(self.data, Mapping) and len(as_paths(self.data)) == 1
        if self.sample_rate and (not is_one or self.segments or self.channel):
            raise InputError(
                f"{option('sample_rate')} is for one stream of raw mono samples; "
                f"give one input, and no {option('segments')} or {option('channel')}"
            )


@final
@dataclass(frozen=True)
class DetectorRequest(EventOptions):
    model: Annotated["Model", _Unchecked()]


@dataclass(frozen=True)
class DetectFilesRequest(SpeechOptions):
    data: Annotated["Data", _AUDIO]
    _: KW_ONLY
    threads: Annotated[int | None, Count("For the features; by default, those of the model.")] = None


@final
@dataclass(frozen=True)
class EvaluateDetectorRequest(DetectFilesRequest, TruthOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.references and not self.labels:
            raise InputError(f"give the right answers, as {option('references')} or as {option('labels')}")
