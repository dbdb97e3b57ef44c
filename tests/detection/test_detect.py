"""`nnlm detect` and `nnlm.Detector`, with a model that tells two tones from noise."""

import errno
import gc
import json
import os
import re
import signal
import tracemalloc
import unicodedata
from contextlib import chdir
from functools import partial
from itertools import pairwise
from pathlib import Path

import kaldi_native_io
import numpy as np
import pytest
import soundfile
from pytest import approx
from recorded import RATE, encode, record
from runs import ONE_CORE, nnlm, refusal, report, snapshot
from scipy.stats import mannwhitneyu
from tones import FSMN, LIVE, SAMPLES, TONES, audio, train_detector, write_model

from nnlm import Detector, Event, InputError, Model, build, load
from nnlm.backend.ops import Ops
from nnlm.detection.wav_files import LiveSamples
from nnlm.network.checkpoint import load_checkpoint
from nnlm.search.align import frame_seconds

pytestmark = pytest.mark.usefixtures("project")

CPU = {"device": "cpu", "threads": 1}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("tones")):
        train_detector()
    return folder / "run"


@pytest.fixture(scope="module")
def model(run):
    return load(run, **CPU)


@pytest.fixture(autouse=True)
def _files(project):
    record("a.wav", SAMPLES)
    Path("ref").write_text("".join(f"a {start} {end} {label}\n" for start, end, label in TONES))


def detect(*arguments, **options):
    return nnlm("detect", *arguments, *ONE_CORE, **options)


def streamed(detector, blocks, rate=RATE):
    stream, events, probabilities = detector.stream(rate), [], []
    for block in blocks:
        events += stream.feed(block)
        probabilities.append(stream.probabilities)
    return events + stream.finish(), np.concatenate([*probabilities, stream.probabilities])


def cut(content, seed, count=12):
    """At random, and with some blocks that are empty or tiny."""
    places = np.random.default_rng(seed).integers(0, len(content), count)
    edges = sorted([0, *places, *places[:2], *places[:2] + 1, *places[2:4] + 333, len(content)])
    return [content[first:stop] for first, stop in pairwise(edges)]


def test_the_tones_are_found_alike_in_a_file_a_stream_and_samples(run, model):
    printed = detect(run, "a.wav").stdout
    events = Detector(model).detect(SAMPLES, RATE)
    assert [event[:3] for event in events] == [
        (approx(start, abs=0.04), approx(end, abs=0.04), label) for start, end, label in TONES
    ]
    assert printed == "".join(f"a {e.start:.3f} {e.end:.3f} {e.label} {e.score:.3f}\n" for e in events)
    live = detect(run, *LIVE, stdin=SAMPLES.tobytes() + b"\1")
    assert live.stdout == printed.replace("a ", "stdin ")
    assert "middle of a sample" in live.stderr
    assert Detector(model).detect(SAMPLES[:, None] / 32768, RATE) == events
    listed = report("detect", run, "a.wav", "--threshold=1", "--threshold=high=0.5", *ONE_CORE)["detections"]
    assert listed == [{"key": "a"} | events[1]._asdict()]


@pytest.mark.parametrize(
    ("layers", "options", "framing", "rate"),
    [
        (f"{FSMN}, {FSMN}", [], "subsample: 2", RATE),
        (FSMN, ["--no-snip-edges"], "splice: {left: 2, right: 1}, subsample: 3", 44100),
        ("{type: lstm, size: 3}", ["--dither=1"], "subsample: 1", 8000),
    ],
)
def test_no_bit_depends_on_the_blocks(monkeypatch, layers, options, framing, rate):
    monkeypatch.setattr(
        "nnlm.runtime.live._FEATURES_AT_ONCE", 64
    )  # so that a long block takes several chunks
    write_model(layers, *options, framing=framing)
    model, samples = build("config.yaml", **CPU), audio(rate)
    record("stdin.wav", samples, rate)  # the key seeds the dither
    detector = Detector(model, threshold=0.4, min_gap=0.03)
    whole, events = detector.probabilities(samples, rate), detector.detect(samples, rate)
    np.testing.assert_allclose(whole, np.exp(model.predict("stdin.wav")[0][:, 1:]), 1e-5)
    assert events and max(event.end for event in events) <= 2
    for blocks in cut(samples, 0), cut(samples.tobytes(), 1):
        found, probabilities = streamed(detector, blocks, rate)
        assert found == events and np.array_equal(probabilities, whole)


def test_streams_take_turns_on_any_device(run, model, device):
    detector = Detector(Model(load_checkpoint(run), Ops(device, np.float32), run))
    recordings = SAMPLES[4000:8800], SAMPLES[15000:19800]
    streams, found = [detector.stream(RATE), detector.stream(RATE)], ([], [])
    for first in range(0, 4800, 1600):
        for stream, samples, own in zip(streams, recordings, found, strict=True):
            stream.feed(samples[first : first + 1600])
            own.append(stream.probabilities)
    for samples, own in zip(recordings, found, strict=True):
        expected = Detector(model).probabilities(samples, RATE)[:-2]  # less the lookahead
        np.testing.assert_allclose(np.concatenate(own), expected, 1e-4)


def test_an_event_comes_with_the_sample_that_makes_it_certain(model):
    detector = Detector(model, min_gap=0.05)
    first, stream = detector.detect(SAMPLES, RATE)[0], detector.stream(RATE)
    frames = round(100 * first.end) + 5 + model.graph.latency
    needed = 400 + 160 * (frames - 1)
    assert (stream.feed(SAMPLES[: needed - 1]), stream.ongoing) == ([], [first])
    assert (stream.feed(SAMPLES[needed - 1 : needed]), stream.ongoing) == ([first], [])


def test_python_does_what_the_command_does(run, model):
    options = {"references": "ref", "collar": 0.05, "threshold": {"high": 0.7}, "min_duration": 0.35}
    flags = "--ref=ref", "--collar=0.05", "--threshold=high=0.7", "--min-duration=0.35"
    found = model.detect("a.wav", **options)
    assert found == report("detect", run, "a.wav", *flags, *ONE_CORE)
    assert [(key, event.label) for key, event in found.detections] == [("a", "low")] * 2
    assert (found.events, found.scores.misses, found.scores.labels["high"].miss_rate) == (2, 1, 100)

    Path("a.raw").write_bytes(SAMPLES.tobytes())
    live = model.detect("a.raw", sample_rate=RATE, output="own", format="rttm", **options)
    assert live.summary() + "\n" == detect(run, "a.wav", "-o", "other.rttm", *flags).stdout
    assert Path("own").read_text() == Path("other.rttm").read_text()
    assert live.detections is None and "detections" not in live
    assert list(Detector(model).detect_files("a.wav", threads=2)) == model.detect("a.wav").detections


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 1.5}, "`threshold` is 1.5"),
        ({"threshold": {"low": None}}, "`threshold` of 'low' is None"),
        ({"min_gap": -1}, "`min_gap` is -1"),
        ({"frame_shift": 20}, "`frame_shift=20`: the model's features are 10 ms apart"),
        ({"background": 0}, "no label '0'.* with `background`"),
        ({"treshold": 0.5}, "did you mean 'threshold'"),
    ],
)
def test_a_detector_and_the_job_refuse_the_same_keywords(model, options, message):
    for call in partial(Detector, model), partial(model.detect, "a.wav"):
        with pytest.raises(InputError, match=message):
            call(**options)


def test_python_is_refused_in_its_own_words(model):
    for options, message in [
        ({"references": "ref", "labels": "ref"}, "`labels` and `references` cannot be combined"),
        ({"region_label": "low"}, "`region_label` needs `references`"),
        ({"format": "rttm"}, "`format` needs `output`"),
        ({"sample_rate": RATE, "channel": 1}, "`sample_rate` is for one stream"),
        ({"output": model.path, "format": "plain"}, "is also an input"),
    ]:
        with pytest.raises(InputError, match=message):
            model.detect("a.wav", **options)
    with pytest.raises(InputError, match="give the right answers"):
        Detector(model).evaluate("a.wav")


def test_a_signal_ends_a_stream_with_its_report(run, monkeypatch):
    def read_pcm(path, should_stop):
        yield SAMPLES[:19200]  # into the second tone
        signal.raise_signal(signal.SIGINT)
        assert should_stop()

    monkeypatch.setattr("nnlm.api.detector.read_pcm", read_pcm)
    result = detect(run, *LIVE, "--json", code=130)
    assert [each["label"] for each in json.loads(result.stdout)["detections"]] == ["low", "high"]
    assert "the events of the first 1.2 s are written" in result.stderr


def test_a_stream_holds_no_more_as_it_goes_on(model):
    stream, held = Detector(model).stream(RATE), []
    block = SAMPLES[:16000]
    stream.feed(block), stream.feed(block)
    tracemalloc.start()
    try:
        for _ in range(5):
            assert stream.feed(block)
            gc.collect(0)
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[-1] - held[1] < 300 * 4  # less than a number a frame


def test_times_follow_frames_of_whole_samples():
    write_model(FSMN, rate=22050)
    model = build("config.yaml", **CPU)
    assert Detector(model).frame_seconds == frame_seconds(model.graph) == 220 / 22050


def test_a_bidirectional_model_takes_whole_recordings_only():
    write_model("{type: lstm, size: 3, bidirectional: true}")
    detector = Detector(build("config.yaml", **CPU), threshold=0.35)
    assert detector.detect(SAMPLES, RATE) == [event for _, event in detector.detect_files("a.wav")] != []
    with pytest.raises(InputError, match="cannot listen live"):
        detector.stream(RATE)


def test_references_give_figures_and_a_curve(run, model, monkeypatch):
    record("quiet.wav", SAMPLES[:4000])
    Path("ref").write_text("a 0.3 0.7 low\na 1.6 2 low\nquiet 0.1 0.2 high\nelsewhere 0 1 low\n")
    result = detect(run, "a.wav", "quiet.wav", "--ref=ref", "--collar=0.05", "-o", "events", "--json")
    Path("report.json").write_text(result.stdout)
    found, detector = json.loads(result.stdout), Detector(model)
    assert "'elsewhere'" in result.stderr and len(Path("events").read_text().splitlines()) == found["events"]
    assert found == detector.evaluate(["a.wav", "quiet.wav"], references="ref", collar=0.05)
    assert (found["misses"], found["references"], found["false_alarms"]) == (1, 3, 1)
    assert found["background_seconds"] == approx(0.25 + 0.8 + 0.05)
    assert found["false_alarms_per_hour"] == approx(3600 / 1.1)

    scores = np.concatenate([detector.probabilities(each, RATE) for each in (SAMPLES, SAMPLES[:4000])])
    inside = np.zeros(scores.shape, bool)
    inside[30:70, 0] = inside[160:198, 0] = inside[208:218, 1] = True
    wins = mannwhitneyu(scores[inside], scores[~inside]).statistic
    assert found["frame_auc"] == approx(wins / inside.sum() / (~inside).sum(), abs=1e-3)

    drawn = []  # rendering takes a second, and is the same as for runs
    monkeypatch.setattr("nnlm.metrics.curves.save", lambda figure, output: drawn.append(figure))
    nnlm("plot", "report.json", "-o", "curve.svg")
    events, frames = drawn[0].axes
    assert [found["false_alarms_per_hour"], found["miss_rate"]] in events.lines[0].get_xydata().tolist()
    assert [found["frame_recall"], found["frame_precision"]] in frames.lines[0].get_xydata().tolist()
    assert "plot them apart" in refusal("plot", "report.json", run, "-o", "both.svg")


def test_segments_take_the_references_of_their_recording(run):
    Path("segments").write_text("early a 0.1 0.9\npause a 0.75 0.95\nlate a 0.9 1.8\n")
    Path("own").write_text("early 0.2 0.6 low\nlate 0.1 0.4 high\nlate 0.7 0.9 low\npause 0 0 <none>\n")
    by_recording, by_segment = (
        detect(run, "a.wav", "--segments=segments", f"--ref={name}", "--json") for name in ("ref", "own")
    )
    found = json.loads(by_recording.stdout)
    assert (found["references"], found["misses"], found["false_alarms"]) == (3, 0, 0)
    assert found == json.loads(by_segment.stdout) and "not in the audio" not in by_recording.stderr


def test_regions_that_may_be_a_parts_or_its_recordings_are_refused(run):
    Path("m.jsonl").write_text('{"audio_filepath": "a.wav", "offset": 0.2, "duration": 0.7}\n')
    assert "0 of 1 missed" in detect(run, "m.jsonl", "--ref=ref", "--region-label=low").stderr
    Path("ref").write_text("a 0.1 0.5 low\n")
    assert "may be timed in either" in refusal("detect", run, "m.jsonl", "--ref=ref", *ONE_CORE)


def test_other_kinds_of_references(run):
    Path("labels").write_text("a high\n")
    summary = detect(run, "a.wav", "--labels=labels").stderr
    assert "0 of 1 missed (0.00%, 0.00 to 97.50), 2 false alarms (2 in references)" in summary
    assert "within 1 an hour: unknown without background" in summary
    record("quiet.wav", SAMPLES[:4000])
    Path("labels").write_text("file,label\na.wav,High\n")
    summary = detect(run, "a.wav", "quiet.wav", "--labels=labels").stderr
    assert (
        "0 of 1 missed" in summary
        and f"can show no rate under {-np.log(0.025) * 3600 / 0.23:,.2f}" in summary
    )
    turns = [("0.3 0.3", "ann"), ("0.5 0.2", "bob"), ("1.6 0.4", "ann")]
    Path("rttm").write_text("".join(f"SPEAKER stdin 1 {at} <NA> <NA> {who} <NA>\n" for at, who in turns))
    summary = detect(run, *LIVE, "--ref=rttm", "--region-label=low", stdin=SAMPLES.tobytes()).stderr
    assert "  low: 0 of 2 missed (0.00%, 0.00 to 84.19), 0 false alarms" in summary


@pytest.mark.parametrize(
    ("name", "first_line"),
    [
        ("own.events", "a {0:.3f} {1:.3f} low {3:.3f}"),
        ("own.RTTM", "SPEAKER a 1 {0:.3f} {2:.3f} <NA> <NA> low {3:.3f} <NA>"),
        ("own.ctm", "a 1 {0:.3f} {2:.3f} low {3:.3f}"),
        ("own.csv", "key,start,end,label,score"),
        ("own.tsv", "key\tstart\tend\tlabel\tscore"),
    ],
)
def test_events_are_written_as_the_suffix_says_and_read_back(run, model, name, first_line):
    start, end, _, score = Detector(model).detect(SAMPLES, RATE)[0]
    detect(run, "a.wav", "-o", name)
    assert Path(name).read_text().splitlines()[0] == first_line.format(start, end, end - start, score)
    found = Detector(model).evaluate("a.wav", references=name)
    assert (found["frame_f1"], found["references"], found["misses"], found["false_alarms"]) == (1, 3, 0, 0)


@pytest.mark.parametrize(("name", "separator"), [("own.csv", ","), ("own.tsv", "\t")])
def test_no_key_or_label_is_a_formula_and_both_are_read_back(model, name, separator):
    record("in/=1+1.wav", SAMPLES), record("in/-7.wav", SAMPLES)
    model.detect("in", output=name, merge_labels="@tone", starts=True)
    rows = [line.split(separator) for line in Path(name).read_text().splitlines()[1:]]
    assert {(row[0], row[3]) for row in rows} == {("'=1+1", "'@tone"), ("-7", "'@tone")}
    found = Detector(model, merge_labels="@tone").evaluate("in", references=name)
    assert (found["references"], found["misses"], found["false_alarms"]) == (6, 0, 0)


def test_a_suffix_of_another_format_is_refused(run):
    for name in "x.json", "x.TextGrid", "x.stm.gz":
        assert "can't be written as" in refusal("detect", run, "a.wav", "-o", name, *ONE_CORE)


def test_a_channel_is_scored_by_its_own_regions(run):
    record("call.wav", np.column_stack([SAMPLES, np.tile(SAMPLES[:4000], 8)]))
    Path("call.rttm").write_text(
        detect(run, "call.wav", "--channel=0", "--format=rttm").stdout
        + "SPEAKER call 2 0 1 <NA> <NA> low <NA>\n"
    )
    for channel, expected in enumerate([(3, 0), (1, 1)]):
        found = report("detect", run, "call.wav", "--ref=call.rttm", "--channel", channel, *ONE_CORE)
        assert (found["references"], found["misses"]) == expected
    Path("segments").write_text("right call 0 2 1\n")
    assert "1 of 1 missed" in detect(run, "call.wav", "--ref=call.rttm", "--segments=segments").stderr
    record("call.wav", np.column_stack([SAMPLES, SAMPLES]))
    assert detect(run, "call.wav", "--channel=1", "--format=ctm").stdout.startswith("call 2 ")


def test_only_what_uem_lists_is_scored(model):
    Path("ref").write_text("a 0.3 0.7 low\na 1.35 1.5 low\n")
    Path("a.uem").write_text("a 1 0 0.9\n")
    whole, part = (
        Detector(model).evaluate("a.wav", references=each, collar=0.05) for each in ("ref", ["ref", "a.uem"])
    )
    assert (whole["references"], whole["misses"], whole["false_alarms"]) == (2, 1, 2)
    assert (part["references"], part["misses"], part["false_alarms"]) == (1, 0, 0)
    assert part["background_seconds"] == approx(0.25 + 0.15)


def test_audio_that_the_references_lack_holds_nothing_only_if_the_user_says_so(run):
    record("b.wav", SAMPLES)
    Path("labels").write_text("a low\nbb low\n")
    for option in "--ref=ref", "--labels=labels":
        arguments = "detect", run, "a.wav", "b.wav", option, *ONE_CORE
        assert "does not name 1 of the 2 recordings, such as 'b'" in refusal(*arguments)
        found = report(*arguments, "--allow-unmarked")
        assert found["false_alarms"] - found["false_alarms_in_references"] == 3


def test_samples_are_heard_on_one_thread(run, model, monkeypatch):
    monkeypatch.setattr("nnlm.backend.cpu.team._ELEMENTS_A_PART", 1)  # or so small a model would anyway
    monkeypatch.setattr("nnlm.backend.cpu.team.Team.run", None)
    detector = Detector(load(run, device="cpu", threads=2))
    assert streamed(detector, cut(SAMPLES, 0))[0] == Detector(model).detect(SAMPLES, RATE)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a 0 1 low\na 0.5 1.5 high", "--ref=given", "line 2 overlaps"),
        ("a 1 3 low", "--ref=given", "line 1) lies outside"),
        ("a 0 1 middle", "--ref=given", "line 1: the model detects low, high"),
        ("b 0 1 low", "--ref=given", "keys like 'b'"),
        ("a low\na high", "--labels=given", "line 2: the key 'a' is repeated"),
        ("", "--threshold=hihg=0.5", "did you mean 'high'"),
        ("", "--sample-rate=16000", "WAV header"),
    ],
)
def test_mistakes_are_named(run, content, options, message):
    Path("given").write_text(content)
    assert message in refusal("detect", run, "a.wav", options, "-o", "ref", *ONE_CORE)


def test_only_raw_samples_take_a_sample_rate(run):
    Path("wav.scp").write_text("a a.wav\n")
    encode("a.MP3", SAMPLES, "mp3", "libmp3lame")
    for name, kind in {"a.MP3": "a .mp3 file", "wav.scp": "a .scp file", ".": "a folder"}.items():
        assert kind in refusal("detect", run, name, "--sample-rate", RATE, *ONE_CORE)
    assert "MP3 header" in detect(run, *LIVE, stdin=Path("a.MP3").read_bytes(), code=2).stderr
    Path("a.raw").write_bytes(SAMPLES.tobytes())
    assert detect(run, "a.raw", "--sample-rate", RATE).stdout == detect(run, "a.wav").stdout


def test_standard_input_says_what_it_lacks(run):
    assert "is empty" in detect(run, *LIVE, stdin=b"", code=2).stderr
    assert "--sample-rate" in detect(run, "-", stdin=SAMPLES.tobytes(), code=2).stderr
    assert detect(run, *LIVE, stdin=b"\0" * 99).stdout == ""  # less than a frame


def test_wrong_samples_are_refused_and_the_stream_goes_on(model):
    detector = Detector(model)
    stream = detector.stream(RATE)
    events = stream.feed(SAMPLES[:9000])
    for wrong in np.float32(SAMPLES), [np.nan], np.int32(SAMPLES), np.zeros((9, 2)), "a.wav":
        with pytest.raises(InputError):
            stream.feed(wrong)
    assert events + stream.feed(SAMPLES[9000:]) + stream.finish() == detector.detect(SAMPLES, RATE)
    with pytest.raises(InputError, match="finished"):
        stream.feed(SAMPLES)


PIECES = "--pad=0.1", "--max-duration=0.45"


def test_pieces_and_their_starts_are_alike_in_a_file_a_stream_and_python(run, model):
    detector = Detector(model, pad=0.1, max_duration=0.45, starts=True)
    events = detector.detect(SAMPLES, RATE)
    assert streamed(detector, cut(SAMPLES, 0))[0] == events
    pieces = [event for event in events if not event.is_start]
    assert len(pieces) > 3 and (pieces[0].start, pieces[-1].end) == (approx(0.2, abs=0.04), 2)
    printed = detect(run, "a.wav", *PIECES, "--starts").stdout
    assert [line.split()[1:4] for line in printed.splitlines()] == [
        [f"{e.start:.3f}", "-" if e.is_start else f"{e.end:.3f}", e.label] for e in events
    ]
    live = detect(run, *LIVE, *PIECES, "--starts", stdin=SAMPLES.tobytes())
    assert live.stdout == printed.replace("a ", "stdin ")
    found = model.detect("a.wav", pad=0.1, max_duration=0.45, starts=True)
    assert found == report("detect", run, "a.wav", *PIECES, "--starts", *ONE_CORE)
    assert (found.events, found["detections"][0]["end"]) == (len(pieces), None)


@pytest.mark.parametrize("name", ["own.txt", "own.csv", "own.tsv"])
def test_starts_are_passed_over_when_events_are_read_back(run, model, name):
    detect(run, "a.wav", "--starts", "-o", name)
    found = Detector(model).evaluate("a.wav", references=name)
    assert (found["frame_f1"], found["references"]) == (1, 3)
    Path(name).write_text("".join(Path(name).read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(InputError, match="'-' is not a time"):  # a start has lost its end
        Detector(model).evaluate("a.wav", references=name)


def test_scores_are_those_of_the_events_before_padding_and_splitting(model):
    plain = model.detect("a.wav", references="ref", collar=0.05)
    padded = model.detect("a.wav", references="ref", collar=0.05, pad=0.1, max_duration=0.45, starts=True)
    assert padded.scores == plain.scores and padded.events > plain.events


def test_merged_labels_add_their_probabilities_and_join_their_references(run, model):
    apart = Detector(model).probabilities(SAMPLES, RATE)
    for merge in "tone", {"tone": ["low", "high"]}, ["tone=high,low"]:
        detector = Detector(model, merge_labels=merge)
        assert detector.labels == ["tone"]
        np.testing.assert_allclose(detector.probabilities(SAMPLES, RATE), apart.sum(1, keepdims=True), 1e-6)
    assert Detector(model, merge_labels="high=low").labels == ["high"]
    only_high = Detector(model, merge_labels={"<none>": "low"})
    assert np.array_equal(only_high.probabilities(SAMPLES, RATE), apart[:, 1:])
    assert only_high.evaluate("a.wav", references="ref")["references"] == 1

    found = report("detect", run, "a.wav", "--merge-labels=tone", "--ref=ref", "--min-gap=0.5", *ONE_CORE)
    assert (found["events"], found["references"], found["misses"], found["false_alarms"]) == (1, 1, 0, 0)
    Path("labels").write_text("a High\n")
    assert Detector(model, merge_labels="tone").evaluate("a.wav", labels="labels")["misses"] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--merge-labels=x=lwo", "did you mean 'low'"),
        ("--merge-labels=x=low --merge-labels=y=low", "'low' as two labels"),
        ("--merge-labels=x --merge-labels=y", "one NAME for all"),
        ("--merge-labels=x=", "one NAME for all"),
        ("--merge-labels=<none>", "leaves only '<none>'"),
        ("--max-duration=0", "give 0.01 or more"),
        ("--max-duration=0.4 --pad=0.2", "and its padding; give 0.41 or more"),
        ("--starts --format=rttm --write-audio=new", "rttm has no line for a start"),
        ("--write-audio=a.wav", "is not a folder"),
        ("--write-audio=a.wav/new", "is not a folder"),
        ("--write-audio=-", "is not a folder"),
    ],
)
def test_wrong_options_for_pieces_are_named(run, options, message):
    assert message in refusal("detect", run, "a.wav", *options.split(), *ONE_CORE)


def test_segments_are_sorted_as_kaldi_wants_and_are_read_back(run, model):
    Path("wav.scp").write_text("".join(f"{key} a.wav\n" for key in ("b", "a-0", "é", "a", "Z")), "utf-8")
    detect(run, "wav.scp", *PIECES, "-o", "segments")
    pieces = Detector(model, pad=0.1, max_duration=0.45).detect(SAMPLES, RATE)
    rows = {}
    with kaldi_native_io.RandomAccessTokenVectorReader("ark,s,cs:segments") as table:  # it checks the order
        for line in Path("segments").read_text("utf-8").splitlines():
            rows[line.split()[0]] = table[line.split()[0]]
    assert len(rows) == 5 * len(pieces) and list(rows) == sorted(rows)
    assert [row[1:] for row in rows.values() if row[0] == "a"] == [
        [f"{each.start:.3f}", f"{each.end:.3f}"] for each in pieces
    ]
    assert (
        f"{len(rows)} utterances"
        in nnlm("prepare", "audio", "wav.scp", "--segments=segments", "-o", "x.h5").stdout
    )


def names_in(folder):
    return sorted(path.name for path in Path(folder).glob("*"))


def assert_cut_from(name, folder, segments, subtype):
    """The folder has just these segments of the recording, by another library's reading of both."""
    whole, rate = soundfile.read(name, always_2d=True)
    rows = [line.split() for line in segments.splitlines()]
    assert rows and names_in(folder) == [f"{row[0]}.wav" for row in rows]
    for key, _, start, end, *channel in rows:
        with soundfile.SoundFile(f"{folder}/{key}.wav") as piece:
            assert (piece.samplerate, piece.subtype) == (rate, subtype)
            samples = piece.read(always_2d=True)
        expected = whole[round(float(start) * rate) : round(float(end) * rate)]
        assert np.array_equal(samples, expected[:, list(map(int, channel))] if channel else expected)


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "written"),
    [
        ("b.flac", 44100, "PCM_24", "PCM_24"),
        ("b.aiff", 8000, "PCM_16", "PCM_16"),
        ("b.wav", 8000, "ULAW", "PCM_16"),
        ("b.wav", 8000, "PCM_U8", "PCM_16"),
        ("b.wav", 48000, "PCM_32", "PCM_32"),
        ("b.wav", RATE, "FLOAT", "FLOAT"),
        ("b.wav", RATE, "DOUBLE", "DOUBLE"),
    ],
)
def test_audio_pieces_have_the_recordings_own_samples(run, name, rate, subtype, written):
    record(name, np.outer(audio(rate) / 32768, [0.91, 0.77]), rate, subtype=subtype)
    printed = detect(run, name, *PIECES, "--write-audio=out", "--format=segments").stdout
    assert_cut_from(name, "out", printed, written)


def test_pieces_of_a_segment_are_timed_in_its_recording_and_keep_its_channel(run):
    record("call.wav", np.column_stack([SAMPLES[::-1], SAMPLES]))
    Path("parts").write_text("late call 0.95 1.5 1\n")
    printed = detect(run, "call.wav", "--segments=parts", "--pad=9", "--write-audio=out", "--format=segments")
    assert printed.stdout == "late-00000000-00000550-high call 0.950 1.500 1\n"
    assert_cut_from("call.wav", "out", printed.stdout, "PCM_16")


def test_audio_pieces_come_from_pipes_too(run, monkeypatch):
    monkeypatch.setattr("nnlm.formats.pcm._BLOCK_BYTES", 333)
    monkeypatch.setattr("nnlm.detection.wav_files.BLOCK_SAMPLES", 100)
    for folder, source, content in (
        ("live", LIVE, SAMPLES.tobytes()),
        ("whole", "-", Path("a.wav").read_bytes()),
    ):
        printed = detect(run, *source, *PIECES, f"--write-audio={folder}", "--format=segments", stdin=content)
        assert_cut_from("a.wav", folder, printed.stdout, "PCM_16")


def test_live_samples_are_dropped_once_no_piece_needs_them():
    kept, samples = LiveSamples(RATE), np.tile(SAMPLES, 30)
    for second, block in enumerate(np.split(samples, 60)):
        kept.add(block, max(0, second - 2))
        assert kept._file.tell() <= 2 * 6 * RATE
    assert b"".join(kept.piece(Event(57, 60, "a", 1)).blocks) == samples[57 * RATE :].tobytes()


def test_any_keys_give_safe_and_distinct_names(run):
    keys = "../up", ".._up", "/a", "-a", "a", "A", "é", "e\u0301", "ü" * 200, "ü" * 201, "c:\\x*?", "a\x1b"
    Path("wav.scp").write_text("".join(f"{key} a.wav\n" for key in keys), "utf-8")
    before = set(Path().iterdir())
    detect(run, "wav.scp", "--merge-labels=../x=low", "--write-audio=out")
    names = names_in("out")
    assert set(Path().iterdir()) == before | {Path("out")}
    assert len({unicodedata.normalize("NFC", name).lower() for name in names}) == 3 * len(keys)
    assert all(re.fullmatch(r"\w[\w.~\u0301-]+", name) for name in names)


def test_pieces_replace_nothing_and_a_failure_leaves_none(run, monkeypatch):
    record("out/b.wav", SAMPLES)
    detect(run, "out/b.wav", "--write-audio=out")
    detect(run, "a.wav", "--write-audio=out")
    assert len(names_in("out")) == 7
    assert "already has pieces" in refusal(
        "detect", run, "a.wav", "--pad=0.1", "--write-audio=out", *ONE_CORE
    )
    nnlm("prepare", "audio", "a.wav", "--like", run, "-o", "a.h5")
    assert "these are features" in refusal("detect", run, "a.h5", "--write-audio=new", *ONE_CORE)

    def fill_the_disk(_):
        if len(names_in("new")) > 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = snapshot()
    monkeypatch.setattr(os, "fsync", fill_the_disk)
    assert "No space left" in detect(run, "a.wav", "--write-audio=new", "-o", "events", code=1).stderr
    assert snapshot() == before
