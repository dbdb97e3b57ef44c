"""Other toolkits' lists of recordings with transcripts."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from recorded import record, sweep
from speech_rig import prepared, refusal

SAMPLES = {"a": sweep(), "b": sweep()[::-1]}
TEXTS = {"a": '"oh" yes, é', "b": "no"}


@pytest.fixture(autouse=True)
def _recordings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for key, samples in SAMPLES.items():
        record(f"set/clips/{key}.wav", samples)


def json_lines(*objects):
    return "".join(f"{json.dumps(each)}\n" for each in objects)


def lhotse_recording(key, source=None, kind="file", channels=(0,)):
    sources = [{"type": kind, "channels": channels, "source": source or f"set/clips/{key}.wav"}]
    return {"id": key, "sources": sources, "sampling_rate": 16000, "num_samples": 24000, "duration": 1.5}


def lhotse_cut(key, recording, start=0, duration=1.5, channel=0, texts=("x",)):
    supervisions = [{"id": f"s{n}", "start": n / 10, "text": text} for n, text in enumerate(texts)]
    cut = {"id": key, "start": start, "duration": duration, "channel": channel, "type": "MonoCut"}
    return cut | {"supervisions": supervisions[::-1], "recording": recording}


def transcripts(found):
    symbols = found.streams["targets"].vocabulary
    return {key: " ".join(symbols[index] for index in ids) for key, ids in found.targets.items()}


MANIFESTS = {
    "nemo.json": json_lines(
        *({"audio_filepath": f"clips/{key}.wav", "duration": 1.4, "text": TEXTS[key]} for key in TEXTS)
    ),
    "data.list": json_lines(
        *({"key": key, "wav": f"set/clips/{key}.wav", "txt": TEXTS[key]} for key in TEXTS)
    ),
    "cuts.jsonl": json_lines(
        *(lhotse_cut(key, lhotse_recording(key), texts=TEXTS[key].split()) for key in TEXTS)
    ),
    "train.tsv": "client_id\tpath\tsentence\tup_votes\tage\n"
    + "".join(f"7f\t{key}.wav\t{text}\t2\t\n" for key, text in TEXTS.items()),
    "saved.csv": 'My clips\nPath;Sentence\na.wav;"""oh"" yes, é"\n;\nb.wav;no\n',
}
SAVED = {
    "plain": lambda text: text.encode(),
    "windows": lambda text: f"\n{text}\n".replace("\n", "\r\n").encode("utf-8-sig"),
    "gz": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", MANIFESTS)
def test_a_manifest_gives_recordings_and_transcripts(name, saved):
    path = Path("set", f"{name}.gz" if saved == "gz" else name)
    path.write_bytes(SAVED[saved](MANIFESTS[name]))
    found, expected = prepared("audio", str(path)), prepared("audio set/clips")
    assert transcripts(found) == TEXTS
    for key in TEXTS:
        assert_array_equal(found.features[key], expected.features[key])


def test_target_options_apply_to_a_manifest():
    Path("m.tsv").write_text("path\tsentence\nset/clips/b.wav\tno\n")
    assert transcripts(prepared("audio m.tsv --units chars")) == {"b": "n o"}
    Path("text").write_text("b other words\n")
    assert transcripts(prepared("audio m.tsv --transcripts text")) == {"b": "other words"}


def test_parts_and_channels_of_a_recording():
    record("two.wav", np.stack([SAMPLES["a"], SAMPLES["b"]], axis=1))
    Path("m.json").write_text(
        json_lines(
            {"audio_filepath": "set/clips/b.wav", "offset": 0.5, "duration": 0.5, "text": "x"},
            {"audio_filepath": "set/clips/b.wav", "offset": 0, "duration": 0.5, "text": "x"},
            {"key": "wenet", "wav": "set/clips/b.wav", "start": 0.5, "end": 1, "txt": "x"},
            lhotse_cut("lhotse", lhotse_recording("two", "two.wav", channels=[0, 1]), 0.5, 0.5, channel=1),
        )
    )
    found, whole = prepared("audio m.json").features, prepared("audio set/clips").features["b"]
    assert_array_equal(found.pop("b-00000000"), whole[:48])
    assert list(found) == ["b-00000500", "wenet", "lhotse"]
    for features in found.values():
        assert_array_equal(features, whole[50:98])


def test_a_command_in_a_manifest_runs_only_when_allowed():
    command = "touch ran; cat set/clips/a.wav"
    for line in lhotse_recording("a", command, "command"), {"key": "a", "wav": f"{command} |"}:
        Path("m.json").write_text(json_lines(line))
        assert "--allow-pipes" in refusal("audio m.json --skip-bad")
        assert not Path("ran").exists()
    assert list(prepared("audio m.json --allow-pipes").streams) == ["features"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"audio_filepath": "set/clips/b.wav", "te', "not a JSON object"),
        ({"audio_filepath": "gone.wav", "text": "x"}, "No such file"),
        ({"audio_filepath": "set/clips/b.wav", "text": "a\0b"}, "a NUL"),
        ({"key": "\ud800", "wav": "set/clips/b.wav", "txt": "x"}, "surrogate"),
        ({"audio_filepath": 7, "text": "x"}, "must be strings"),
        ({"audio_filepath": "set/clips/b.wav"}, "no transcript"),
        ({"audio_filepath": "set/clips/b.wav", "offset": "0,5", "text": "x"}, "seconds like 1.5"),
        ({"wav": "set/clips/b.wav", "start": 1, "end": 0.5, "txt": "x"}, "runs from"),
        (lhotse_recording("b", kind="url"), "only files and commands"),
        (lhotse_cut("b", lhotse_recording("b") | {"transforms": [{"name": "Speed"}]}), "transforms"),
        ({"id": "b", "tracks": []}, "mixed cut"),
    ],
)
def test_a_bad_line_is_named_or_skipped(line, cause):
    good = json_lines({"audio_filepath": "set/clips/a.wav", "text": "x"})
    Path("m.json").write_text(good + (line if isinstance(line, str) else json.dumps(line)))
    message = refusal("audio m.json")
    assert "m.json, line 2" in message and cause in message
    assert prepared("audio m.json --skip-bad").keys == ["a"]


def test_other_files_are_told_what_a_manifest_has():
    Path("m.json").write_text(json_lines({"id": "a", "recording_id": "a", "text": "x"}))
    assert "audio_filepath" in refusal("audio m.json --skip-bad")
    Path("m.tsv").write_text("id\ttext\na\tx\n")
    assert "'path' and 'sentence'" in refusal("audio m.tsv")


def test_any_space_separates_a_transcripts_words():
    text = "\u00a0one\u00a0two\u202fthree\u3000four\u2028five"
    Path("m.json").write_text(json_lines({"audio_filepath": "set/clips/a.wav", "text": text}))
    Path("set/m.tsv").write_text(f"path\tsentence\nb.wav\t{text}\n")
    assert transcripts(prepared("audio m.json set/m.tsv")) == dict.fromkeys("ab", "one two three four five")


@pytest.mark.parametrize(
    "fields",
    [
        {"audio_filename": "clips/a.wav", "text": "one two", "normalized_text": "x", "text_filepath": "x"},
        {"audio_filepath": "~/set/clips/a.wav", "normalized_text": "one two"},
        {"audio_filepath": "clips/a.wav", "text_filepath": "a.txt", "normalized_text": "x", "_skipme": 0},
    ],
)
def test_nemos_other_fields(fields, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("a.txt").write_text("one\ntwo\n")
    skipped = {"audio_filepath": "clips/b.wav", "text": "x", "_skipme": "low score"}
    Path("set/m.json").write_text(json_lines(fields, skipped))
    assert transcripts(prepared("audio set/m.json")) == {"a": "one two"}


@pytest.mark.parametrize("name", ["a.wav", "a.ogg"])
@pytest.mark.parametrize(("duration", "frames"), [(0.8, 78), (1.46, 148), (100_000, 148), (None, 148)])
def test_nemos_duration_cuts_a_clearly_longer_recording(name, duration, frames):
    record(name, sweep())
    Path("m.json").write_text(json_lines({"audio_filepath": name, "duration": duration}))
    assert_array_equal(prepared("audio m.json").features["a"], prepared("audio", name).features["a"][:frames])


@pytest.mark.parametrize(
    ("manifest", "samples"),
    [
        (json_lines({"audio_filepath": "a.wav"}), 800),
        (json_lines({"wav": "a.wav"}), 400),
        (json_lines(lhotse_recording("a", "a.wav")), 400),
        ("path\tsentence\na.wav\tx\n", 24_000),
    ],
)
def test_of_files_with_one_relative_path_each_toolkit_gets_its_own(manifest, samples):
    record("a.wav", sweep()[:400])
    record("set/a.wav", sweep()[:800])
    Path("set/manifest").write_text(manifest)
    assert len(prepared("audio set/manifest").features["a"]) == 1 + (samples - 400) // 160


def test_a_table_with_times_is_refused():
    Path("set/m.csv").write_text("path,Start,End,sentence\na.wav,0.5,1,x\n")
    assert "column 'start'" in refusal("audio set/m.csv --skip-bad")


def supervised_cut(key, *supervisions, **fields):
    supervisions = [{"id": "s", "start": 0, "duration": 1, "text": "x"} | each for each in supervisions]
    return lhotse_cut(key, lhotse_recording("a"), 0.25, 1) | {"supervisions": supervisions} | fields


@pytest.mark.parametrize(
    ("supervision", "cause"),
    [
        ({"start": -0.2}, "from -0.2 to 0.8 s"),
        ({"start": 0.01}, "from 0.01 to 1.01 s"),
        ({"start": 3}, "from 3 to 4 s"),
        ({"channel": 1}, "on channel 1"),
    ],
)
def test_a_supervision_outside_its_cut_is_bad_if_its_words_are_used(supervision, cause):
    good = supervised_cut("good", {"start": -0.001, "duration": 1.002}, supervision | {"text": None})
    Path("m.jsonl").write_text(json_lines(good, supervised_cut("bad", {}, supervision)))
    message = refusal("audio m.jsonl")
    assert "1 bad" in message and "supervision 's'" in message and cause in message
    assert transcripts(prepared("audio m.jsonl --skip-bad")) == {"good": "x"}
    Path("labels").write_text("good yes\nbad no\n")
    assert prepared("audio m.jsonl --labels labels").keys == ["good", "bad"]


def test_a_chosen_channel_of_a_cut_has_only_its_own_words():
    record("two.wav", np.stack([SAMPLES["a"], SAMPLES["b"]], axis=1))
    said = (
        {"channel": 4, "text": "left"},
        {"channel": 5, "text": "right"},
        {"channel": [4, 5], "text": "both"},
    )
    recording = lhotse_recording("two", "two.wav", channels=[4, 5])
    Path("m.jsonl").write_text(json_lines(supervised_cut("cut", *said, channel=[4, 5], recording=recording)))
    assert transcripts(prepared("audio m.jsonl")) == {"cut": "left right both"}
    found = prepared("audio m.jsonl --channel 1")
    assert transcripts(found) == {"cut": "right both"}
    assert_array_equal(found.features["cut"], prepared("audio set/clips").features["b"][25:123])


def test_a_cut_takes_the_regions_of_its_recording():
    Path("m.jsonl").write_text(json_lines(supervised_cut("cut")))
    Path("regions").write_text("a 0.5 0.6 speech\n")
    labels = prepared("audio m.jsonl --regions regions").targets["cut"]
    assert np.flatnonzero(labels).tolist() == list(range(25, 35))
