"""`nnlm detect`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nnlm.cli.options import PATH, FiniteRange, checkpoint_argument, compute_options, echo_json, json_option
from nnlm.cli.speech_options import pop_speech_options, speech_options
from nnlm.errors import InputError, Interrupted
from nnlm.outputs import EVENT_FORMATS, STDOUT, is_stdout, note_output, open_output
from nnlm.signals import deferred_signals

if TYPE_CHECKING:
    from nnlm.api.detector import Detector
    from nnlm.detection.recordings import Detection
    from nnlm.detection.scoring import Scoring

_PROBABILITY, _AMOUNT = FiniteRange(0, 1), FiniteRange(min=0)
_RULES = "hysteresis", "min_duration", "min_gap", "background", "frame_shift"
_SCORING = "references", "labels", "region_label", "collar", "false_alarm_limit", "allow_unmarked"
_NOT_RAW = ".scp", ".ark", ".json", ".jsonl", ".tsv", ".txt", ".h5", ".hdf", ".hdf5", ".gz", ".xz"


def _parse_thresholds(
    context: click.Context, parameter: click.Parameter, given: Sequence[str]
) -> dict[str, float]:
    """By label. That of all other labels is under the empty one."""
    parts = (each.rpartition("=") for each in given)
    return {label: _PROBABILITY.convert(number, parameter, context) for label, _, number in parts}


@click.command()
@checkpoint_argument
@click.argument("data", metavar="AUDIO...", type=PATH, nargs=-1, required=True)
@click.option(
    "--sample-rate", type=click.IntRange(1000, 768_000), metavar="HZ", help="AUDIO is raw 16-bit mono PCM."
)
@click.option("-o", "--output", metavar="OUT", type=PATH, help="By default, standard output.")
@click.option(
    "--format", "form", type=click.Choice(EVENT_FORMATS), help="By default, that of OUT's suffix, or plain."
)
@click.option(
    "--threshold",
    metavar="[LABEL=]P",
    multiple=True,
    callback=_parse_thresholds,
    help="An event starts at this probability; by default 0.5. Repeatable.",
)
@click.option(
    "--hysteresis",
    type=_PROBABILITY,
    default=0.15,
    metavar="P",
    help="It goes on down to so much less; by default 0.15.",
)
@click.option(
    "--min-gap", type=_AMOUNT, default=0.1, metavar="SECONDS", help="Bridge shorter gaps; by default 0.1."
)
@click.option("--min-duration", type=_AMOUNT, default=0.0, metavar="SECONDS", help="Drop shorter events.")
@click.option("--background", default="<none>", metavar="LABEL", help="Of no event; by default <none>.")
@click.option(
    "--references",
    "--ref",
    type=PATH,
    metavar="FILE",
    multiple=True,
    help="Score against RTTM, CTM, STM, UEM or 'key start end label' lines.",
)
@click.option("--labels", type=PATH, metavar="FILE", multiple=True, help="Score against 'key label' lines.")
@click.option("--region-label", metavar="LABEL", help="Count all of the references' regions as this.")
@click.option("--allow-unmarked", is_flag=True, help="A recording that they do not name holds nothing.")
@click.option(
    "--collar",
    type=_AMOUNT,
    default=0.5,
    metavar="SECONDS",
    help="An event may reach so far from its reference; by default 0.5.",
)
@click.option(
    "--false-alarm-limit",
    type=_AMOUNT,
    default=1.0,
    metavar="N",
    help="Report the best threshold with at most N an hour; by default 1.",
)
@click.option(
    "--frame-shift",
    type=FiniteRange(0.001, 1000),
    metavar="MS",
    help="Of features that nnlm did not make; by default 10.",
)
@speech_options
@json_option
@compute_options
def detect(
    checkpoint: Path,
    data: tuple[Path, ...],
    sample_rate: int | None,
    output: Path | None,
    form: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Find speech or keywords, and print each event as `key start end label score`, in seconds.

    AUDIO is as `predict`'s DATA. With --sample-rate it is raw PCM, and `-` is then heard live.

    \b
    Examples:
      nnlm detect exp/vad meeting.flac --min-duration 0.25
      arecord -q -t raw -f S16_LE -r 16000 | nnlm detect exp/wake - --sample-rate 16000
      nnlm detect exp/vad test/ --references test.rttm --json > report.json
    """
    from nnlm.data.speech.sources import check_one_stdin
    from nnlm.formats.event_files import event_line, events_format, events_header

    speech, destination = pop_speech_options(options), output or STDOUT
    check_one_stdin([*data, *options["references"], *options["labels"], speech["segments"]])
    note_output(destination)
    events_in_json = as_json and is_stdout(destination)
    if form and events_in_json:
        raise InputError(f"--format {form} and --json would both go to standard output; give -o FILE")
    form = events_format(destination, form)
    # Live audio always runs on one thread, and the log should say so.
    detector = _detector(checkpoint, options | {"threads": 1} if sample_rate else options)
    scoring = detector.scoring(*(options[name] for name in _SCORING))
    listed: list[dict[str, Any]] = []
    # A live stream is usually ended by a signal, which must not lose its last event.
    signals = deferred_signals() if sample_rate else nullcontext(lambda: 0)
    with signals as signalled, open_output(destination, speech["allow_pipes"]) as file:
        if sample_rate:
            detection = _on_pcm(detector, data, sample_rate, scoring, speech, signalled)
        else:
            detection = detector.on_files(data, scoring, **speech)
        file.write(events_header(form).encode())
        for key, event in detection:
            if events_in_json:
                listed.append({"key": key} | event._asdict())
            else:
                file.write(event_line(form, key, event, speech["channel"]).encode())
                file.flush()
    report = detection.report()
    if as_json:
        echo_json(report | {"detections": listed} if events_in_json else report)
    elif scoring or not is_stdout(destination):
        click.echo(_summary(report), err=is_stdout(destination))
    if signalled():
        raise Interrupted(signalled(), f"the events of the first {report['seconds']:,.1f} s are written")


def _detector(checkpoint: Path, options: Mapping[str, Any]) -> "Detector":
    from nnlm.api.detector import THRESHOLD, Detector
    from nnlm.api.model import load

    model = load(checkpoint, device=options["device"], threads=options["threads"])
    rules, own = {name: options[name] for name in _RULES}, dict(options["threshold"])
    common = dict.fromkeys(Detector(model, **rules).labels, own.pop("", THRESHOLD))
    return Detector(model, threshold=common | own, **rules)


def _on_pcm(
    detector: "Detector",
    data: Sequence[Path],
    sample_rate: int,
    scoring: "Scoring | None",
    speech: Mapping[str, Any],
    signalled: Callable[[], int],
) -> "Detection":
    from nnlm.formats.pcm import pcm_key, read_pcm

    if len(data) > 1 or speech["segments"] or speech["channel"]:
        raise InputError(
            "--sample-rate is for one stream of raw mono samples; "
            "give one input, and no --segments or --channel"
        )
    _check_raw(data[0])
    return detector.on_blocks(pcm_key(data[0]), read_pcm(data[0], signalled), sample_rate, scoring)


def _check_raw(path: Path) -> None:
    """Any bytes pass for samples, and to `prepare audio` the same option means resampling."""
    from nnlm.data.speech.sound import AUDIO_SUFFIXES

    suffix = path.suffix.lower()
    is_other = suffix in (*AUDIO_SUFFIXES, *_NOT_RAW) and suffix != ".wav"  # whose header tells
    if path.is_dir() or (is_other and path.is_file()):
        kind = "a folder" if path.is_dir() else f"a {suffix} file"
        raise InputError(
            f"{path} is {kind}, but --sample-rate is for raw samples; "
            "leave it out, since recordings state their own rates"
        )


def _errors(point: Mapping[str, Any]) -> str:
    misses = f"{point['misses']:,} of {point['references']:,} missed"
    if point["references"]:
        misses += f" ({point['miss_rate']:.2f}%, {_interval(point, 'miss_rate')})"
    notes = []
    if in_references := point["false_alarms_in_references"]:
        notes.append(f"{in_references:,} in references")
    if (hourly := point["false_alarms_per_hour"]) is not None:
        notes.append(f"{hourly:,.2f} an hour of background, {_interval(point, 'false_alarms_per_hour')}")
    alarms = _counted(point["false_alarms"], "false alarm")
    return f"{misses}, {alarms} ({'; '.join(notes)})" if notes else f"{misses}, {alarms}"


def _interval(point: Mapping[str, Any], name: str) -> str:
    return f"{point[f'{name}_low']:,.2f} to {point[f'{name}_high']:,.2f}"


def _advice(report: Mapping[str, Any]) -> str:
    from nnlm.metrics.detection import most_an_hour

    if best := report["at_limit"]:
        return f"threshold {best['threshold']:g}, {_errors(best)}"
    if (lowest := most_an_hour(0, report["background_seconds"])) is None:
        return "unknown without background; add audio that holds nothing to detect"
    if lowest > report["false_alarm_limit"]:
        return f"unknown, as so little background can show no rate under {lowest:,.2f}; add more"
    return "no threshold" if report["references"] else "unknown without references to miss"


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _summary(report: Mapping[str, Any]) -> str:
    events, recordings = _counted(report["events"], "event"), _counted(report["recordings"], "recording")
    lines = [f"{events} in {recordings}, {report['seconds']:,.1f} s"]
    if "curve" not in report:
        return lines[0]
    names = {"frame_auc": "AUC", "frame_f1": "F1", "frame_precision": "precision", "frame_recall": "recall"}
    if figures := [f"{name} {report[key]:.4f}" for key, name in names.items() if report[key] is not None]:
        lines.append(f"frames: {', '.join(figures)}")
    lines.append(f"events: {_errors(report)}")
    if len(report["labels"]) > 1:
        lines += [f"  {label}: {_errors(own)}" for label, own in report["labels"].items()]
    lines.append(f"background: {report['background_seconds']:,.1f} s; ranges are 95% intervals")
    return "\n".join([*lines, f"within {report['false_alarm_limit']:g} an hour: {_advice(report)}"])
