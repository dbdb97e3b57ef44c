"""The requests of the jobs that run a trained model."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, final

from nnlm.errors import InputError, option
from nnlm.outputs import choose_format
from nnlm.requests.base import Name, Names, Request, Rules, required, setting
from nnlm.requests.shared import ErrorOptions, NgramOptions, SpeechOptions, frame_shift_setting

if TYPE_CHECKING:
    from nnlm.api.model import Model
    from nnlm.api.opening import Data
    from nnlm.lm.cache import Cache
    from nnlm.lm.dynamic import Dynamic

EventFormat: TypeAlias = Literal["plain", "rttm", "ctm", "csv", "tsv", "segments"]

_AMOUNT = Rules(least=0, most=1e9)


class SweepOptions(SpeechOptions, kw_only=True):
    """These say how a model is run over a corpus."""

    mode: Literal["unordered", "streamed"] | None = setting(
        None, "By default, as in training, but unordered for speech."
    )
    batch_size: int | None = setting(None, "Lanes; streamed data is always read on one.")
    chunk_size: int | None = setting(None, "Frames a lane at a time.")
    closed_loop: bool = setting(False, "Feed predictions back in place of past targets.")
    warmup: int | None = setting(
        None,
        "Close the loop after N frames; by default, once the delay lines are full.",
        least=0,
        most=2**30,
        needs=["closed_loop"],
    )


class CacheOptions(Request, kw_only=True):
    """These ask for a continuous cache. `Cache` checks their ranges."""

    cache: "int | Cache | None" = setting(
        None, "Also give the perplexity with a cache of N states.", excludes=["ngram"]
    )
    cache_weight: float | None = setting(
        None, "Its share of each probability; by default 0.1.", needs=["cache"]
    )
    cache_sharpness: float | None = setting(
        None, "How much it favours similar states; by default 10.", needs=["cache"]
    )
    cache_fit: "Data | None" = setting(
        None,
        "Fit those two on this held-out text.",
        "TEXT",
        needs=["cache"],
        excludes=["cache_weight", "cache_sharpness"],
    )


class DynamicOptions(Request, kw_only=True):
    """These ask for dynamic evaluation. `Dynamic` checks their ranges."""

    dynamic: "bool | Dynamic | None" = setting(
        None, "Also give the perplexity of a model that learns as it reads."
    )
    dynamic_rate: float | None = setting(None, "Its learning rate; by default 5e-5.")
    dynamic_decay: float | None = setting(
        None, "The share of what it has learned that a token undoes; by default 3e-4."
    )
    dynamic_segment: int | None = setting(None, "Tokens between updates; by default 10.")
    dynamic_fit: "Data | None" = setting(
        None,
        "Fit the rate and decay on this held-out text.",
        "TEXT",
        excludes=["dynamic_rate", "dynamic_decay"],
    )


@final
class EvaluateRequest(SweepOptions, ErrorOptions, NgramOptions, CacheOptions, DynamicOptions):
    """Measure a model on a corpus, text or speech; without DATA, on the run's validation set.

    Perplexity is exactly normalized and counts one </s> a sentence. Log-probabilities are natural logs.
    The batch and chunk size change speed and memory, never the result.

    Examples:
      nnlm eval exp/ptb ptb.test.txt --json
      nnlm eval exp/ctc data/test/wav.scp --references data/test/text
    """

    data: "Data | None" = setting(None, metavar="[DATA]...")
    _: KW_ONLY
    references: Names = setting((), "The targets of recordings or Kaldi features.")
    folder_labels: bool = setting(False, "A recording's class is its folder's name.")
    oov_penalty: float = setting(0.0, "Take this natural log off each OOV, as score does.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.dynamic and self.dynamic_fit is None:
            for name in filter(self.is_given, ("dynamic_rate", "dynamic_decay", "dynamic_segment")):
                raise InputError(f"{option(name)} needs {option('dynamic', True)}")
        elif self.ngram:
            raise InputError(
                f"{option('ngram')} and {option('dynamic')} cannot be combined; give one of them"
            )


class PredictionOptions(SweepOptions, kw_only=True):
    """These hold for predictions in arrays and in files alike."""

    probabilities: bool = setting(False, "Give posteriors, not their logs (hdf5, csv, tsv).")
    input_rate: bool = setting(False, "Repeat a subsampling model's frames, to one an input frame.")


@final
class PredictArraysRequest(PredictionOptions):
    """Return one of a model's outputs as arrays."""

    data: "Data" = required(metavar="DATA...")
    _: KW_ONLY
    output: str | None = setting(None, "Which output, if not the first.")


@final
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

    data: "Data" = required(metavar="DATA...")
    output: Name = required("A file, - for standard output, or ark:FILE as in Kaldi.", "OUT", short="-o")
    _: KW_ONLY
    format: Literal["ark", "csv", "hdf5", "text", "tsv"] | None = setting(None, "By default, OUT's suffix.")
    layer: str | None = setting(None, "For text and ark: which output, if not the first.", "NAME")
    prior_scale: float = setting(1, "For ark; 0 gives log-posteriors.", least=0)
    prior_floor: float = setting(1e-6, "For ark: rarer classes are suppressed.", least=0, most=1)


@final
class GenerateRequest(Request):
    """Sample sentences from a language model, one a line.

    Example:
      nnlm generate exp/ptb --prompt "the market" --top-p 0.9 --seed 1
    """

    count: int = setting(1, "Sentences.", short="-n")
    _: KW_ONLY
    prompt: str = setting("", "What each sentence starts with.", "TEXT")
    seed: int | None = setting(None, "It fixes the text; by default, a new one.", least=0)
    temperature: float = setting(1, "Below 1 favours likely words; 0 takes the likeliest.", least=0)
    top_k: int | None = setting(None, "Draw from the K likeliest symbols.", "K")
    top_p: float = setting(1, "Draw from the likeliest symbols that together reach P.", "P")
    max_tokens: int = setting(200, "Cut a sentence after N symbols.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.top_p <= 1:
            raise InputError(f"{option('top_p')} is {self.top_p:g}; give a number above 0, up to 1")


ExportFormat: TypeAlias = Literal[
    "onnx", "openwakeword", "safetensors", "sherpa", "sherpa-ctc", "sherpa-online", "silero", "word2vec"
]
_EXPORT_SUFFIXES = {
    ".onnx": "onnx",
    ".safetensors": "safetensors",
    ".vec": "word2vec",
    ".txt": "word2vec",
    ".tflite": "openwakeword",
}
_FORMATS_BY_OPTION = {
    "layer": ["word2vec"],
    "write_tokens": ["sherpa-ctc"],
    "chunk_size": ["sherpa-ctc"],
    "label": ["silero", "openwakeword"],
    "threshold": ["openwakeword"],
}


@final
class ExportRequest(Request):
    """Write a model for other programs: ONNX, safetensors or word vectors.

    An ONNX model is first run in onnxruntime, and is written only if it gives nnlm's own outputs.
    For sherpa-onnx, the format sherpa is an offline LM, sherpa-online an LM for shallow fusion, and
    sherpa-ctc a streaming recognizer. The format silero is a detector that stands in for Silero VAD's file,
    and openwakeword a wake word for Home Assistant, as .tflite or .onnx.

    Example:
      nnlm export exp/ptb model.onnx
      nnlm export exp/nova -o hey_nova.tflite --threshold 0.9
    """

    output: Name = required(metavar="OUT")
    _: KW_ONLY
    format: ExportFormat | None = setting(None, "By default, the one for OUT's suffix.")
    sherpa: bool = setting(False, "ONNX as sherpa-onnx's offline LM; short for --format sherpa.")
    int8: bool = setting(False, "For ONNX and sherpa-onnx: store the weights in 8 bits.")
    write_tokens: Name | None = setting(None, "For sherpa-ctc; by default, OUT with the suffix .tokens.txt.")
    chunk_size: int | None = setting(
        None, "For sherpa-ctc: input frames a call; by default, about 16.", most=10_000
    )
    layer: str | None = setting(None, "For word vectors: one of several embeddings.", "NAME")
    label: str | Sequence[str] = setting((), "For a detector: the label to report; several add up.", "LABEL")
    threshold: float | None = setting(None, "For openwakeword: the probability that becomes 0.5.", "P")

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
        if self.int8 and kind in ("openwakeword", "safetensors", "word2vec"):
            raise InputError(f"{option('int8')} is for ONNX files, and not for {kind}; leave it out")
        if self.threshold is not None and not 0 < self.threshold < 1:
            raise InputError(
                f"{option('threshold')} is {self.threshold:g}; give a number above 0 and below 1"
            )
        for name, own in _FORMATS_BY_OPTION.items():
            if self.is_given(name) and kind not in own:
                value = getattr(self, name)
                raise InputError(
                    f"{option(name, None if isinstance(value, list | tuple) else value)} is not for {kind}; "
                    f"leave it out, or give {option('format', own[0])}"
                )


class EventOptions(Request, kw_only=True):
    """These say how each frame's probabilities become events."""

    threshold: float | Mapping[str, float] | Sequence[str] = setting(
        (), "An event starts at this probability; by default 0.5.", "[LABEL=]P", checked=False
    )
    hysteresis: float = setting(0.15, "It goes on down to so much less.", "P", least=0, most=1)
    min_gap: float | None = setting(
        None, "Bridge shorter gaps; by default 0.1, and 0.3 for builtin:vad.", "SECONDS", **_AMOUNT
    )
    min_duration: float | None = setting(
        None, "Drop shorter events; by default 0, and 0.1 for builtin:vad.", "SECONDS", **_AMOUNT
    )
    pad: float = setting(
        0.0, "Widen events by so much on each side, where there is room.", "SECONDS", **_AMOUNT
    )
    max_duration: float | None = setting(
        None, "Split longer ones where the label is least likely.", "SECONDS", **_AMOUNT
    )
    starts: bool = setting(False, "Also announce each event as it starts, with - for its end.")
    merge_labels: str | Mapping[str, Sequence[str | int]] | Sequence[str] = setting(
        (), "Take these labels, or else all, as the label NAME.", "NAME[=LABEL,...]"
    )
    background: str | int = setting("<none>", "The label of no event.", "LABEL")
    frame_shift: float | None = frame_shift_setting()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.thresholds()
        self.merges()

    def merges(self) -> list[tuple[str, list[str]]]:
        """Return each new label with those that it takes in. Without any, it takes all that are left."""
        given, groups = self.merge_labels, []
        if isinstance(given, Mapping):
            for name, labels in given.items():
                listed = labels if isinstance(labels, Iterable) and not isinstance(labels, str) else [labels]
                groups.append((str(name), list(map(str, listed)) or [""]))
        else:
            for each in [given] if isinstance(given, str) else given:
                name, equals, text = each.partition("=")
                groups.append((name, text.split(",") if equals else []))
        is_blank = any(not word.strip() for name, members in groups for word in (name, *members))
        if is_blank or sum(not members for _, members in groups) > 1:
            raise InputError(
                f"{option('merge_labels')} is {given!r:.60}; give one NAME for all, or NAME=LABEL,LABEL"
            )
        return groups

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
        if 0 <= (number := float(given)) <= 1 and not isinstance(given, bool):
            return number
    whose = f" of '{label}'" if label else ""
    raise InputError(f"{option('threshold')}{whose} is {given!r:.60}; give a number from 0 to 1")


class TruthOptions(Request, kw_only=True):
    """These give the right answers, and say how events are scored against them."""

    references: Names = setting(
        (), "Score against RTTM, CTM, STM, UEM or 'key start end label' lines.", short="--ref"
    )
    labels: Names = setting((), "Score against 'key label' lines.", excludes=["references"])
    region_label: str | None = setting(
        None, "Count all of the references' regions as this.", "LABEL", needs=["references"]
    )
    allow_unmarked: bool = setting(False, "A recording that they do not name holds nothing.")
    collar: float = setting(0.5, "An event may reach so far from its reference.", "SECONDS", **_AMOUNT)
    false_alarm_limit: float = setting(
        1.0, "Report the best threshold with at most N an hour.", "N", **_AMOUNT
    )


@final
class DetectRequest(EventOptions, TruthOptions, SpeechOptions):
    """Find speech or keywords, and print each event as `key start end label score`, in seconds.

    AUDIO is as `predict`'s DATA. With --sample-rate it is raw PCM, and `-` is then read live.

    Examples:
      nnlm detect builtin:vad meeting.flac -o meeting.rttm
      nnlm detect builtin:vad calls/ --pad 0.2 --max-duration 30 --write-audio pieces
      arecord -q -t raw -f S16_LE -r 16000 | nnlm detect exp/wake - --sample-rate 16000
      nnlm detect exp/vad test/ --references test.rttm --json > report.json
    """

    data: "Data" = required(metavar="AUDIO...")
    _: KW_ONLY
    sample_rate: int | None = setting(None, "AUDIO is raw 16-bit mono PCM.", "HZ", least=1000, most=768_000)
    output: Name | None = setting(None, "Where the events go.", "OUT", short="-o")
    format: EventFormat | None = setting(
        None, "By default, that of OUT's suffix, or plain; segments is Kaldi's.", needs=["output"]
    )
    write_audio: Name | None = setting(None, "Write each event's samples as a WAV file here.", "FOLDER")

    def __post_init__(self) -> None:
        super().__post_init__()
        items = self.data if isinstance(self.data, list | tuple) else [self.data]
        if any(hasattr(item, "shape") for item in items):
            raise InputError("this takes paths; give samples to nnlm.Detector(model).detect")
        is_one = not isinstance(self.data, Mapping) and len(items) == 1
        if self.sample_rate and (not is_one or self.segments or self.channel):
            raise InputError(
                f"{option('sample_rate')} is for one stream of raw mono samples; "
                f"give one input, and no {option('segments')} or {option('channel')}"
            )


@final
class DetectorRequest(EventOptions):
    model: "Model" = required(checked=False)


class DetectFilesRequest(SpeechOptions):
    data: "Data" = required(metavar="AUDIO...")
    _: KW_ONLY
    threads: int | None = setting(None, "For the features; by default, those of the model.")


@final
class EvaluateDetectorRequest(DetectFilesRequest, TruthOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.references and not self.labels:
            raise InputError(f"give the right answers, as {option('references')} or as {option('labels')}")
